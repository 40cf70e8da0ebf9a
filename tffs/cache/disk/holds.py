"""Which local copies are in use. Each process that holds a copy shares that copy's lock."""

import errno
import re
import time

from tffs.cache.disk.copy_files import lock_of
from tffs.cache.disk.locks import KeyLocks, locks_for

# The kernel goes through all of a file's locks to add one, and a forked child takes its parent's
# again. With one file, that would make a fork quadratic in the number of copies that are held.
_LOCK_FILES = 64

# Evicting a large copy takes seconds. A process that takes this long has been stopped.
_WAIT_SECONDS = 60.0

_GIVEN_PATH = re.compile(r"(.+)/copies/([0-9a-f]{32})/[^/]+", re.DOTALL)


class Hold:
    """Keeps a copy from being evicted, from `take` until it is called or collected."""

    def __init__(self, root: str, key: str) -> None:
        self._locks, self._lock = lock_of_copy(root, key)
        self._root = root

    def take(self) -> None:
        share_or_raise(self._locks, self._lock, self, self._root)

    def pass_to_process(self) -> None:
        """Hold the copy until `release_given` or the end of the process instead."""
        self._locks.share(self._lock, self._locks)
        self()

    def __call__(self) -> None:
        self._locks.unshare(self._lock, self)


def release_given(real_path: str) -> None:
    """Undo `pass_to_process`, if this is the path of a copy's file or folder."""
    if given := _GIVEN_PATH.fullmatch(real_path):
        locks = _locks_of(given[1], given[2])
        locks.unshare(lock_of(given[2]), locks)


def lock_of_copy(root: str, key: str) -> tuple[KeyLocks, int]:
    locks = _locks_of(root, key)
    locks.reopen_if_replaced()
    return locks, lock_of(key)


def share_or_raise(locks: KeyLocks, lock: int, owner: object, root: str) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not locks.share(lock, owner):
        if time.monotonic() > deadline:
            cause = "A process was stopped while it removed a local copy. Resume it, or end it"
            raise TimeoutError(errno.ETIMEDOUT, cause, root)
        time.sleep(0.01)


def _locks_of(root: str, key: str) -> KeyLocks:
    return locks_for(root, f"holds-{int(key[-2:], 16) % _LOCK_FILES}")
