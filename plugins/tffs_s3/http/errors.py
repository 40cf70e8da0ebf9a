"""Turns a socket's error into one of the plugin contract."""

import errno
import ssl

from tffs.plugin import path_error, transient

OUT_OF_DESCRIPTORS = (errno.EMFILE, errno.ENFILE)


def network_error(error: BaseException, url: str) -> OSError:
    """Name the path in a socket's error, and mark it as transient unless trust is the cause."""
    if isinstance(error, ssl.SSLCertVerificationError):
        cause = getattr(error, "verify_message", None) or error.args[-1]
        return path_error(ConnectionError, url, f"The store's certificate is not trusted: {cause}")
    if isinstance(error, TimeoutError):
        return transient(path_error(TimeoutError, url, "The store stopped answering"))
    if isinstance(error, ConnectionRefusedError):
        return transient(path_error(ConnectionRefusedError, url, error.strerror))
    if isinstance(error, OSError) and error.errno in OUT_OF_DESCRIPTORS:
        # Slowing the other threads down leaves their connections idle, for this one to use.
        return transient(OSError(error.errno, error.strerror, url), throttled=True)
    detail = getattr(error, "strerror", None) or str(error) or type(error).__name__
    cause = f"The connection to the store failed: {detail}"
    return transient(path_error(ConnectionError, url, cause))
