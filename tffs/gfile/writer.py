"""The writing half of a GFile: a file that can be published more than once."""

import io
import os
from typing import Any

from tffs.core import FileSystem, components_of
from tffs.errors import FileChangedError, UnsupportedError, path_error


class FlushableWriter:
    """Each `publish` closes one of the core's writers, and the next write opens another to append.

    A local file is appended to in place, so its appending writer stays open to the end.
    """

    def __init__(self, fs: FileSystem, path: str, *, append: bool, now: bool = True) -> None:
        location = components_of(fs).locate(path)
        self._fs = fs
        self._is_local = location.store.scheme == "file"
        self._append = append
        self._writer: Any = None
        self._in_place = False
        self._failed = False
        self._version: str | None = None
        self._process = os.getpid()
        self._path = path
        self._size = 0
        if now:
            # Closing a pipe to publish would end it for its reader.
            plain = location.path
            is_pipe = self._is_local and os.path.exists(plain) and not os.path.isfile(plain)
            self._open(append=append or is_pipe)
        # The working directory may change before the next writer opens.
        if self._is_local and not os.path.isabs(location.path):
            self._path = os.path.join(os.getcwd(), location.path)

    @property
    def size(self) -> int:
        return self._size if self._writer is None else int(self._writer.tell())

    @property
    def is_started(self) -> bool:
        return self._writer is not None or self._version is not None

    def open_published(self) -> Any:
        """A reader of what is published, which is never the older file that "w" will replace."""
        if self._writer is not None and not (self._in_place or self._size):
            return io.BytesIO()
        return self._fs.open(self._path, "rb")

    def write(self, data: Any) -> None:
        if self._writer is None:
            self._resume()
        self._writer.write(data)

    def publish(self) -> None:
        if self._in_place:
            self._writer.flush()
        elif self._writer is not None or self._failed:
            self.close()
            if self._is_local:
                self._open(append=True)

    def close(self) -> None:
        self._check_intact()
        if self._writer is not None:
            self._size = self.size
            writer, self._writer, self._in_place, self._failed = self._writer, None, False, True
            writer.close()
            self._failed, self._version = False, writer._published.version

    def abandon(self, error: BaseException) -> None:
        writer, self._writer, self._in_place = self._writer, None, False
        if writer is not None:
            writer.__exit__(type(error), error, error.__traceback__)

    def _open(self, *, append: bool) -> None:
        self._writer = self._fs.open(self._path, "ab" if append else "wb")
        self._writer._lands_unclosed = True
        self._in_place = append and self._is_local
        self._size = self._writer.tell()

    def _resume(self) -> None:
        self._check_intact()
        if self._process != os.getpid():
            cause = "A file that is open for writing cannot be used in a forked child"
            raise path_error(UnsupportedError, self._path, cause)
        self._open(append=True)
        if self._append:
            return
        try:
            current = self._fs.stat(self._path).version
        except FileNotFoundError:
            current = None
        if current != self._version:
            error = path_error(FileChangedError, self._path, "The file changed since its flush")
            self.abandon(error)
            self._failed = True
            raise error

    def _check_intact(self) -> None:
        # Going on would leave a hole where the bytes of the failed flush belong.
        if self._failed:
            raise path_error(OSError, self._path, "An earlier flush failed, so bytes are missing")
