"""Displaying the progress of a descriptor search on stderr."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from botorch_mocu.afe.search import DescriptorSearch, ProgressCallback

# Seconds between updates of the status line: responsive, at a negligible cost.
TERMINAL_UPDATE_INTERVAL = 0.2
# Seconds between lines when stderr is redirected; it is longer because every line stays in the log.
LOG_UPDATE_INTERVAL = 5


@contextmanager
def show_progress(is_enabled: bool) -> Iterator[ProgressCallback]:
    """Yield a callback that displays the elapsed time, the evaluations and the best score."""
    if not is_enabled:
        yield lambda search: None
        return
    console = Console(stderr=True)
    interval = TERMINAL_UPDATE_INTERVAL if console.is_terminal else LOG_UPDATE_INTERVAL
    last_update_time = -math.inf

    def report_progress(search: DescriptorSearch) -> None:
        nonlocal last_update_time
        if time.monotonic() - last_update_time <= interval:
            return
        last_update_time = time.monotonic()
        seconds = last_update_time - search.start_time
        score = 1 - min(candidate.loss for candidate in search.archive.incumbents)
        line = f"{seconds:.0f} s, {search.evaluation_count:,} candidates, score {score:.5f}"
        if console.is_terminal:
            status.update(line)
        else:
            console.print(line)

    with console.status("Searching") as status:
        yield report_progress
