"""Parallel execution of independent jobs through joblib, with checkpoints."""

import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import joblib
import torch

from botorch_mocu.exceptions import InputError
from botorch_mocu.support.files import write_atomically

#: Receives the number of completed jobs and the total number of jobs.
ProgressCallback = Callable[[int, int], None]

# PyTorch's generator and GPyTorch's settings are global, so a worker runs one job at a time.
_GLOBAL_STATE_LOCK = threading.RLock()


def count_workers(n_jobs: int | None) -> int:
    """Validate `n_jobs` and count the workers. None defers to `joblib.parallel_config`."""
    if n_jobs is not None and (not isinstance(n_jobs, int) or n_jobs == 0):
        raise InputError(f"n_jobs must be a number of workers, or -1 for all, got {n_jobs!r}.")
    return joblib.effective_n_jobs(n_jobs)


def _run_job(function: Callable[..., Any], job: tuple, dtype: torch.dtype) -> tuple[tuple, Any]:
    """Run `job` with the caller's `dtype` on one thread, so that all workers round identically."""
    with _GLOBAL_STATE_LOCK:
        previous_num_threads = torch.get_num_threads()
        previous_dtype = torch.get_default_dtype()
        torch.set_num_threads(1)
        torch.set_default_dtype(dtype)
        try:
            return job, function(*job)
        finally:
            torch.set_num_threads(previous_num_threads)
            torch.set_default_dtype(previous_dtype)


def _load_checkpoints(paths: dict[tuple, Path]) -> dict[tuple, Any]:
    """Load the result of each job whose checkpoint file exists."""
    results = {}
    for job, path in paths.items():
        try:
            if path.exists():
                results[job] = json.loads(path.read_bytes())
        except ValueError as error:
            message = f"Checkpoint {path} is corrupt. Delete it to rerun its job."
            raise InputError(message) from error
    return results


def _iterate_results(calls: list[tuple], n_jobs: int | None) -> Iterator[tuple[tuple, Any]]:
    """Yield the results of joblib's delayed `calls`, each as soon as the backend can return it."""
    backend, _ = joblib.parallel.get_active_backend()
    if backend.supports_return_generator:
        yield from joblib.Parallel(n_jobs, return_as="generator_unordered")(calls)
        return
    with joblib.Parallel(n_jobs) as parallel:
        for batch in itertools.batched(calls, count_workers(n_jobs), strict=False):
            yield from parallel(batch)


def run_jobs(
    function: Callable[..., Any],
    jobs: Sequence[tuple],
    n_jobs: int | None,
    checkpoint_directory: str | PathLike[str] | None,
    get_cache_key: Callable[[], Any],
    report_progress: ProgressCallback = lambda num_completed, num_total: None,
) -> list[Any]:
    """Compute `[function(*job) for job in jobs]` in parallel.

    Args:
        function: Returns a JSON-serializable result.
        jobs: The hashable argument tuple of each call.
        n_jobs: The number of workers, as in joblib.
        checkpoint_directory: If given, each result is saved there on completion, and is loaded
            instead of recomputed by later calls.
        get_cache_key: Returns everything besides the job that a result depends on. A checkpoint's
            file name is a hash of this key and the job.
        report_progress: Called once at the start and after each job.

    Returns:
        The results, in the order of `jobs`.
    """
    count_workers(n_jobs)
    paths: dict[tuple, Path] = {}
    if checkpoint_directory is not None:
        directory = Path(checkpoint_directory)
        directory.mkdir(parents=True, exist_ok=True)
        run_hash = joblib.hash([version("botorch_mocu"), get_cache_key()])
        paths = {job: directory / f"{joblib.hash(repr((run_hash, job)))}.json" for job in jobs}
    results = _load_checkpoints(paths)
    dtype = torch.get_default_dtype()
    calls = [joblib.delayed(_run_job)(function, job, dtype) for job in jobs if job not in results]
    report_progress(len(results), len(jobs))
    for job, result in _iterate_results(calls, n_jobs):
        results[job] = result
        if paths:
            write_atomically(paths[job], json.dumps(result))
        report_progress(len(results), len(jobs))
    return [results[job] for job in jobs]
