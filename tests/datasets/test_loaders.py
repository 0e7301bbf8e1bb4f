import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest

from botorch_mocu.datasets import SOURCES, load, sources
from botorch_mocu.exceptions import InputError

ROW_COUNTS = {
    "max_phases": 402,
    "copper": 163,
    "agnp": 3295,
    "crossed_barrel": 1800,
    "hybrid_perovskites": 192,
    "niti": 186,
    "octet_binaries": 82,
    "perovskite_stability": 576,
    "feynman": 100,
}


@pytest.mark.parametrize("name", SOURCES)
def test_dataset_loads_from_directory(name, data):
    dataset = load(name, data)
    assert len(dataset.data) == ROW_COUNTS.get(name, len(dataset.data)) > 0
    if dataset.features:
        assert dataset.data[dataset.features].notna().all(axis=None)
        assert set(dataset.targets) <= set(dataset.data) - set(dataset.features)


def test_max_phases_match_reference_csv(data):
    expected = pd.read_csv(data / "max_phases" / "max_phases.csv")
    pd.testing.assert_frame_equal(load("max_phases", data).data, expected, check_dtype=False)


def test_download_is_verified_and_cached(tmp_path, monkeypatch):
    source = SOURCES["crossed_barrel"]
    content = b"n,toughness\n6,1.5\n"
    served_path = tmp_path / "site" / source.repository / source.commit / source.path
    served_path.parent.mkdir(parents=True)
    served_path.write_bytes(content)
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(sources, "BASE_URL", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(ValueError, match="does not match"):
            load("crossed_barrel")
        monkeypatch.setitem(
            SOURCES, "crossed_barrel", source._replace(sha256=hashlib.sha256(content).hexdigest())
        )
        assert load("crossed_barrel").data["toughness"].item() == 1.5
        server.shutdown()
    assert load("crossed_barrel").features == ["n"]
    with pytest.raises(InputError, match="no AgNP"):
        load("agnp", tmp_path)
