"""The index's tables for local copies: which files each has, and when it was last asked for.

A file that several copies have is charged once, and is removed with the last of them.
"""

import errno
import math
import sqlite3
from collections.abc import Callable, Mapping

from tffs.cache.disk import copy_files
from tffs.cache.disk.holds import lock_of_copy
from tffs.cache.disk.locks import Lease, if_free, with_lease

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

# One of the few oldest is usually free, so all are read only if none is.
_FEW, _ALL = 8, -1


class CopyIndex:
    """The methods run inside a transaction of the Index, which stores `size` and `count`."""

    def __init__(self, database: sqlite3.Connection, root: str, clock: Callable[[], int]) -> None:
        self._database = database
        self._root = root
        self._clock = clock
        self.size = self.count = 0

    def add_from_disk(self) -> None:
        """Count the copies and the files that are on the disk."""
        for key, charges in copy_files.scan(self._root):
            self._insert(key, charges, used=0)

    def add(self, key: str, charges: Mapping[str, int], limit: int) -> None:
        """Evict until the copies fit in `limit`. If they cannot, raise, and evict nothing."""

        def make_room(lease: Lease) -> None:
            evicted = []
            while self.size > limit:
                if (oldest := self._lock_oldest(math.inf, lease)) is None:
                    own = sum(charges.values())
                    cause = f"It needs {own:,} bytes, and there is room for {limit:,}"
                    if self.size > own:
                        cause += f", of which copies that are in use take {self.size - own:,}"
                    raise OSError(errno.ENOSPC, cause)
                evicted.append((oldest, self._delete(oldest)))
            for copy, files in evicted:
                copy_files.remove(self._root, copy, files)

        self._insert(key, charges, self._clock())
        with_lease(make_room)

    def note_use(self, key: str) -> None:
        self._database.execute("UPDATE copies SET used = ? WHERE key = ?", (self._clock(), key))

    def oldest_use(self) -> int | None:
        used: int | None = self._database.execute("SELECT min(used) FROM copies").fetchone()[0]
        return used

    def held_size(self) -> int:
        execute = self._database.execute
        charges: dict[str, int] = {}
        for (key,) in execute("SELECT key FROM copies").fetchall():
            if not if_free(*lock_of_copy(self._root, key), lambda: None):
                query = "SELECT file, charge FROM copied_files WHERE copy = ?"
                charges.update(execute(query, (key,)))
        return sum(charges.values())

    def evict_oldest(self, before: float = math.inf) -> bool:
        """Returns False if each copy is held, or has been used since `before`."""

        def evict(lease: Lease) -> bool:
            if key := self._lock_oldest(before, lease):
                copy_files.remove(self._root, key, self._delete(key))
            return key is not None

        return with_lease(evict)

    def _lock_oldest(self, before: float, lease: Lease) -> str | None:
        query = "SELECT key FROM copies WHERE used < ? ORDER BY used LIMIT ?"
        for most in _FEW, _ALL:
            # A cursor that Ctrl-C left open would keep the index locked.
            for (key,) in self._database.execute(query, (before, most)).fetchall():
                if lease.acquire(*lock_of_copy(self._root, key)):
                    return str(key)
                self.note_use(key)
        return None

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
        if not self._database.execute("DELETE FROM copies WHERE key = ?", (key,)).rowcount:
            raise sqlite3.DatabaseError("A copy is listed, but has no row")
        self.size -= sum(files.values())
        self.count -= 1
        return files

    def _unshared_files(self, key: str) -> dict[str, int]:
        return dict(self._database.execute(_UNSHARED_FILES, (key,)))
