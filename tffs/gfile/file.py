"""GFile: TensorFlow's file object."""

import codecs
import io
import operator
import os
from types import TracebackType
from typing import Any, Self

from tffs.core import components_of, filesystem_or_default
from tffs.errors import quotable
from tffs.gfile.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    OutOfRangeError,
    PermissionDeniedError,
    UnimplementedError,
    new_error,
    translating,
)
from tffs.gfile.paths import Path
from tffs.gfile.writer import FlushableWriter

_MODES = ("r", "w", "a", "r+", "w+", "a+")
_Decoder = codecs.getincrementaldecoder("utf-8")


class GFile:
    """A file in mode r, w, a, r+, w+ or a+: UTF-8 text, or bytes with b. For one thread at a time.

    Writes always go to the end. `flush()`, `close()` and a clean exit from `with` publish them, and
    reads in a `+` mode see what has been published. A file that is never closed is published when
    it is collected or at exit, unless an exception ended it. Positions and sizes count bytes.
    """

    def __init__(self, name: Path, mode: str = "r") -> None:
        self._name = name
        self._mode = mode
        self._path = quotable(os.fsdecode(name))
        kind = mode.replace("b", "", 1)
        if kind not in _MODES:
            cause = f"The mode must be one of {', '.join(_MODES)}, with or without b, not {mode!r}"
            raise new_error(InvalidArgumentError, self._path, cause)
        self._fs = filesystem_or_default()
        self._is_binary = "b" in mode
        self._can_read = kind == "r" or "+" in kind
        self._reader: Any = None
        self._writer: FlushableWriter | None = None
        self._resume_at = 0
        self._closed = False
        with translating:
            if kind[0] == "r":
                self._reader = self._fs.open(self._path, "rb")
            if kind != "r":
                append, open_now = kind[0] != "w", kind != "r+"
                self._writer = FlushableWriter(self._fs, self._path, append=append, now=open_now)

    @property
    def name(self) -> Path:
        return self._name

    @property
    def mode(self) -> str:
        return self._mode

    @property
    def closed(self) -> bool:
        return self._closed

    def read(self, n: int | None = -1) -> Any:
        """Read `n` bytes, or all that are left. Text goes on to the end of its last character."""
        with translating:
            reader = self._input()
            return self._as_result(reader.read(-1 if n is None or n < 0 else n), reader)

    def readline(self, size: int | None = -1) -> Any:
        """Read a line with its ending, which for text is "\\n" in place of "\\r\\n"."""
        with translating:
            reader = self._input()
            line = reader.readline(size)
            if not self._is_binary and line.endswith(b"\r\n"):
                line = line[:-2] + b"\n"
            return self._as_result(line, reader)

    def readlines(self) -> list[Any]:
        return list(self)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        line = self.readline()
        if not line:
            raise StopIteration
        return line

    next = __next__

    def seek(self, offset: int | None = None, whence: int = 0, position: int | None = None) -> None:
        """Move the reading position, at most to the end. `position` is an old name of `offset`."""
        given = [value for value in (offset, position) if value is not None]
        if len(given) != 1:
            raise TypeError(f"seek() takes one of offset and position: {self._path!r}")
        distance = operator.index(given[0])
        with translating:
            reader = self._input()
            if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
                raise new_error(InvalidArgumentError, self._path, f"Invalid whence {whence!r}")
            here, end = reader.tell(), reader.seek(0, os.SEEK_END)
            target = distance + (0, here, end)[whence]
            reader.seek(here if target < 0 else min(target, end))
            if not 0 <= target <= end:
                kind = InvalidArgumentError if target < 0 else OutOfRangeError
                raise new_error(kind, self._path, f"Cannot seek to {target} in {end} bytes")

    def seekable(self) -> bool:
        return self._can_read

    def tell(self) -> int:
        """The reading position, or for a file that is only written, its size so far."""
        self._check_open()
        if not self._can_read:
            return self.size()
        with translating:
            return self._resume_at if self._reader is None else int(self._reader.tell())

    def size(self) -> int:
        """The file's size now, with all that this object has written."""
        if self._writer is not None and self._writer.is_started and not self._closed:
            return self._writer.size
        core = components_of(self._fs)
        with translating:
            return core.locate(self._path).stat(fresh=True).size

    def fileno(self) -> int:
        raise new_error(UnimplementedError, self._path, "A GFile has no descriptor")

    def write(self, file_content: Any) -> None:
        """Add text or bytes to the end, whatever the mode."""
        self._check_open()
        if self._writer is None:
            raise new_error(PermissionDeniedError, self._path, "The file is not open for writing")
        with translating:
            self._writer.write(as_bytes(file_content))

    def flush(self) -> None:
        """Publish all that was written so far. On an object store, this rewrites the file."""
        if self._writer is not None and not self._closed:
            with translating:
                self._writer.publish()
                self._drop_reader()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            with translating:
                self._drop_reader()
                if self._writer is not None:
                    self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or self._writer is None:
            self.close()
        else:
            self._closed = True
            self._drop_reader()
            self._writer.abandon(error)

    def __repr__(self) -> str:
        return f"<GFile {self._path!r}, mode {self._mode!r}>"

    def _input(self) -> Any:
        """The reader. In a `+` mode it is opened again after each flush, to see the new bytes."""
        if self._reader is None:
            self._check_open()
            if not self._can_read or self._writer is None:
                cause = "The file is not open for reading"
                raise new_error(PermissionDeniedError, self._path, cause)
            self._reader = self._writer.open_published()
            self._reader.seek(self._resume_at)
        return self._reader

    def _drop_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader is not None:
            self._resume_at = reader.tell() if reader.seekable() else 0
            reader.close()

    def _as_result(self, data: bytes, reader: io.BufferedIOBase) -> str | bytes:
        if self._is_binary:
            return data
        if data[-1:].isascii():
            return data.decode()
        decoder = _Decoder()
        text = decoder.decode(data)
        while decoder.getstate()[0]:
            more = reader.read(1)
            text += decoder.decode(more, final=not more)
        return text

    def _check_open(self) -> None:
        if self._closed:
            cause = "I/O operation on closed file"
            raise new_error(FailedPreconditionError, self._path, cause, also=ValueError)


def as_bytes(content: Any) -> Any:
    return content.encode() if isinstance(content, str) else content
