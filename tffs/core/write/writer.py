"""File objects for writing. `close()`, or a clean exit from `with`, publishes."""

import contextlib
import io
import sys
import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Any

from tffs._interpreter.forks import repair_after_fork
from tffs._interpreter.shutdown import fail_at_exit
from tffs.core.runtime import byte_view, log
from tffs.core.write import unclosed
from tffs.core.write.endings import Ending, Opening
from tffs.core.write.uploads import UploadSession
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Stat

# `bytes` cannot change, so they are sent with no copy. The tail of a larger one would keep all of
# it in memory until the next part is full.
_LARGEST_KEPT = 16 << 20


class Writer(io.BufferedIOBase):
    """Threads may share it, and each `write` stays in one piece. In a forked child it raises.

    One that is never closed is discarded, and the process then exits with status 1.
    """

    # fsspec's and TensorFlow's files land when they are dropped, and programs count on that.
    _lands_unclosed = False

    def __init__(self, session: UploadSession, name: str, mode: str, position: int = 0) -> None:
        self.name = name
        self.mode = mode
        self._session = session
        self._position = position
        self._is_writing = False
        self._lock = threading.RLock()
        self._inherited = False
        self._claims_to_seek = False
        self._published: Stat | None = None
        self._opening = Opening()
        repair_after_fork(self)
        unclosed.watch(self)

    def writable(self) -> bool:
        self._check_open()
        return True

    def seekable(self) -> bool:
        return self._claims_to_seek

    def seek(self, offset: int, whence: int = 0, /) -> int:
        # Not even to where it is: zipfile tries that to learn whether it may go back later.
        raise path_error(UnsupportedError, self.name, "A file that is being written cannot seek")

    def fileno(self) -> int:
        cause = "A file that is being written has no descriptor"
        raise path_error(UnsupportedError, self.name, cause)

    def tell(self) -> int:
        self._check_open()
        return self._position

    def write(self, data: Any, /) -> int:
        view = byte_view(data)
        with self._lock:
            self._check_open()
            if self._inherited:
                self._session.check_usable()
            if self._is_writing:
                raise self._reentry_error()
            borrow = type(data) is bytes and len(data) <= _LARGEST_KEPT
            try:
                self._opening.was_written = self._is_writing = True
                self._session.write(view, borrow=borrow)
                self._position += len(view)
            finally:
                self._is_writing = False
        return len(view)

    def close(self) -> None:
        """Publish the file."""
        self._publish()

    def discard(self) -> None:
        """Close the file, and leave the target as it was."""
        self._discard(hurry=False)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._discard(hurry=not issubclass(kind, Exception))

    def __del__(self) -> None:
        unclosed.finalize(self, sys._getframe().f_back)

    def __repr__(self) -> str:
        return f"<tffs file {self.name!r}, mode {self.mode!r}>"

    @property
    def _is_unsettled(self) -> bool:
        return not self.closed and self._session.is_usable

    def _end_unclosed(self, ending: Ending, wrappers: Sequence[Any] = ()) -> None:
        """Publish or discard, for a program that has not said which. No caller gets an error."""
        if not self._is_unsettled:
            return
        # tffs's own wrappers keep nothing back.
        is_wrapped = any(not type(each).__module__.startswith("tffs.") for each in wrappers)
        try:
            if (self._opening.was_written or is_wrapped) and self._may_publish(ending):
                for wrapper in wrappers:
                    wrapper.close()
                self._publish()
        except Exception as error:
            log.error("%r is not written: %s. The exit status will be 1", self.name, error)
            fail_at_exit()
        finally:
            super().close()
            self._session.abort_from_finalizer()

    def _may_publish(self, ending: Ending) -> bool:
        """Raises if a file that may be whole has to be discarded."""
        if self._session.writes_in_place:
            return self._lands_unclosed
        if ending is Ending.INTERRUPTED:
            log.warning("%r is left as it was, because its writing was interrupted", self.name)
            return False
        if not self._lands_unclosed:
            raise ValueError("It was never closed. Use `with`, or call close() or discard()")
        if ending is Ending.UNKNOWN and self.mode == "wb" and self._session.has_target():
            raise ValueError("It may be unfinished, so the old file stays. Close it once whole")
        return True

    def _publish(self) -> None:
        with self._lock:
            if self._is_writing:
                raise self._reentry_error()
            if not self.closed:
                try:
                    self._published = self._session.commit()
                finally:
                    super().close()

    def _discard(self, *, hurry: bool) -> None:
        with self._lock:
            super().close()
            self._session.abort(hurry=hurry)

    def _reentry_error(self) -> RuntimeError:
        return RuntimeError(f"A signal handler cannot use the file it interrupted: {self.name!r}")

    def _check_open(self) -> None:
        if self.closed:
            raise ValueError(f"I/O operation on closed file: {self.name!r}")

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        self._inherited, self._is_writing = True, False


class TextWriter(io.TextIOWrapper):
    """`io.TextIOWrapper` alone would publish after an exception, and when it is collected."""

    def __init__(
        self, writer: Writer, encoding: str | None, errors: str | None, newline: str | None
    ) -> None:
        self._writer = writer
        # The wrapper decides on a byte order mark from the position, but only if it can seek.
        writer._claims_to_seek = True
        try:
            # Writing through leaves nothing behind in the wrapper, for a fork or a discard.
            super().__init__(writer, encoding, errors, newline, write_through=True)
        except BaseException:
            writer.discard()
            raise
        finally:
            writer._claims_to_seek = False

    def discard(self) -> None:
        """Close the file, and leave the target as it was."""
        self._writer.discard()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.close()  # `reconfigure` may have left text waiting in the wrapper.
        else:
            self._writer.__exit__(kind, error, traceback)

    def __del__(self) -> None:
        """The binary writer's own finalizer ends the file."""
        with contextlib.suppress(OSError, ValueError):
            self.flush()
