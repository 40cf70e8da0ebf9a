"""Brings files into a cache before they are needed."""

from collections.abc import Iterable

from tffs.core import bulk, planner
from tffs.core.cached import CachedSnapshot
from tffs.core.cancellation import Scope
from tffs.core.engine import Engine
from tffs.core.snapshot import Progress, Snapshot
from tffs.core.sources import BlockSource
from tffs.core.stores import PathLike

# How much of one file is on its way into memory at a time.
_MEMORY_STEP = 64 << 20


def prefetch(engine: Engine, paths: Iterable[PathLike], progress: Progress | None = None) -> None:
    report = progress or (lambda count: None)
    stopped = Scope()

    def bring_in(snapshot: Snapshot) -> None:
        if not isinstance(snapshot, CachedSnapshot):
            report(snapshot.stat.size)  # The kernel caches it.
        elif engine.disk is None:
            _into_memory(snapshot, stopped, report)
        else:
            _onto_disk(snapshot.source, stopped, report)

    def fetch(path: PathLike) -> None:
        engine.read_one_version(engine.locate(path), bring_in, wanted=(0, None))

    try:
        for _ in engine.pool.map(fetch, paths):
            pass
    finally:
        stopped.cancel()


def _into_memory(snapshot: CachedSnapshot, stopped: Scope, report: Progress) -> None:
    size, block_size = snapshot.file.size, snapshot.blocks.block_size
    step = max(min(snapshot.blocks.capacity // 4, _MEMORY_STEP) // block_size, 1) * block_size
    for offset in range(0, min(size, snapshot.blocks.capacity), step):
        stopped.check()
        snapshot.fetch(offset, min(offset + step, size))
        report(min(step, size - offset))


def _onto_disk(source: BlockSource, stopped: Scope, report: Progress) -> None:
    def receive(scope: Scope, run: range) -> None:
        stopped.check()
        source.fetch(run, scope, lambda index, data: report(len(data)), insist=True)

    size, block_size = source.file.size, source.block_size
    limit = max(planner.part_size(size) // block_size, 1)
    runs = planner.plan_runs(range(-(-size // block_size)), limit)
    bulk.run_requests(source, receive, list(runs))
