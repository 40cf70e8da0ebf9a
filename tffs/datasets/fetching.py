"""Reads files one after another, while the next ones are fetched."""

import contextlib
from collections import deque
from collections.abc import Generator, Iterator

from tffs.core.cached import CachedSnapshot
from tffs.core.pool import MAX_THREADS
from tffs.core.reader import read_snapshot
from tffs.core.snapshot import Snapshot
from tffs.datasets.pinned import PinnedFiles
from tffs.datasets.pytorch import loader_worker
from tffs.datasets.splitting import Part

# The most that is fetched of files whose turn has not come, if the memory budget allows.
_AHEAD_BYTES = 32 << 20

# Nobody waits for these requests yet, and S3 limits their number rather than their size.
_REQUEST_SIZE = 4 << 20

# Small enough to be parsed while it is still in the processor's cache.
_CHUNK = 256 << 10

# With no memory to read ahead into, only a large read is made in parallel.
_UNCACHED_CHUNK = 8 << 20


def stream_parts(
    files: PinnedFiles, parts: Iterator[Part]
) -> Generator[tuple[Part, Iterator[bytes]], None, None]:
    """Each part, with its file's bytes. Closing the generator stops the fetching."""
    budget = min(files.engine.blocks.capacity // 8, _AHEAD_BYTES)
    upcoming: deque[tuple[Part, Snapshot | None, int]] = deque()
    room = budget

    def look_ahead() -> None:
        nonlocal room
        while not upcoming or (room > 0 and len(upcoming) < MAX_THREADS):
            if (part := next(parts, None)) is None:
                return
            snapshot, length = None, min(part.size, room)
            # A local file needs no fetching, and would hold a descriptor while it waits.
            if not files.locate(part.file).store.plugin.uses_descriptors:
                snapshot = files.open(part.file)
                assert isinstance(snapshot, CachedSnapshot)
                snapshot.start_fetching(0, length, _REQUEST_SIZE)
            upcoming.append((part, snapshot, length))
            room -= length

    try:
        look_ahead()
        while upcoming:
            part, snapshot, length = upcoming.popleft()
            room += length
            with contextlib.closing(_chunks(files, snapshot or files.open(part.file))) as chunks:
                look_ahead()
                yield part, chunks
    finally:
        for _, snapshot, _ in upcoming:
            if snapshot is not None:
                snapshot.close()


def _chunks(files: PinnedFiles, snapshot: Snapshot) -> Generator[bytes, None, None]:
    engine = files.engine
    size = _CHUNK if engine.blocks.capacity >= 4 * _CHUNK else _UNCACHED_CHUNK
    with read_snapshot(engine, snapshot, eager=True) as file:
        while chunk := file.read(size):
            yield chunk
    if engine.disk is not None and isinstance(snapshot, CachedSnapshot) and loader_worker():
        # The file's next reader is likely another worker, so this one need not keep a copy too.
        engine.blocks.drop(snapshot.file.name)
