"""The errors that no built-in class fits, and how any text names a path without its secrets."""

import errno
import io
import os
import re
from typing import TypeVar

_Error = TypeVar("_Error", bound=OSError)

# These also match a URL that pathlib has left with one slash, and one in fsspec's spelling.
_WEB = r"(?:(?<![\w/])https?://?|tffs://https?/)"
_ANY = r"(?:tffs://\w+/|://?)"

# Outside the web, a name with no colon is no secret: Azure writes `container@account`.
_PASSWORD = (
    rf"(?i)({_WEB}(?=[^/?\s]*@)|{_ANY}(?!arn:)(?=[^/?\s:@\[]*:))"
    r"(?P<secret>[^/?\s]*|[^/:]*:(?!\d+[/?\s])\S*?)@"
)

# Outside the web, "?" is a letter of a name, unless a credential follows it.
_QUERY = (
    rf"(?is)({_WEB}[^?]*|:/[^?]*(?=\?(?:[^?]*&)?[\w-]*(?:sig|signature|token|password|secret)=))"
    r"\?(?!\*\*\*|\s)(?P<secret>.+)"
)

# A shorter secret is not looked for outside its URL, where it would match ordinary words.
_SHORTEST_SECRET = 6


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
    url = path if isinstance(path, str) else ""  # A plugin may pass a Path.
    cause = escaped(hide_secrets(cause, url)) if cause else os.strerror(number)
    return kind(number, cause, hide_secrets(url) or path)


def is_about(error: OSError, path: str) -> bool:
    """Whether `error` names `path`. Its `filename` lacks the path's secrets."""
    return error.filename in (path, hide_secrets(path))


class SecretUrl(str):
    """A URL whose repr hides its secrets, so that any message may quote it with `!r`."""

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(hide_secrets(self))

    def __add__(self, more: str) -> "SecretUrl":
        return SecretUrl(super().__add__(more))

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)  # A user's saved state must not depend on this class.


def quotable(path: str) -> str:
    """The same text, whose repr is safe to show."""
    return SecretUrl(path) if ("?" in path or "@" in path) and secrets_of(path) else path


def secrets_of(url: str) -> list[str]:
    """The user and password, and the query, as far as `url` has them."""
    found = ("@" in url and re.search(_PASSWORD, url), "?" in url and re.search(_QUERY, url))
    return [match["secret"] for match in found if match]


def hide_secrets(text: str, url: str = "") -> str:
    """Put *** for each URL's password and query, and for those of `url` wherever they are quoted.

    A query has no reliable end, so all the text after its start is dropped.
    """
    for secret in secrets_of(url):
        for piece in (secret, secret.partition(":")[2]):
            if len(piece) >= _SHORTEST_SECRET:
                text = text.replace(piece, "***")
    if "@" in text:
        text = re.sub(_PASSWORD, r"\1***@", text)
    return re.sub(_QUERY, r"\1?***", text) if "?" in text else text


def remove_secrets(error: OSError, path: str) -> None:
    """Clean an error that a plugin raised for `path`. A library's error below it may be dropped."""
    if is_about(error, path):
        error.filename = hide_secrets(path)
    elif isinstance(error.filename, str):
        error.filename = hide_secrets(error.filename, path)
    if isinstance(error.strerror, str):
        error.strerror = hide_secrets(error.strerror, path)
    error.args = tuple(hide_secrets(it, path) if isinstance(it, str) else it for it in error.args)
    links: list[BaseException] = [error]
    for link in links:
        links += [it for it in (link.__cause__, link.__context__) if it and it not in links]
    below = [text for link in links[1:] for text in (str(link), repr(link))]
    if secrets_of(path) or any(map(secrets_of, below)):
        error.__cause__ = error.__context__ = None


def escaped(text: str) -> str:
    """Text that cannot move a terminal's cursor, recolour it or start a new line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
