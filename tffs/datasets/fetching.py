"""Reads files one after another, while the next ones are fetched."""

import contextlib
from collections.abc import Generator, Iterator

from tffs.core.read import Snapshot, reader_of
from tffs.core.runtime import LookAhead
from tffs.datasets.pinned import PinnedFiles
from tffs.datasets.pytorch import loader_worker
from tffs.datasets.splitting import Part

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
    core = files.core
    limit = core.budget.next_files
    least = max(limit // core.budget.connections, 1)

    def start_fetching(part: Part) -> tuple[Part, Snapshot | None]:
        # A local file needs no fetching, and would hold a descriptor while it waits.
        if files.locate(part.file).store.is_local:
            return part, None
        snapshot = files.open(part.file, tasks)
        snapshot.read_ahead(0, limit, _REQUEST_SIZE)
        return part, snapshot

    with (
        core.tasks.child() as tasks,
        LookAhead(
            tasks, start_fetching, parts, limit, cost=lambda part: max(min(part.size, limit), least)
        ) as upcoming,
    ):
        for part, snapshot in upcoming:
            with contextlib.closing(_chunks(files, snapshot or files.open(part.file))) as chunks:
                upcoming.fill()
                yield part, chunks


def _chunks(files: PinnedFiles, snapshot: Snapshot) -> Generator[bytes, None, None]:
    core = files.core
    size = _CHUNK if core.budget.blocks >= 4 * _CHUNK else _UNCACHED_CHUNK
    with reader_of(snapshot, core.readers, eager=True) as file:
        while chunk := file.read(size):
            yield chunk
    if loader_worker():  # The file's next reader is likely another worker.
        snapshot.drop_memory_copy()
