"""Small pieces of the operating system that reading and writing share."""

import contextlib
import os
from collections.abc import Iterator
from stat import S_ISDIR, S_ISREG

from tffs.plugin import Stat, path_error


def describe(status: os.stat_result) -> Stat:
    if S_ISDIR(status.st_mode):
        return Stat(0, status.st_mtime_ns, is_dir=True, version="")
    if not S_ISREG(status.st_mode):  # A pipe, a device or a link: its bytes have no version.
        return Stat(status.st_size, status.st_mtime_ns, is_dir=False, version="")
    version = f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"
    return Stat(status.st_size, status.st_mtime_ns, is_dir=False, version=version)


@contextlib.contextmanager
def errors_name(path: str) -> Iterator[None]:
    """Report the user's path, in place of a descriptor, a parent or a temporary name."""
    try:
        yield
    except OSError as error:
        if error.errno is None or (error.filename == path and error.filename2 is None):
            raise
        raise type(error)(error.errno, error.strerror, path) from None


def make_parents(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    except FileExistsError:
        raise path_error(NotADirectoryError, path) from None
