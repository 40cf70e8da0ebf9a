"""TensorFlow's error classes, and the translation of tffs's errors into them."""

import errno
import functools
import os
import sys
from types import TracebackType
from typing import Any, ClassVar

from tffs.errors import CorruptFileError, FileChangedError, UnsupportedError, hide_secrets


class OpError(OSError):
    """The base of every gfile error. `error_code` is TensorFlow's status code."""

    error_code: ClassVar[int] = 2
    _errno: ClassVar[int] = errno.EIO

    @property
    def message(self) -> str:
        return str(self)


class UnknownError(OpError):
    """A failure that no other class describes."""


class InvalidArgumentError(OpError, ValueError):
    """A bad mode, offset or path."""

    error_code, _errno = 3, errno.EINVAL


class DeadlineExceededError(OpError, TimeoutError):
    """The store stayed silent."""

    error_code, _errno = 4, errno.ETIMEDOUT


class NotFoundError(OpError, FileNotFoundError):
    """Nothing is at the path."""

    error_code, _errno = 5, errno.ENOENT


class AlreadyExistsError(OpError, FileExistsError):
    """Something is at the path already."""

    error_code, _errno = 6, errno.EEXIST


class PermissionDeniedError(OpError, PermissionError):
    """Access is denied, or the file is not open in that direction."""

    error_code, _errno = 7, errno.EACCES


class ResourceExhaustedError(OpError):
    """No space, quota or descriptors are left."""

    error_code, _errno = 8, errno.ENOSPC


class FailedPreconditionError(OpError):
    """A file where a directory is needed, the reverse, or a directory that is not empty."""

    error_code, _errno = 9, errno.EINVAL


class AbortedError(OpError, FileChangedError):
    """Someone else replaced the file while it was in use."""

    error_code, _errno = 10, errno.ESTALE


class OutOfRangeError(OpError, ValueError):
    """A seek past the end of the file."""

    error_code, _errno = 11, errno.ERANGE


class UnimplementedError(OpError, UnsupportedError):
    """An unknown scheme, or something that its backend cannot do."""

    error_code, _errno = 12, errno.ENOTSUP


class UnavailableError(OpError, ConnectionError):
    """The store cannot be reached."""

    error_code, _errno = 14, errno.ECONNABORTED


class DataLossError(OpError, CorruptFileError):
    """The bytes are damaged."""

    error_code, _errno = 15, errno.EBADMSG


_BY_CLASS: dict[type[OSError], type[OpError]] = {
    FileNotFoundError: NotFoundError,
    FileExistsError: AlreadyExistsError,
    PermissionError: PermissionDeniedError,
    IsADirectoryError: FailedPreconditionError,
    NotADirectoryError: FailedPreconditionError,
    TimeoutError: DeadlineExceededError,
    ConnectionError: UnavailableError,
    FileChangedError: AbortedError,
    CorruptFileError: DataLossError,
    UnsupportedError: UnimplementedError,
}
_BY_NUMBER: dict[int | None, type[OpError]] = {
    errno.EINVAL: InvalidArgumentError,
    errno.ENAMETOOLONG: InvalidArgumentError,
    errno.ENOTEMPTY: FailedPreconditionError,
    errno.EBUSY: FailedPreconditionError,
    errno.EROFS: PermissionDeniedError,
    errno.ENOSPC: ResourceExhaustedError,
    errno.EDQUOT: ResourceExhaustedError,
    errno.EMFILE: ResourceExhaustedError,
    errno.ENFILE: ResourceExhaustedError,
    errno.EFBIG: OutOfRangeError,
}


def new_error(
    kind: type[OpError], path: str, cause: str | None = None, *, also: type[Exception] = OSError
) -> OpError:
    """An error of `kind` that is an instance of `also` too."""
    return _build(kind, also, (kind._errno, cause or os.strerror(kind._errno), hide_secrets(path)))


def translate(error: OSError, kind: type[OpError] | None = None) -> OpError:
    """`error` under TensorFlow's name for it, or as `kind`. It keeps its built-in class."""
    builtin = next((known for known in _BY_CLASS if isinstance(error, known)), OSError)
    kind = kind or _BY_CLASS.get(builtin) or _BY_NUMBER.get(error.errno, UnknownError)
    if type(error).__module__ == "builtins":
        builtin = type(error)
    arguments = error.args
    if error.filename is not None:
        arguments = (error.errno, error.strerror, error.filename, None, error.filename2)
    translated = _build(kind, builtin, arguments)
    translated.__cause__ = error.__cause__
    for note in getattr(error, "__notes__", ()):
        translated.add_note(note)
    return translated.with_traceback(error.__traceback__)


class _Translating:
    """`with translating:` gives TensorFlow's names to the errors of its block."""

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, OSError) and not isinstance(error, OpError):
            raise translate(error) from error.__cause__
        if type(error) is ValueError:  # How the core refuses a malformed path.
            raise _build(InvalidArgumentError, ValueError, error.args) from None


translating = _Translating()


def _build(kind: type[OpError], also: type[Exception], arguments: tuple[Any, ...]) -> OpError:
    # A program that has imported TensorFlow may still say `except tf.errors.NotFoundError`.
    theirs = getattr(getattr(sys.modules.get("tensorflow"), "errors", None), kind.__name__, None)
    if not (isinstance(theirs, type) and issubclass(theirs, Exception)):
        theirs = Exception
    return _combined(kind, also, theirs)(*arguments)  # type: ignore[arg-type]


@functools.cache
def _combined(kind: type[OpError], also: type[Exception], theirs: type[Exception]) -> type[OpError]:
    """A subclass of `kind` that is also a built-in error and TensorFlow's, and that pickles."""
    more = [base for base in (also, theirs) if not issubclass(kind, base)]
    if not more:
        return kind

    def reduce(error: OpError) -> tuple[Any, ...]:
        return _build, (kind, also, OSError.__reduce__(error)[1]), vars(error)

    members: dict[str, Any] = {"__module__": __name__, "__reduce__": reduce}
    if theirs is not Exception:  # TensorFlow's properties need its constructor, which is not run.
        members |= {"op": None, "node_def": None, "experimental_payloads": property(lambda _: {})}
    return type(kind.__name__, (kind, *more), members)
