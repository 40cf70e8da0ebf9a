"""The two ways to read a pinned file: one exact range, or all of it as a run of chunks."""

from collections.abc import Generator, Iterator
from typing import Self

from tffs._interpreter.allocator import keep_freed_memory
from tffs.core.read import Snapshot, reader_of
from tffs.core.runtime import Bulk
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.pytorch import loader_worker

# Small enough to be parsed while it is still in the processor's cache.
_CHUNK = 256 << 10

# With no memory to read ahead into, only a large read is made in parallel.
_UNCACHED_CHUNK = 8 << 20


def read_range(snapshot: Snapshot, offset: int, length: int, bulk: Bulk = "other") -> memoryview:
    """Fetches exactly these bytes, where `Snapshot.read` would fetch and keep whole blocks."""
    data = memoryview(bytearray(length))
    snapshot.read_into([(offset, data)], bulk=bulk)
    return data


class FileChunks:
    """One file's bytes, from its start each time that this is iterated.

    The first iteration uses `snapshot`, which may be reading ahead already. Without `keep`, bytes
    leave the memory tier as soon as that iteration has read them.
    """

    def __init__(
        self, files: PinnedFiles, file: int, snapshot: Snapshot | None = None, *, keep: bool = False
    ) -> None:
        self.position = 0  # Of the first iteration.
        self._files = files
        self._file = file
        self._snapshot = snapshot
        self._keep = keep
        self._iterations: list[Generator[bytes, None, None]] = []

    def __iter__(self) -> Iterator[bytes]:
        self._iterations.append(self._read(is_first=not self._iterations))
        return self._iterations[-1]

    def close(self) -> None:
        """Ends every iteration where it is."""
        for iteration in self._iterations:
            iteration.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def _read(self, *, is_first: bool) -> Generator[bytes, None, None]:
        core = self._files.core
        snapshot = (self._snapshot if is_first else None) or self._files.open(self._file)
        size = _CHUNK if core.budget.blocks >= 4 * _CHUNK else _UNCACHED_CHUNK
        keep_freed_memory(16 * _CHUNK)
        with reader_of(snapshot, core.readers, eager=True) as file:
            while chunk := file.read(size):
                if is_first:
                    start, self.position = self.position, self.position + len(chunk)
                    if not self._keep:
                        snapshot.drop_range(start, self.position)
                yield chunk
        if is_first and loader_worker():  # The file's next reader is likely another worker.
            snapshot.drop_memory_copy()
