"""The two stateful objects of the contract: a read and a write in progress."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tffs.errors import FileChangedError, path_error
from tffs.plugin.values import Stat


class _Readable(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...

    def close(self) -> None: ...


class Download:
    """One ranged read: the stat of the whole file that is served, and the range's bytes.

    `body` is anything with `readinto` and `close`, such as `io.BytesIO`. One thread uses a
    download, except that any thread may call `interrupt`.
    """

    def __init__(self, stat: Stat, body: _Readable) -> None:
        self.stat = stat
        self._body = body

    def readinto(self, buffer: memoryview) -> int:
        """Put the next bytes at the start of `buffer` and return how many; 0 at the end.

        After an early end or a transient error, the core asks again for what is left.
        """
        return self._body.readinto(buffer)

    def read_pieces(self, pieces: Sequence[memoryview], most: int) -> int:
        """Like `readinto`, for up to `most` bytes. An override may go on into later pieces."""
        return self.readinto(pieces[0][:most])

    def interrupt(self) -> None:
        """Make a `readinto` that is blocked in another thread return or raise soon.

        Whatever bytes `readinto` still gives afterwards must be the right ones.
        """

    def close(self) -> None:
        """Release the download, whether or not all of it was read. Never raises."""
        self._body.close()


@dataclass(frozen=True, slots=True)
class Condition:
    """What a write requires of its target, at the moment that it is published.

    `attributes` describes the new file in one backend's own terms, such as S3's `ContentType`.
    Only a caller that knows the backend gives any, so other plugins never see them.

    `inherits_from` is the path of a file in the same store that is being copied or appended to.
    The new file should keep that file's metadata, tags and encryption, if the store has any.
    """

    must_be_absent: bool = False
    version: str | None = None
    attributes: Mapping[str, Any] | None = field(
        default=None, kw_only=True, compare=False, repr=False
    )
    inherits_from: str | None = field(default=None, kw_only=True, compare=False, repr=False)

    def check(self, path: str, current: Stat | None) -> None:
        """Raise unless a target whose stat is `current` (None if missing) may be replaced."""
        if self.must_be_absent and current is not None:
            raise path_error(FileExistsError, path)
        if self.version is not None and (current is None or current.version != self.version):
            raise path_error(FileChangedError, path, "The file is not the required version")


class SentRead(ABC):
    """A request whose reply the core polls for. One thread uses it at a time."""

    @abstractmethod
    def fileno(self) -> int:
        """A descriptor of its own, which is readable whenever `receive` can get further."""

    @abstractmethod
    def receive(self) -> tuple[Stat, bytes] | None:
        """Take what has come, without waiting. Returns None until all that was asked for is here.

        Raises OSError for any other outcome, a trickle too. No user sees it: the core asks again
        with `read`, as it does after silence.
        """

    @abstractmethod
    def close(self) -> None:
        """Called once, whether or not the reply has come."""


class Upload(ABC):
    """One write. Nothing of it is visible before `commit` or `put` succeeds.

    The core either calls `put` alone, or `write` for parts 0, 1, ... and then `commit`. It repeats
    a call that raised a transient error, and calls `abort` after any other failure.
    """

    parallel: bool = False
    """Whether `write` may be called from many threads, in any order. If not, it is in order."""

    may_hedge: bool = False
    """Whether a late part may be written again while the first `write` of it is still running.

    It counts only if the plugin's own `may_hedge` is true, and may change while parts are written.
    """

    def part_size(self, index: int) -> int:
        """How many bytes to gather for part `index`. Only the last part is shorter.

        If the upload is not `parallel`, 0 passes each write straight on, and if its plugin
        `uses_descriptors`, parts vary in size.
        """
        return 1 << 20

    @abstractmethod
    def write(self, index: int, data: memoryview) -> None:
        """Store part `index`, in place of an earlier try at it. `data` lasts only for the call."""

    @abstractmethod
    def commit(self) -> Stat:
        """Publish all parts at once, and return the new file's stat.

        Raises FileExistsError or FileChangedError if the write's condition does not hold. The
        errno EAGAIN on the latter says that it may hold, but that only a new upload can succeed.
        """

    @abstractmethod
    def abort(self) -> None:
        """Throw away what was written, and leave the target as it was.

        May follow a failed `commit`, come twice, or after Ctrl-C meet a `write` that still runs.
        """

    def write_pieces(self, index: int, pieces: Sequence[memoryview]) -> None:
        """Like `write`, for a part that lies in several buffers. Override it to save a copy."""
        self.write(index, pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces)))

    def put(self, data: memoryview) -> Stat:
        """Write and publish a file of a single part."""
        self.write(0, data)
        return self.commit()
