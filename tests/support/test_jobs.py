import os

import joblib
import pandas as pd
import pytest
import torch
from distributed import Client, LocalCluster

from botorch_mocu import Campaign
from botorch_mocu.campaign.replay import replay
from botorch_mocu.decision import simulate
from botorch_mocu.exceptions import InputError
from botorch_mocu.problems import ClassifierDesign
from botorch_mocu.support.jobs import run_jobs
from tests.campaign.tables import make_lab_table


def run_replay(table=None, **options):
    campaign = Campaign(make_lab_table(60, 60) if table is None else table, "K")
    return replay(campaign, runs=2, steps=3, **options)


def run_simulation(**options):
    return vars(simulate(ClassifierDesign.bumps().belief(256), steps=3, runs=5, **options))


@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "dask"])
def test_parallel_results_match_serial_results(backend, request):
    history = run_replay()
    curves = run_simulation()
    if backend == "dask":
        cluster = LocalCluster(1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None)
        request.addfinalizer(cluster.close)
        request.addfinalizer(Client(cluster).close)
    with joblib.parallel_config(backend, n_jobs=2):
        assert os.getpid() not in run_jobs(os.getpid, [()], None, None, tuple)
        pd.testing.assert_frame_equal(run_replay(), history, check_exact=True)
        torch.testing.assert_close(run_simulation(), curves, rtol=1e-12, atol=1e-14)


def test_interrupted_replay_resumes_from_checkpoints(tmp_path):
    def raise_interrupt(num_completed, num_total):
        if num_completed == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_replay(checkpoint=tmp_path, progress=raise_interrupt)
    counts = []
    resumed = run_replay(checkpoint=tmp_path, progress=lambda count, _: counts.append(count))
    assert counts == [4, 5, 6]
    pd.testing.assert_frame_equal(resumed, run_replay())
    shifted_table = make_lab_table(60, 60).assign(K=lambda frame: frame["K"] + 100)
    assert run_replay(shifted_table, checkpoint=tmp_path)["best"].min() > 90


def test_simulation_reuses_only_matching_checkpoints(tmp_path):
    curves = run_simulation(checkpoint=tmp_path)
    deleted_path, *remaining_paths = tmp_path.iterdir()
    deleted_path.unlink()
    modification_times = [path.stat().st_mtime_ns for path in remaining_paths]
    torch.testing.assert_close(run_simulation(checkpoint=tmp_path), curves)
    assert deleted_path.exists()
    assert modification_times == [path.stat().st_mtime_ns for path in remaining_paths]
    torch.testing.assert_close(run_simulation(checkpoint=tmp_path, seed=1), run_simulation(seed=1))
    deleted_path.write_text("[")
    with pytest.raises(InputError, match="Checkpoint .* is corrupt"):
        run_simulation(checkpoint=tmp_path)
    with pytest.raises(InputError, match="n_jobs"):
        run_simulation(n_jobs=0)
