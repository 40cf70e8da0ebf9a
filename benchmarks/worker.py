"""One run of one contender, in a process of its own. The runner sends the job on standard input."""

import contextlib
import gc
import json
import mmap
import os
import pickle
import re
import resource
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.clients import tffs_filesystems
from benchmarks.link import SHAPES
from benchmarks.row import SelfTimed, Work
from benchmarks.rows import load_row
from benchmarks.samples import Sample
from benchmarks.venue import Venue

# Off Linux the peak cannot be reset afterwards, so next to nothing is touched.
_WOKEN_BYTES = 2**30 if sys.platform == "linux" else mmap.PAGESIZE


def measure(work: Work, venue: Venue, seed: int = 0) -> tuple[Sample, Any]:
    gc.collect()
    _wake_free_memory()
    if venue.link:
        venue.link.reshape(SHAPES[venue.link_name], seed)
    _reset_peak_memory()
    memory_before = peak_memory()
    figures: dict[str, Any] = {}
    if venue.link_name == "wide":
        figures["first_run_seconds"] = _run_and_forget(work)
        _wake_free_memory()
        _reset_peak_memory()  # Growth still counts whatever the first run left behind.
    traffic_before = venue.link.traffic() if venue.link else None
    cpu_before = _cpu_seconds()
    with _spinning_thread(figures) if venue.link_name == "busy" else contextlib.nullcontext():
        start = time.perf_counter()
        result = work()
        seconds = time.perf_counter() - start
    cpu_seconds = _cpu_seconds() - cpu_before
    peak = peak_memory()
    if venue.link and traffic_before:
        figures |= asdict(venue.link.traffic() - traffic_before)
    figures["memory_growth"] = max(0, peak - memory_before)
    if venue.link_name == "thin" and tffs_filesystems:
        figures["timeouts"] = sum(each.metrics()["retries_timeout"] for each in tffs_filesystems)
    if isinstance(result, SelfTimed):
        figures |= result.figures
        seconds, result = result.seconds, result.result
    return Sample(seconds, cpu_seconds, peak, **figures), result


def _run_and_forget(work: Work) -> float:
    """Returns the seconds that the work took. No peer on the wide link has a cache to empty."""
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    del result
    for filesystem in tffs_filesystems:
        filesystem.invalidate()
    gc.collect()
    return seconds


@contextlib.contextmanager
def _spinning_thread(figures: dict[str, Any]) -> Iterator[None]:
    """Stands for a training loop that is running Python, and so holds the GIL whenever it can."""
    is_running = True

    def spin() -> None:
        start = time.perf_counter()
        while is_running:
            pass
        figures["training_lost_seconds"] = time.perf_counter() - start - time.thread_time()

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_running = False
        thread.join()


def _wake_free_memory() -> None:
    """Touches and frees memory, for every contender alike.

    A virtual machine hands idle pages back to its host, and taking them again is several times
    slower. Without this, a contender's time depends on how much the one before it used.
    """
    with mmap.mmap(-1, _WOKEN_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(_WOKEN_BYTES // mmap.PAGESIZE)


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def _reset_peak_memory() -> None:
    """Forgets the set-up's peak. Off Linux, growth is counted from that peak instead."""
    if sys.platform == "linux":
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    if sys.platform == "linux":
        # Linux's ru_maxrss cannot be reset, and includes the parent's peak.
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    row_name, contender, venue, seed, sample_file = pickle.load(sys.stdin.buffer)
    row = load_row(row_name)
    sample, result = measure(row.contenders[contender](venue), venue, seed)
    if not row.check(result, venue):
        sys.exit("wrong result: the bytes differ from the original")
    sample_file.write_text(json.dumps(asdict(sample)))
    os._exit(0)  # Some native clients take seconds to shut down.


if __name__ == "__main__":
    main()
