"""Brings files into a cache before they are needed."""

from collections.abc import Iterable

from tffs.core.engine import Engine
from tffs.core.snapshot import Snapshot
from tffs.core.stores import PathLike


def prefetch(engine: Engine, paths: Iterable[PathLike]) -> None:
    step = max(min(engine.blocks.capacity // 8, 32 << 20), 1)

    def read_through(snapshot: Snapshot) -> None:
        for offset in range(0, min(snapshot.stat.size, engine.blocks.capacity), step):
            snapshot.read(offset, step)

    def fetch(path: PathLike) -> None:
        location = engine.locate(path)
        if location.store.plugin.uses_descriptors:
            engine.stat(location)
        else:
            engine.read_one_version(location, read_through, wanted=(0, None))

    engine.pool.run_all(fetch, paths, ahead=16)
