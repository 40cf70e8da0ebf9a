"""The index's tables for local copies: which files each has, and when it was last asked for.

A file that several copies have is charged once, and is removed with the last of them.
"""

import contextlib
import errno
import math
import sqlite3
from collections.abc import Callable, Mapping

from tffs.cache.disk import copy_files

SCHEMA = (
    "CREATE TABLE copies (key PRIMARY KEY, used) WITHOUT ROWID",
    "CREATE INDEX copies_by_age ON copies (used)",
    "CREATE TABLE copied_files (copy, file, charge, PRIMARY KEY (copy, file)) WITHOUT ROWID",
    "CREATE INDEX copies_by_file ON copied_files (file)",
)

_UNSHARED_FILES = """
    SELECT file, charge FROM copied_files AS own WHERE copy = ?1
    AND NOT EXISTS (SELECT 1 FROM copied_files WHERE file = own.file AND copy != ?1)
"""


class CopyIndex:
    """The methods run inside a transaction of the Index, which stores `size` and `count`."""

    def __init__(self, database: sqlite3.Connection, root: str, clock: Callable[[], int]) -> None:
        self._database = database
        self._root = root
        self._clock = clock
        self.size = self.count = 0

    def add_from_disk(self) -> None:
        """Fill a new index with the copies that are there already."""
        for key, charges in copy_files.scan(self._root):
            self._insert(key, charges, used=0)

    def add(self, key: str, charges: Mapping[str, int], limit: int) -> None:
        """Evict until the copies fit in `limit`. If they cannot, raise, and evict nothing."""
        self._insert(key, charges, self._clock())
        with contextlib.ExitStack() as locked:
            evicted = []
            while self.size > limit:
                if (oldest := self._lock_oldest(math.inf, locked)) is None:
                    own = sum(charges.values())
                    cause = f"It needs {own:,} bytes, and there is room for {limit:,}"
                    if self.size > own:
                        cause += f", of which copies that are in use take {self.size - own:,}"
                    raise OSError(errno.ENOSPC, cause)
                evicted.append((oldest, self._delete(oldest)))
            for copy, files in evicted:
                copy_files.remove(self._root, copy, files)

    def note_use(self, key: str) -> None:
        self._database.execute("UPDATE copies SET used = ? WHERE key = ?", (self._clock(), key))

    def held_size(self) -> int:
        execute, locks = self._database.execute, copy_files.copy_locks(self._root)
        charges: dict[str, int] = {}
        for (key,) in execute("SELECT key FROM copies"):
            if locks.acquire(lock := copy_files.lock_of(key), 1):
                locks.release(lock, 1)
            else:
                query = "SELECT file, charge FROM copied_files WHERE copy = ?"
                charges.update(execute(query, (key,)))
        return sum(charges.values())

    def evict_oldest(self, before: float = math.inf) -> bool:
        """Returns False if each copy is held, or has been used since `before`."""
        with contextlib.ExitStack() as locked:
            if key := self._lock_oldest(before, locked):
                copy_files.remove(self._root, key, self._delete(key))
        return key is not None

    def _lock_oldest(self, before: float, locked: contextlib.ExitStack) -> str | None:
        locks = copy_files.copy_locks(self._root)
        query = "SELECT key FROM copies WHERE used < ? ORDER BY used"
        oldest, held = None, []
        with contextlib.closing(self._database.execute(query, (before,))) as rows:
            for (key,) in rows:
                if locks.acquire(lock := copy_files.lock_of(key), 1):
                    locked.callback(locks.release, lock, 1)
                    oldest = key
                    break
                held.append(key)
        for key in held:
            self.note_use(key)
        return oldest

    def _insert(self, key: str, charges: Mapping[str, int], used: int) -> None:
        """A copy that is there already may lack files, if the index was rebuilt."""
        before = sum(self._unshared_files(key).values())
        is_new = self._database.execute("INSERT OR IGNORE INTO copies VALUES (?, ?)", (key, used))
        self._database.executemany(
            "INSERT OR REPLACE INTO copied_files VALUES (?, ?, ?)",
            [(key, file, charge) for file, charge in charges.items()],
        )
        self.size += sum(self._unshared_files(key).values()) - before
        self.count += is_new.rowcount

    def _delete(self, key: str) -> dict[str, int]:
        """Returns the files that no copy has any longer."""
        files = self._unshared_files(key)
        self._database.execute("DELETE FROM copied_files WHERE copy = ?", (key,))
        self._database.execute("DELETE FROM copies WHERE key = ?", (key,))
        self.size -= sum(files.values())
        self.count -= 1
        return files

    def _unshared_files(self, key: str) -> dict[str, int]:
        return dict(self._database.execute(_UNSHARED_FILES, (key,)))
