"""Who is writing or evicting which blocks, among threads and processes.

Each block has a byte of one file, locked with POSIX record locks: the kernel releases
those of a killed process, and a forked child inherits none. They belong to a whole process, which
loses them all if it closes any descriptor of the file. So a process has one `KeyLocks` for each
file, and `_held` settles matters between its threads.

A local copy has a byte of another such file, on which each process that holds it shares a lock.

Ctrl-C may strike at any call, so each lock has an owner, and releasing it twice does no harm.
"""

import contextlib
import errno
import fcntl
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from tffs._interpreter.forks import repair_after_fork

Result = TypeVar("Result")

_instances: dict[str, "KeyLocks"] = {}


class KeyLocks:
    # One for all files, as a finalizer may unshare any key while its thread has this lock.
    _sharing = threading.RLock()

    def __init__(self, path: str) -> None:
        self._path = path
        self.descriptor = -1
        self._held: dict[int, Any] = {}  # A shared key has a set of weak references to its owners.
        self._opening = threading.RLock()
        repair_after_fork(self)

    def reopen_if_replaced(self) -> None:
        """Open the file, or open it anew if the directory was deleted while in use."""
        with self._opening:
            if self.descriptor < 0 or not os.fstat(self.descriptor).st_nlink:
                fresh = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stale, self.descriptor = self.descriptor, fresh
                if stale >= 0:
                    os.close(stale)

    def acquire(self, keys: range, owner: "Lease") -> bool:
        """Take all of the keys or none, without waiting."""
        is_free = all(self._held.setdefault(key, owner) is owner for key in keys)
        if is_free and self._lock(fcntl.LOCK_EX, keys[0], len(keys)):
            return True
        self.release(keys, owner)
        return False

    def release(self, keys: range, owner: object) -> None:
        """Release those of the keys that `owner` has, which must be consecutive."""
        if owned := [key for key in keys if self._held.get(key) is owner]:
            try:  # noqa: SIM105 (this runs for each block)
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, len(owned), owned[0])
            except OSError:
                pass  # The file was replaced, and the lock went with it.
            for key in owned:
                self._held.pop(key, None)

    def share(self, key: int, owner: object) -> bool:
        """Keep everyone from acquiring `key`, unless one has it now. Forked children do so too.

        That lasts until `unshare`, or until `owner` is collected.
        """
        is_exiting = sys.is_finalizing  # By then, this module's names may be gone.
        reference = weakref.ref(owner, lambda _: None if is_exiting() else self.unshare(key, None))
        with self._sharing:
            owners = self._held.setdefault(key, {reference})
            if not isinstance(owners, set):
                return False
            owners.add(reference)
            if self._lock(fcntl.LOCK_SH, key, 1):
                return True
            self.unshare(key, owner)
            return False

    def unshare(self, key: int, owner: object) -> None:
        with self._sharing:
            if isinstance(owners := self._held.get(key), set):
                owners -= {each for each in owners.copy() if each() in (None, owner)}
                if not owners:
                    self.release(range(key, key + 1), owners)

    def _lock(self, kind: int, key: int, count: int) -> bool:
        try:
            fcntl.lockf(self.descriptor, kind | fcntl.LOCK_NB, count, key)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def _after_fork(self) -> None:
        self._opening, KeyLocks._sharing = threading.RLock(), threading.RLock()
        held = self._held.copy().items()
        self._held = {key: owners for key, owners in held if isinstance(owners, set) and owners}
        with contextlib.suppress(OSError):  # A daemon may have closed the descriptor.
            for key in self._held.copy():
                self._lock(fcntl.LOCK_SH, key, 1)


class Lease:
    """The owner of the locks that one piece of work acquires. `with_lease` makes it."""

    def __init__(self) -> None:
        self._tried: list[tuple[KeyLocks, range]] = []

    def acquire(self, locks: KeyLocks, key: int, count: int = 1) -> bool:
        self._tried.append((locks, keys := range(key, key + count)))
        return locks.acquire(keys, self)

    def end(self) -> None:
        while self._tried:
            locks, keys = self._tried[-1]
            locks.release(keys, self)
            self._tried.pop()


def with_lease(work: Callable[[Lease], Result]) -> Result:
    """Do `work`, and release its locks. A `with` block could be interrupted before its exit ran."""
    lease = Lease()
    try:
        try:
            return work(lease)
        finally:
            lease.end()
    finally:
        lease.end()  # Ctrl-C may have cut the first short.


def if_free(locks: KeyLocks, key: int, work: Callable[[], object], count: int = 1) -> bool:
    """Do `work` under a lock, unless someone has that. Returns whether it was done."""

    def locked(lease: Lease) -> bool:
        if is_free := lease.acquire(locks, key, count):
            work()
        return is_free

    return with_lease(locked)


def locks_for(root: str, name: str = "locks") -> KeyLocks:
    path = os.path.join(os.path.realpath(root), name)
    return _instances.get(path) or _instances.setdefault(path, KeyLocks(path))
