"""Reads files one after another, while the next ones are fetched."""

import contextlib
from collections.abc import Generator, Iterator
from functools import partial

from tffs.core.read import Snapshot, reader_of
from tffs.core.runtime import LookAhead, Task
from tffs.datasets.pinned import PinnedFiles
from tffs.datasets.pytorch import loader_worker
from tffs.datasets.splitting import Part

# Nobody waits for these requests yet, and S3 limits their number rather than their size.
_REQUEST_SIZE = 4 << 20

# Small enough to be parsed while it is still in the processor's cache.
_CHUNK = 256 << 10

# With no memory to read ahead into, only a large read is made in parallel.
_UNCACHED_CHUNK = 8 << 20


class Chunks:
    """One file's bytes, from its start each time that this is iterated."""

    def __init__(
        self, files: PinnedFiles, file: int, snapshot: Snapshot | None, *, keep: bool
    ) -> None:
        self.position = 0  # Of the first iteration.
        self._files = files
        self._file = file
        self._snapshot = snapshot
        self._keep = keep
        self._readings: list[Generator[bytes, None, None]] = []
        self._closed = False

    def __iter__(self) -> Iterator[bytes]:
        if self._closed:
            return iter(())
        self._readings.append(self._read(is_first=not self._readings))
        return self._readings[-1]

    def close(self) -> None:
        """Every iteration ends where it is."""
        self._closed = True
        for reading in self._readings:
            reading.close()

    def _read(self, *, is_first: bool) -> Generator[bytes, None, None]:
        core = self._files.core
        snapshot = (self._snapshot if is_first else None) or self._files.open(self._file)
        size = _CHUNK if core.budget.blocks >= 4 * _CHUNK else _UNCACHED_CHUNK
        with reader_of(snapshot, core.readers, eager=True) as file:
            while chunk := file.read(size):
                if is_first:
                    start, self.position = self.position, self.position + len(chunk)
                    if not self._keep:
                        snapshot.drop_range(start, self.position)
                yield chunk
        if is_first and loader_worker():  # The file's next reader is likely another worker.
            snapshot.drop_memory_copy()


def stream_parts(
    files: PinnedFiles, parts: Iterator[Part], *, keep: bool
) -> Generator[tuple[Part, Chunks], None, None]:
    """Each part, with its file's bytes. Closing the generator stops the fetching.

    Without `keep`, bytes leave the memory tier as soon as they have been read.
    """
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

    def start_here(part: Part) -> Task[tuple[Part, Snapshot | None]]:
        # Starting never waits, so a thread of the pool would only add a switch for each file.
        task = Task(partial(start_fetching, part))
        task.run()
        return task

    def cost(part: Part) -> int:
        return max(min(part.size, limit), least)

    with (
        core.tasks.child() as tasks,
        LookAhead(tasks, start_here, parts, limit, cost=cost) as upcoming,
    ):
        for part, snapshot in upcoming:
            with contextlib.closing(Chunks(files, part.file, snapshot, keep=keep)) as chunks:
                upcoming.fill()
                yield part, chunks
