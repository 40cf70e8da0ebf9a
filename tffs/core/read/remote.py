"""Snapshots of remote files, read through the tiers."""

from collections.abc import Iterable, Sequence

from tffs.core.read.memory_tier import MemoryTier
from tffs.core.read.planner import Piece
from tffs.core.read.snapshot import Snapshot
from tffs.core.read.tiers import RemoteFile, size_of
from tffs.core.runtime import Budget, Bulk, NewBytes, Progress, TaskGroup, Trace, no_progress

# A file object's own buffer, outside the budget. Large enough that lines are cheap to read.
_BUFFER_SIZE = 16 << 10


class RemoteSnapshot(Snapshot):
    """A small read goes through the memory tier, and a large one straight into its destination.

    `first_blocks` came with the stat, and serve the first read even if the cache has lost them.
    It is None if the version came from the stat cache or the caller, and not from the store.
    """

    def __init__(
        self,
        file: RemoteFile,
        first_blocks: dict[int, bytes] | None,
        memory: MemoryTier,
        tasks: TaskGroup,
        budget: Budget,
        trace: Trace | None,
    ) -> None:
        self.file = file
        self.path = file.location.path
        self.stat = file.stat
        self.blocks = memory.blocks
        self.budget = budget
        self.metrics = tasks.metrics
        self.served = tasks.served
        self.trace = trace
        self.is_fresh = first_blocks is not None
        self.buffer_size = min(file.block_size, _BUFFER_SIZE if budget.keeps_blocks else 1 << 30)
        self._first_blocks = first_blocks or {}
        self._memory = memory
        self._tasks = tasks
        self._reading_ahead: TaskGroup | None = None

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        size = self.stat.size
        if bulk and any(offset < 0 or offset + len(view) > size for offset, view in pieces):
            raise ValueError(f"A piece lies outside the file: {self.path!r}")
        spans = self._spans(((offset, len(view)) for offset, view in pieces), bulk=bulk)
        cut = [(a, view[: b - a]) for (a, b), (_, view) in zip(spans, pieces, strict=True)]
        if bulk or self._is_large(spans):
            tasks = tasks or self._tasks
            self._read_past_memory(tasks, cut, progress or no_progress, request_size, bulk)
        else:
            found = self._memory.read_spans(self.file, spans, self.take_first_blocks(), self.served)
            for (_, view), parts in zip(cut, found, strict=True):
                for part in parts:
                    view[: len(part)] = part
                    view = view[len(part) :]
            (progress or no_progress)(size_of(cut))
        return size_of(cut)

    def read(self, offset: int, length: int) -> bytes:
        [(start, end)] = spans = self._spans([(offset, length)])
        if start < end and (data := self._cached(start, end - start)):
            self._first_blocks = {}
            return data
        return self._read_spans(spans)[0]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Merged, and in parallel."""
        return self._read_spans(self._spans(ranges))

    def read_ahead(self, offset: int, length: int, request_size: int) -> None:
        end = min(offset + min(length, self.budget.cached_read), self.stat.size)
        if end > offset:
            owner = self._reading_ahead = self._reading_ahead or self._tasks.child()
            self._memory.read_ahead(owner, self.file, offset, end, request_size)

    def stop_reading_ahead(self) -> None:
        owner, self._reading_ahead = self._reading_ahead, None
        if owner is not None:
            owner.cancel()

    def drop_memory_copy(self) -> None:
        self._memory.drop_if_held_below(self.file.key.name)

    def drop_range(self, offset: int, end: int) -> None:
        size = self.file.block_size
        stop = end // size if end < self.stat.size else len(self.file.indices)
        self.blocks.drop_blocks(self.file.key, range(offset // size, stop))

    def discard(self, offset: int, length: int) -> None:
        size, self._first_blocks = self.file.block_size, {}
        blocks = self.file.indices[offset // size : -(-(offset + length) // size)]
        self._memory.discard(self.file, blocks)

    def take_first_blocks(self) -> dict[int, bytes]:
        blocks, self._first_blocks = self._first_blocks, {}
        return blocks

    def close(self) -> None:
        self._first_blocks = {}
        self.stop_reading_ahead()

    def _spans(
        self, ranges: Iterable[tuple[int, int]], *, bulk: Bulk | None = None
    ) -> list[tuple[int, int]]:
        """The start and end of each (offset, length), cut to the file, and added to the trace."""
        size = self.stat.size
        spans = [(min(offset, size), min(offset + length, size)) for offset, length in ranges]
        if self.trace is not None:
            self.trace.record(self.file.key, spans, bulk)
        return spans

    def _is_large(self, spans: Sequence[tuple[int, int]]) -> bool:
        wanted, block_size = sum(end - start for start, end in spans), self.file.block_size
        if len(spans) > 1:  # Each would bring in whole blocks.
            touched = {edge // block_size for start, end in spans for edge in (start, end - 1)}
            wanted = max(wanted, len(touched) * block_size)
        return min(wanted, self.stat.size) > self.budget.cached_read

    def _read_spans(self, spans: Sequence[tuple[int, int]]) -> list[bytes]:
        if self._is_large(spans):
            new = [NewBytes(end - start) for start, end in spans]
            pieces = [(span[0], each.view) for span, each in zip(spans, new, strict=True)]
            self._read_past_memory(self._tasks, pieces, no_progress, None, None)
            results = [each.finish() for each in new]
        else:
            found = self._memory.read_spans(self.file, spans, self.take_first_blocks(), self.served)
            results = [b"".join(parts) for parts in found]
        return results

    def _read_past_memory(
        self,
        tasks: TaskGroup,
        pieces: list[Piece],
        progress: Progress,
        request_size: int | None,
        bulk: Bulk | None,
    ) -> None:
        known, read = self.take_first_blocks(), self._memory.read_into
        file = self.file._replace(bulk=bulk)
        self.metrics.waiting_for(read, tasks, file, pieces, known, progress, request_size)

    def _cached(self, offset: int, length: int) -> bytes | None:
        """The bytes, if they lie in one cached block or across the edge of two."""
        key, block_size = self.file.key, self.file.block_size
        index, start = divmod(offset, block_size)
        over = start + length - block_size
        if over <= 0:
            return self.blocks.read(key, index, start, start + length, self.served)
        if length > block_size or not self.blocks.has_data(key, index):
            return None
        # The likelier miss goes first, as a block that is read twice counts as hot.
        tail = self.blocks.read(key, index + 1, 0, over, self.served)
        head = tail and self.blocks.read(key, index, start, start + length, self.served)
        return head + tail if head and tail else None
