"""Where a remote file's bytes come from: memory, the disk tier, the shared tier, and the store.

Each tier serves what it has, and asks the one below it for the rest.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, Protocol

from tffs.cache.names import FileKey, Name
from tffs.cache.served import Source
from tffs.core.read import planner
from tffs.core.read.planner import Piece
from tffs.core.runtime import Bulk, NewBytes, Progress, TaskGroup
from tffs.core.store import Location, RangeStream
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Stat

# One system call fills at most 1,024 views, and reads eight blocks.
_MOST_VIEWS = 100

Deliver = Callable[[int, bytes, Source], object]
"""Takes a block's index, its bytes, and where they came from."""

Allocate = Callable[[int], NewBytes]
"""Gives the memory to receive the block with this index into."""

# Blocks are received and delivered this much at a time, which holds the GIL less than one by one.
_DELIVERY_BYTES = 4 << 20


class RemoteFile(NamedTuple):
    """One version of one file, as the tiers see it."""

    location: Location
    key: FileKey
    stat: Stat
    block_size: int
    bulk: Bulk | None = None  # What this read is for, if it is a bulk read.

    @property
    def indices(self) -> range:
        return range(-(-self.key.size // self.block_size))

    def requests_at_once(self) -> int:
        return self.location.store.requests_at_once()

    def block_length(self, index: int) -> int:
        return min(self.block_size, self.key.size - index * self.block_size)

    def new_block(self, index: int) -> NewBytes:
        return NewBytes(self.block_length(index))


class BlocksOfPieces:
    """Where each block's bytes go in a bulk read."""

    def __init__(self, file: RemoteFile, pieces: list[Piece]) -> None:
        self._file = file
        self._shares: dict[int, list[Piece]] = {}  # With offsets from the block's start.
        size = file.block_size
        for offset, view in sorted(pieces, key=lambda piece: piece[0]):
            index, start = divmod(offset, size)
            while view:
                self._shares.setdefault(index, []).append((start, view[: size - start]))
                index, start, view = index + 1, 0, view[size - start :]

    def indices(self) -> list[int]:
        return sorted(self._shares)

    def copy(self, tasks: TaskGroup, index: int, data: bytes | memoryview) -> None:
        for start, view in self._shares[index]:
            tasks.guard(None, view.__setitem__, slice(None), memoryview(data)[start:][: len(view)])

    def deliver(self, tasks: TaskGroup, index: int, data: bytes, source: Source) -> None:
        self.copy(tasks, index, data)
        tasks.served.credit(source, self.size(range(index, index + 1)))

    def has_whole_block(self) -> bool:
        return any(map(self.destination, self._shares))

    def wants_start(self, index: int) -> bool:
        return self._shares[index][0][0] == 0

    def within(self, run: range) -> list[Piece]:
        size = self._file.block_size
        return [
            (index * size + start, view) for index in run for start, view in self._shares[index]
        ]

    def destination(self, index: int) -> list[memoryview]:
        """The memory of a block whose every byte is wanted in exactly one place."""
        views, filled = [], 0
        for start, view in self._shares[index]:
            if start != filled:
                return []
            views.append(view)
            filled += len(view)
        is_whole = filled == self._file.block_size or filled == self._file.block_length(index)
        return views if is_whole and len(views) <= _MOST_VIEWS else []

    def size(self, run: range) -> int:
        return sum(len(view) for index in run for _, view in self._shares[index])


class CacheTier(Protocol):
    """A tier as `prefetch` sees it."""

    limit: str
    """The name of the setting that gives its size."""

    def room(self) -> int:
        """How much new blocks can be charged before they evict each other."""

    def charges(self, file: RemoteFile) -> Iterator[int]:
        """What each block of a file takes of that room."""

    def prefetch(
        self, tasks: TaskGroup, file: RemoteFile, blocks: range, progress: Progress
    ) -> None:
        """Return once the blocks are in this tier."""


class Tier(Protocol):
    def may_hold(self, name: Name) -> bool:
        """Whether this tier or a cache below it may have bytes of some version of a file."""

    def read_blocks(
        self, tasks: TaskGroup, file: RemoteFile, run: range, deliver: Deliver, allocate: Allocate
    ) -> None:
        """Deliver each block of `run`, in order."""

    def read_into(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        pieces: list[Piece],
        progress: Progress,
        request_size: int | None,
    ) -> None:
        """Fill the pieces, in parallel. If this raises, nothing writes to them afterwards."""

    def discard(self, file: RemoteFile, blocks: range) -> None:
        """Forget the blocks, here and below."""

    def lowest_cache(self) -> CacheTier | None:
        """The tier, from this one down, that `prefetch` fills: the disk, or else the shared one."""


class LowerTier(Tier, Protocol):
    """A tier below the disk. Processes that wait for its blocks need signs of life."""

    def read_blocks(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        run: range,
        deliver: Deliver,
        allocate: Allocate,
        on_bytes: Callable[[], None] | None = None,
    ) -> None: ...


class StoreTier:
    """The lowest tier, which has everything."""

    def may_hold(self, name: Name) -> bool:
        return False

    def read_blocks(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        run: range,
        deliver: Deliver,
        allocate: Allocate,
        on_bytes: Callable[[], None] | None = None,
    ) -> None:
        end = min(run.stop * file.block_size, file.key.size)
        with streaming(tasks, file, run.start * file.block_size, end) as stream:
            for indices in planner.plan_runs(run, _DELIVERY_BYTES // file.block_size):
                blocks = list(map(allocate, indices))
                stream.fill_all([block.view for block in blocks], on_bytes)
                for index, block in zip(indices, blocks, strict=True):
                    deliver(index, block.finish(), "store")

    def read_into(
        self,
        tasks: TaskGroup,
        file: RemoteFile,
        pieces: list[Piece],
        progress: Progress,
        request_size: int | None,
    ) -> None:
        limit = request_size or planner.part_size(size_of(pieces), file.requests_at_once())
        requests = planner.plan_pieces(pieces, limit)
        tasks.run_all(partial(_receive, file, progress), requests, at_once=file.requests_at_once)

    def discard(self, file: RemoteFile, blocks: range) -> None:
        pass

    def lowest_cache(self) -> None:
        return None


def size_of(pieces: list[Piece]) -> int:
    return sum(len(view) for _, view in pieces)


def _receive(file: RemoteFile, progress: Progress, tasks: TaskGroup, pieces: list[Piece]) -> None:
    end, (last_offset, last_view) = pieces[0][0], pieces[-1]
    with streaming(tasks, file, end, last_offset + len(last_view)) as stream:
        adjacent: list[memoryview] = []
        for offset, view in pieces:
            if offset > end:
                stream.fill_all(adjacent)
                stream.skip_to(offset)
                adjacent = []
            adjacent.append(view)
            end = offset + len(view)
        stream.fill_all(adjacent)
    tasks.served.credit("store", size_of(pieces))
    progress(size_of(pieces))


@contextlib.contextmanager
def streaming(tasks: TaskGroup, file: RemoteFile, offset: int, end: int) -> Iterator[RangeStream]:
    store, path = file.location
    # Read-ahead that outlives a test's `mock_aws` must not go on to the real store.
    if store.plugin.store_id() != file.key.name[0]:
        raise path_error(FileChangedError, path, "The store is another one now")
    try:
        with store.read(tasks, path, offset, end, file.stat) as stream:
            yield stream
    except FileChangedError:
        store.invalidate_stat(file.key.name)
        raise
