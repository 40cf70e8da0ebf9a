"""Brings files into a cache before they are needed."""

from collections.abc import Iterable

from tffs.core import bulk, guessing, planner
from tffs.core.cached import CachedSnapshot
from tffs.core.cancellation import Scope
from tffs.core.engine import Engine
from tffs.core.pool import MAX_THREADS
from tffs.core.snapshot import Progress, Snapshot
from tffs.core.stores import PathLike


def prefetch(engine: Engine, paths: Iterable[PathLike], progress: Progress | None = None) -> None:
    report = progress or (lambda count: None)
    stopped = Scope()

    def bring_in(snapshot: Snapshot) -> None:
        if isinstance(snapshot, CachedSnapshot):
            _fetch_all(snapshot, stopped, report)
            guessing.remember(engine, snapshot)
        else:
            report(snapshot.stat.size)  # The kernel caches it.

    def fetch(path: PathLike) -> None:
        engine.read_one_version(engine.locate(path), bring_in, wanted=(0, None))

    try:
        for _ in engine.pool.map(fetch, paths):
            pass
    finally:
        stopped.cancel()


def _fetch_all(snapshot: CachedSnapshot, stopped: Scope, report: Progress) -> None:
    source, block_size = snapshot.source, snapshot.blocks.block_size
    disk = source.engine.disk
    onto_disk = disk is not None and disk.is_writable()
    size, limit = snapshot.file.size, planner.part_size(snapshot.file.size)
    if not onto_disk:
        # A thread holds its run until all of it is in, so all runs together must fit the budget.
        size = min(size, snapshot.blocks.capacity)
        limit = min(limit, snapshot.blocks.capacity // (2 * MAX_THREADS))

    def receive(scope: Scope, run: range) -> None:
        stopped.check()
        if onto_disk:
            source.fetch(run, scope, lambda index, data: report(len(data)), insist=True)
        else:
            start, end = run.start * block_size, min(run.stop * block_size, size)
            snapshot.fetch(start, end)
            report(end - start)

    runs = planner.plan_runs(range(-(-size // block_size)), max(limit // block_size, 1))
    bulk.run_requests(source, receive, list(runs))
