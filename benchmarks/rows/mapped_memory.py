"""Four processes hold GPT-2 and have read all of it. `growth` is the sum of their Pss, on Linux."""

import multiprocessing
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.row import Row, SelfTimed, Work
from benchmarks.rows import load, mapped_load
from benchmarks.targets import AtMost
from benchmarks.venue import Venue

PROCESSES = 4

row = Row(
    title="The memory of four processes that serve GPT-2",
    prepare=mapped_load.prepare,
    check=lambda result, venue: result == [True] * PROCESSES,
    targets=[
        AtMost("memory_growth", lambda venue: 1.1 * load.file_size(venue), "holds at most 1.1x it")
    ],
)


def proportional_memory(process: int | None) -> int:
    """A page that several processes map is divided among them."""
    rollup = Path(f"/proc/{process}/smaps_rollup").read_text()
    return int(re.findall(r"^Pss:\s*(\d+)", rollup, re.MULTILINE)[0]) * 1024


def in_processes(set_up: Callable[[Venue], Work], venue: Venue) -> Work:
    import torch

    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    in_step = context.Barrier(PROCESSES + 1, timeout=300)
    verdicts = context.Queue()

    def serve() -> None:
        work = mapped_load.and_read(set_up(venue))
        in_step.wait()
        in_step.wait()
        tensors = work()
        in_step.wait()
        in_step.wait()
        verdicts.put(load.check(tensors, venue))

    def together() -> SelfTimed:
        before = sum(proportional_memory(server.pid) for server in servers)
        start = time.perf_counter()
        in_step.wait()
        in_step.wait()
        seconds = time.perf_counter() - start
        growth = sum(proportional_memory(server.pid) for server in servers) - before
        in_step.wait()
        results = [verdicts.get(timeout=300) for _ in servers]
        return SelfTimed(seconds, results, {"memory_growth": growth})

    servers = [context.Process(target=serve, daemon=True) for _ in range(PROCESSES)]
    for server in servers:
        server.start()
    in_step.wait()
    return together


row.contender("tffs")(partial(in_processes, mapped_load.with_tffs))
row.contender("tffs-unmapped")(partial(in_processes, partial(mapped_load.with_tffs, mmap=False)))
row.contender("safetensors")(partial(in_processes, mapped_load.with_safetensors))
