"""One version of one file, readable at any offset. Everything that reads is built on this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from tffs.core.read.planner import Piece
from tffs.core.runtime import Bulk, Progress, TaskGroup
from tffs.plugin import Stat


class Snapshot(ABC):
    """A read gives bytes of the version in `stat`, or raises FileChangedError.

    Threads and forked children may share a snapshot.
    """

    path: str
    stat: Stat

    buffer_size: int
    """How much a file object should hold for small reads."""

    @abstractmethod
    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        """Fill each (offset, flat byte view) as far as the file goes. Returns the bytes read.

        A `bulk` read fetches no block for the memory tier, and its pieces must lie inside the file.
        A caller with other reads under way can ask for larger requests with `request_size`.
        Cancelling `tasks`, or else the group that it was pinned with, stops a large read.
        """

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """`length` bytes, or fewer at the end of the file."""

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """`read` for each (offset, length)."""
        return [self.read(offset, length) for offset, length in ranges]

    # The kernel caches a local file, so these do nothing there.

    def read_ahead(self, offset: int, length: int, request_size: int) -> None:  # noqa: B027
        """Begin to bring a range that will soon be read into memory, without waiting."""

    def drop_memory_copy(self) -> None:  # noqa: B027
        """Free the file's blocks in memory, if a lower tier keeps them too."""

    def drop_range(self, offset: int, end: int) -> None:  # noqa: B027
        """Free the blocks in memory that end inside a range which will not be read again."""

    def discard(self, offset: int, length: int) -> None:  # noqa: B027
        """Have every cache forget a range, so that its next read comes from the store."""

    @abstractmethod
    def close(self) -> None:
        """Release what the snapshot holds, and drop the read-ahead that has not begun."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
