"""One version of one file, readable at any offset. Everything that reads is built on this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from tffs.core.planner import Piece
from tffs.plugin import Stat

Progress = Callable[[int], object]
"""Called with each number of bytes done, from any thread."""


class Snapshot(ABC):
    """Threads and forked children may share a snapshot.

    A read returns bytes of the version in `stat`, or raises FileChangedError.
    """

    path: str
    stat: Stat

    buffer_size: int
    """How much a file object should hold for small reads."""

    @abstractmethod
    def read(self, offset: int, length: int) -> bytes:
        """`length` bytes, or fewer at the end of the file. A large read is made in parallel."""

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Like `read`, into a flat byte view. Returns the count."""

    @abstractmethod
    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """`read` for each (offset, length), merged and in parallel."""

    @abstractmethod
    def scatter(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        request_size: int | None = None,
    ) -> None:
        """A bulk read: fill each (offset, flat byte view) straight from the store.

        Every piece must lie inside the file. Uses the memory tier, but adds nothing to it.
        A caller with other reads under way can ask for larger requests with `request_size`.
        """

    @abstractmethod
    def close(self) -> None:
        """Release what the snapshot holds, and stop the fetches that have not begun."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
