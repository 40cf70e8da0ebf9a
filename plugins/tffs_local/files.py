"""Small pieces of the operating system that reading and writing share."""

import contextlib
import os
from collections.abc import Iterator
from stat import S_ISDIR, S_ISREG

from tffs.plugin import Stat, path_error


def describe(status: os.stat_result) -> Stat:
    size, mtime = status.st_size, status.st_mtime_ns
    if S_ISREG(status.st_mode):
        # A listing does this for every file, and % is quicker than an f-string with formats.
        return Stat(size, mtime, False, "%x-%x-%x" % (status.st_ino, size, mtime))  # noqa: UP031
    if S_ISDIR(status.st_mode):
        return Stat(0, mtime, is_dir=True, version="")
    return Stat(size, mtime, is_dir=False, version="")  # A pipe, device or link has no version.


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
