"""Who is writing or evicting which blocks, among threads and processes.

Each block has a byte of one file, locked with POSIX record locks: the kernel releases
those of a killed process, and a forked child inherits none. They belong to a whole process, which
loses them all if it closes any descriptor of the file. So a process has one `KeyLocks` for each
file, and `_held` settles matters between its threads.

A local copy has a byte of a second such file, on which each process that holds it shares a lock.
"""

import contextlib
import errno
import fcntl
import os
import threading
from typing import Any

from tffs._interpreter.forks import repair_after_fork

_instances: dict[str, "KeyLocks"] = {}


class KeyLocks:
    def __init__(self, path: str) -> None:
        self._path = path
        self.descriptor = -1
        self._held: dict[int, Any] = {}  # A shared key has the set of its owners.
        self._after_fork()
        repair_after_fork(self)

    def reopen_if_replaced(self) -> None:
        """Open the file, or open it anew if the directory was deleted while in use."""
        with self._opening:
            if self.descriptor < 0 or not os.fstat(self.descriptor).st_nlink:
                fresh = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
                stale, self.descriptor = self.descriptor, fresh
                if stale >= 0:
                    os.close(stale)

    def acquire(self, key: int, count: int) -> bool:
        """Take `count` consecutive keys, all or none, without waiting."""
        owner = object()
        taken = 0
        try:
            while taken < count and self._held.setdefault(key + taken, owner) is owner:
                taken += 1
            if taken == count:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, count, key)
                taken = 0
                return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
        finally:
            for offset in range(taken):
                self._held.pop(key + offset, None)
        return False

    def release(self, key: int, count: int) -> None:
        if count > 0:
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN, count, key)
            except OSError:
                pass  # The file was replaced, and the lock went with it.
            finally:
                for offset in range(count):
                    self._held.pop(key + offset, None)

    def share(self, key: int, owner: object) -> bool:
        """Keep everyone from acquiring `key`, unless one has it now. Forked children do so too."""
        with self._sharing:
            owners = self._held.setdefault(key, {owner})
            if not isinstance(owners, set):
                return False
            owners.add(owner)
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, key)
            except OSError as error:
                self.unshare(key, owner)
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
                return False
            return True

    def unshare(self, key: int, owner: object) -> None:
        with self._sharing:
            if isinstance(owners := self._held.get(key), set):
                owners.discard(owner)
                if not owners:
                    self.release(key, 1)

    def _after_fork(self) -> None:
        self._opening = threading.Lock()
        self._sharing = threading.RLock()  # A finalizer may unshare.
        inherited, self._held = self._held, {}
        for key, owners in inherited.items():
            for owner in owners if isinstance(owners, set) else ():
                with contextlib.suppress(OSError):  # A daemon may have closed the descriptor.
                    self.share(key, owner)


def locks_for(root: str, name: str = "locks") -> KeyLocks:
    path = os.path.join(os.path.realpath(root), name)
    return _instances.get(path) or _instances.setdefault(path, KeyLocks(path))
