"""Turns a library's exception, or an HTTP status, into an error of the plugin contract."""

import errno
import socket
import ssl

from tffs.plugin import path_error, transient

_KEPT = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)

_NO_ROUTE = (errno.ENETUNREACH, errno.ENETDOWN, errno.EHOSTUNREACH, errno.EHOSTDOWN)


def status_error(path: str, status: int, reason: str) -> OSError:
    """The error for an HTTP status."""
    cause = f"HTTP {status} {reason}".strip()
    if status in (404, 410):
        return path_error(FileNotFoundError, path, cause)
    if status in (401, 403, 407):
        return path_error(PermissionError, path, cause)
    error = path_error(OSError, path, cause)
    if status in (408, 429) or (status >= 500 and status not in (501, 505, 507)):
        return transient(error, throttled=status == 429)
    return error


def as_plugin_error(path: str, error: Exception) -> OSError:
    """Filesystems report many failures as a missing file, so the causes of `error` count too."""
    for link in causes_of(error):
        status = _status_of(link)
        cause = str(link) or type(link).__name__
        if status is not None and not (status == 404 and isinstance(error, _KEPT)):
            return status_error(path, status, type(link).__name__)
        if isinstance(link, ssl.SSLCertVerificationError):
            return path_error(ConnectionError, path, cause)
        if isinstance(link, TimeoutError):
            return transient(path_error(TimeoutError, path, cause))
        has_no_route = isinstance(link, OSError) and link.errno in _NO_ROUTE
        if has_no_route or isinstance(link, ConnectionError | EOFError | socket.gaierror):
            refused = isinstance(link, ConnectionRefusedError)
            kind = ConnectionRefusedError if refused else ConnectionError
            return transient(path_error(kind, path, cause))
    for kept in _KEPT:
        if isinstance(error, kept):
            return path_error(kept, path)
    return path_error(OSError, path, f"{type(error).__name__}: {error}")


def causes_of(error: BaseException | None) -> list[BaseException]:
    links: list[BaseException] = []
    while error is not None and error not in links:
        links.append(error)
        error = error.__cause__
    return links


def _status_of(error: BaseException) -> int | None:
    for holder in (error, getattr(error, "response", None)):
        for name in ("status", "status_code", "code"):
            status = getattr(holder, name, None)
            if isinstance(status, int):
                return status if 400 <= status < 600 else None
    return None
