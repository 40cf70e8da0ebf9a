"""The errors that no built-in class fits, and one way to build any error that names a path."""

import errno
import io
import os
from typing import TypeVar

_Error = TypeVar("_Error", bound=OSError)


class FileChangedError(OSError):
    """The file is no longer the version that was being read, or that a write required."""


class CorruptFileError(OSError):
    """The file's bytes are not what its format requires."""


class UnsupportedError(io.UnsupportedOperation):
    """The backend or format cannot do what was asked."""


_ERROR_NUMBERS: dict[type[OSError], int] = {
    ConnectionError: errno.ECONNABORTED,
    ConnectionRefusedError: errno.ECONNREFUSED,
    CorruptFileError: errno.EBADMSG,
    FileChangedError: errno.ESTALE,
    FileExistsError: errno.EEXIST,
    FileNotFoundError: errno.ENOENT,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
    PermissionError: errno.EACCES,
    TimeoutError: errno.ETIMEDOUT,
    UnsupportedError: errno.ENOTSUP,
}


def path_error(kind: type[_Error], path: str, cause: str | None = None) -> _Error:
    """Build an error of `kind` with `errno`, `strerror` and `filename` set, as `os` does."""
    number = _ERROR_NUMBERS.get(kind, errno.EIO)
    return kind(number, escaped(cause) if cause else os.strerror(number), path)


def escaped(text: str) -> str:
    """Text that cannot move a terminal's cursor, recolour it or start a new line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
