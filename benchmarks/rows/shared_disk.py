"""Four processes load GPT-2 at the same moment. With tffs they share one empty disk tier."""

import multiprocessing
import shutil
import time
from collections.abc import Callable
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.row import Row, SelfTimed, Work
from benchmarks.rows import load
from benchmarks.targets import AtMost
from benchmarks.venue import Venue

PROCESSES = 4
TIER = "disk-tier"

row = Row(
    title="Four processes load GPT-2 together",
    prepare=fixtures.put_gpt2,
    check=lambda result, venue: result == [True] * PROCESSES,
    targets=[
        AtMost("bytes_down", lambda venue: 1.05 * load.file_size(venue), "fetches at most 1.05x it")
    ],
)


def in_processes(set_up: Callable[[Venue], Work], venue: Venue) -> Work:
    context = multiprocessing.get_context("fork")  # No client exists yet, so any library may.
    in_step = context.Barrier(PROCESSES + 1, timeout=300)
    verdicts = context.Queue()

    def take_part() -> None:
        work = set_up(venue)
        in_step.wait()
        in_step.wait()
        result = work()
        in_step.wait()
        verdicts.put(load.check(result, venue))

    def together() -> Any:
        start = time.perf_counter()
        in_step.wait()
        in_step.wait()
        seconds = time.perf_counter() - start
        return SelfTimed(seconds, [verdicts.get(timeout=300) for _ in range(PROCESSES)])

    for _ in range(PROCESSES):
        context.Process(target=take_part, daemon=True).start()
    in_step.wait()
    return together


def load_through_disk_tier(venue: Venue, tier: str = TIER) -> Work:
    import tffs

    filesystem = clients.tffs_filesystem(venue, disk_cache_dir=venue.scratch / tier)
    tffs.load_tensors(venue.url(clients.WARM_UP), fs=filesystem)
    return lambda: tffs.load_tensors(venue.url(GPT2), fs=filesystem)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    shutil.rmtree(venue.scratch / TIER, ignore_errors=True)
    return in_processes(load_through_disk_tier, venue)


@row.contender("obstore")
def with_obstore(venue: Venue) -> Work:
    return in_processes(load.with_obstore, venue)


@row.contender("s3fs-tuned")
def with_s3fs_ranges(venue: Venue) -> Work:
    return in_processes(load.with_s3fs_ranges, venue)
