"""Renames that honour a write's condition, even against other processes."""

import contextlib
import ctypes
import errno
import fcntl
import os
import time
from collections.abc import Iterator

from tffs.plugin import Condition, path_error
from tffs_local.files import describe

_LOCK_WAIT_SECONDS = 30.0

# Linux can rename on condition that the target is absent, but `os` does not offer it.
_renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


def publish(source: str, target: str, condition: Condition) -> None:
    """Rename `source` to `target` if `condition` holds.

    A condition on the version takes a lock, and so is atomic only against other such writers.
    """
    if condition == Condition():
        os.replace(source, target)
    elif condition.version is not None or not (
        _rename_if_absent(source, target) or _move_by_link(source, target)
    ):
        with _directory_lock(target):
            try:
                current = describe(os.lstat(target))
            except FileNotFoundError:
                current = None
            condition.check(target, current)
            os.replace(source, target)


def _rename_if_absent(source: str, target: str) -> bool:
    """Returns False for any failure, since the slower ways then succeed or find the cause."""
    if _renameat2 is None or "\0" in source + target:
        return False
    old, new = os.fsencode(source), os.fsencode(target)
    return not _renameat2(_AT_FDCWD, old, _AT_FDCWD, new, _RENAME_NOREPLACE)


def _move_by_link(source: str, target: str) -> bool:
    """A new link fails if its name is taken. Directories and some mounts can have none."""
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        raise path_error(FileExistsError, target) from None
    except (OSError, NotImplementedError):
        return False
    try:
        os.unlink(source)
    except PermissionError:
        os.unlink(target)
        raise
    return True


@contextlib.contextmanager
def _directory_lock(path: str) -> Iterator[None]:
    descriptor = os.open(os.path.dirname(path.rstrip("/")) or ".", os.O_RDONLY)
    try:
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while _is_locked_elsewhere(descriptor):
            if time.monotonic() > deadline:
                raise path_error(TimeoutError, path, "Another writer holds the directory's lock")
            time.sleep(0.002)
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may hold a copy open.
        os.close(descriptor)


def _is_locked_elsewhere(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.EWOULDBLOCK  # Any other error: the mount has no such locks.
    return False
