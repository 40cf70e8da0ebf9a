"""What the disk tier holds, and what it gives up to make room. Kept in SQLite.

A row is committed before its file is written, and deleted after its file is, so a process that is
killed at any moment leaves no file uncounted. Hits never come here: they set the file's time,
which is looked at when the entry is about to be evicted.

The policy: an entry that was never seen evicts the least recently used, so a new working set
displaces an old one at once. An entry that was evicted before is a sign of repeated passes over
more than fits, where LRU would never hit. It displaces only an entry that has gone unused for its
own last two visits; failing that, it passes through a small window, long enough for processes
that are reading it together. Local copies that nobody holds take their turn with the main queue.
"""

import contextlib
import math
import os
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from tffs.cache.disk import copy_index, entries
from tffs.cache.disk.locks import KeyLocks, if_free

Result = TypeVar("Result")

_WINDOW_SHARE = 0.03

# Left for the index itself. A ghost takes about 40 bytes of it.
_INDEX_SHARE = 0.01
_BYTES_PER_GHOST = 4096

MAIN_SHARE = 1 - _WINDOW_SHARE - _INDEX_SHARE

# The most entries that one admission looks at, which keeps the index's lock brief.
_MOST_STEPS = 128

# How many of those may be spared for having been hit. After an epoch, all of them have been.
_SECOND_CHANCES = 32

# A small window can evict an entry between the requests for its first blocks and its last.
_LONGEST_VISIT_NANOSECONDS = 5 * 10**9

_MAIN, _WINDOW = 0, 1

_TOTALS = "main, window, entries, ghosts, copies_size, copies, checksum"
_SCHEMA = (
    "CREATE TABLE entries (key INTEGER PRIMARY KEY, charge, queue, used, used_before)",
    "CREATE INDEX by_age ON entries (queue, used)",
    "CREATE TABLE ghosts (key INTEGER PRIMARY KEY, used, used_before)",
    f"CREATE TABLE totals ({_TOTALS})",
    "INSERT INTO totals VALUES (0, 0, 0, 0, 0, 0, 0)",
    *copy_index.SCHEMA,
    "PRAGMA user_version = 1",
)

_ADD_UP = """
    SELECT
        (SELECT coalesce(sum(charge), 0) FROM entries WHERE queue = 0),
        (SELECT coalesce(sum(charge), 0) FROM entries WHERE queue = 1),
        (SELECT count(*) FROM entries),
        (SELECT count(*) FROM ghosts),
        (SELECT coalesce(sum(charge), 0) FROM (SELECT DISTINCT file, charge FROM copied_files)),
        (SELECT count(*) FROM copies)
"""


class Index:
    """One connection, for one thread at a time. The other methods run inside `transact`."""

    def __init__(self, root: str, capacity: int, locks: KeyLocks, clock: Callable[[], int]) -> None:
        self._root = root
        self._locks = locks
        self._capacity = int(capacity * (1 - _INDEX_SHARE))
        self._window_capacity = int(capacity * _WINDOW_SHARE)
        self._most_ghosts = max(capacity // _BYTES_PER_GHOST, 1024)
        self._path = os.path.join(root, "index.sqlite")
        self._database = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False
        )
        self._inode = os.stat(self._path).st_ino
        self._is_set_up = False
        self._journal_mode = "TRUNCATE"
        self._sizes = [0, 0]
        self._ghosts = 0
        self.count = 0
        self.copies = copy_index.CopyIndex(self._database, root, clock)

    @property
    def size(self) -> int:
        return sum(self._sizes) + self.copies.size

    def is_current(self) -> bool:
        try:
            return os.stat(self._path).st_ino == self._inode
        except FileNotFoundError:
            return False

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._database.rollback()  # Closing alone keeps the lock while any cursor is alive.
        self._database.close()

    def destroy(self) -> None:
        """Delete a damaged index. The next one is built from the files."""
        self.close()
        if self.is_current():  # Or another process has been quicker.
            for path in (self._path + "-journal", self._path):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path)

    def keep_journal_in_memory(self) -> None:
        """For one transaction, so that eviction works on a full disk."""
        self._journal_mode, self._is_set_up = "MEMORY", False

    def transact(self, work: Callable[["Index"], Result]) -> Result:
        """Raises sqlite3.OperationalError at once if another process is in a transaction."""
        execute = self._database.execute
        if not self._is_set_up:
            execute("PRAGMA synchronous = OFF")  # A power cut may cost the index, never a byte.
            execute(f"PRAGMA journal_mode = {self._journal_mode}")
        execute("BEGIN EXCLUSIVE")
        try:
            if self._is_set_up or execute("PRAGMA user_version").fetchone()[0]:
                *totals, checksum = execute("SELECT * FROM totals").fetchone()
                if sum(totals) != checksum or min(totals) < 0:
                    raise sqlite3.DatabaseError("The totals are damaged")
                self._set_totals(totals)
            else:
                self._build()
            result = work(self)
            update = f"({_TOTALS}) = (?, ?, ?, ?, ?, ?, ?)"
            execute(f"UPDATE totals SET {update}", (*self._totals(), sum(self._totals())))
            execute("COMMIT")
            self._is_set_up, self._journal_mode = self._journal_mode == "TRUNCATE", "TRUNCATE"
            return result
        finally:
            self._database.rollback()

    def check(self) -> None:
        """Raise if the index is damaged anywhere. This reads all of it."""
        execute = self._database.execute
        is_sound = execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
        if not (is_sound and execute(_ADD_UP).fetchone() == self._totals()):
            raise sqlite3.DatabaseError("The tables are damaged")

    def admit(self, additions: Sequence[entries.Addition], now: int, *, insist: bool) -> int:
        """Make room for a run of blocks. Returns how many of them may now be written."""
        admitted = 0
        for addition in additions:
            if not self._admit(addition, now, insist):
                break
            admitted += 1
        # Those that found no room were visited all the same.
        self._database.executemany(
            "UPDATE ghosts SET used_before = used, used = ? WHERE key = ?",
            [(now, addition.key) for addition in additions[admitted:] if addition.is_start],
        )
        if self._ghosts > self._most_ghosts:
            self._forget_ghosts(additions[0].key)
        return sum(addition.blocks for addition in additions[:admitted])

    def admit_copy(self, key: str, charges: Mapping[str, int], free: int) -> int:
        """Count a local copy, or raise OSError. Returns the size that the tier must shrink to.

        `free` is what the disk has left, which may be less than the capacity allows.
        """
        limit = min(self._capacity, self.size + free)
        try:
            self.copies.add(key, charges, limit)
        except OSError:
            self.check()  # One damaged number must not refuse every copy.
            raise
        return limit

    def shrink_some(self, limit: int) -> bool:
        """Evict towards a size of `limit`. Returns whether to go on."""
        before = self.size
        self._make_room(self._capacity - limit, None, _MAIN)
        return limit < self.size < before

    def evict_some(self) -> bool:
        """Evict the oldest copy or entry, as the disk is full. Returns False if none can go."""
        before = self.size
        self.shrink_some(before - 1)
        return self.size < before

    def clear_some(self, after: int, limit: int) -> int | None:
        """Remove entries with keys above `after`. Returns the last key, or None at the end."""
        query = "SELECT key, charge, queue FROM entries WHERE key > ? ORDER BY key LIMIT ?"
        rows = self._database.execute(query, (after, limit)).fetchall()
        for row in rows:
            self._remove(*row)
        if rows:
            return int(rows[-1][0])
        self._database.execute("DELETE FROM ghosts")
        self._ghosts = 0
        return None

    def _admit(self, addition: entries.Addition, now: int, insist: bool) -> bool:
        execute, key = self._database.execute, addition.key
        if row := execute("SELECT charge, queue FROM entries WHERE key = ?", (key,)).fetchone():
            # A block that was damaged or never written is charged again, as far as a full entry.
            charge = max(min(addition.charge, addition.full_charge - row[0]), 0)
            if self._make_room(charge, None, _MAIN if insist else row[1]) is None:
                return False
            execute("UPDATE entries SET charge = charge + ? WHERE key = ?", (charge, key))
            self._sizes[row[1]] += charge
            return True
        ghost = execute("SELECT used, used_before FROM ghosts WHERE key = ?", (key,)).fetchone()
        used, used_before = ghost or (0, None)
        if ghost and not addition.is_start and now - used < _LONGEST_VISIT_NANOSECONDS:
            used, used_before = used_before, 0  # The rest of its last visit, and not a new one.
        charge = addition.charge + (0 if addition.is_start else entries.PAGE)
        # An entry grows with no further trial, so one that comes back is tried at its full size.
        room = addition.full_charge if ghost else charge
        queue = self._make_room(room, None if insist else used_before, _MAIN)
        if queue is None:
            return False
        execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", (key, charge, queue, now, used))
        self._sizes[queue] += charge
        self.count += 1
        if ghost:
            self._ghosts -= execute("DELETE FROM ghosts WHERE key = ?", (key,)).rowcount
        return True

    def _make_room(self, charge: int, idle_since: int | None, queue: int) -> int | None:
        """Evict until `charge` fits, and return the queue that it ends up in.

        With `idle_since`, an entry of the main queue gives way only if unused since then.
        """
        if charge > self._capacity:
            return None
        for step in range(_MOST_STEPS):
            is_on_trial = queue == _MAIN and idle_since is not None
            # Room that the window has left free for a moment is still the window's.
            main = self._sizes[_MAIN] + self.copies.size
            crowds_window = main + charge > self._capacity - self._window_capacity
            if self.size + charge <= self._capacity and not (is_on_trial and crowds_window):
                return queue
            incoming = charge if queue == _WINDOW else 0
            window_is_full = self._sizes[_WINDOW] + incoming > self._window_capacity
            from_window = self._sizes[_WINDOW] and window_is_full and not is_on_trial
            source = _WINDOW if from_window else _MAIN
            oldest = self._oldest(source)
            if source == _MAIN and self.copies.count:
                idle = (idle_since or 0) if is_on_trial else math.inf
                if self.copies.evict_oldest(before=min(oldest[2], idle) if oldest else idle):
                    continue
            if oldest is None and source == _MAIN:
                oldest = self._oldest(source := _WINDOW)
            if oldest is None:
                return None
            key, size, recorded, used_before = oldest
            used = max(entries.last_used(self._root, key), recorded)
            if used > recorded:
                self._database.execute("UPDATE entries SET used = ? WHERE key = ?", (used, key))
            if is_on_trial and used >= (idle_since or 0):
                queue = _WINDOW
            elif used == recorded or source == _WINDOW or step >= _SECOND_CHANCES:
                self._evict(key, size, source, used, used_before)
        return None

    def _oldest(self, queue: int) -> tuple[int, int, int, int] | None:
        query = "SELECT key, charge, used, used_before FROM entries WHERE queue = ? ORDER BY used"
        return next(self._database.execute(query + " LIMIT 1", (queue,)), None)

    def _evict(self, key: int, charge: int, queue: int, used: int, used_before: int) -> None:
        execute = self._database.execute
        if self._remove(key, charge, queue):
            execute("INSERT OR REPLACE INTO ghosts VALUES (?, ?, ?)", (key, used, used_before))
            self._ghosts += 1
        else:  # It is being written, so it goes to the back.
            newest = "SELECT max(used) + 1 FROM entries WHERE queue = ?"
            execute(f"UPDATE entries SET used = ({newest}) WHERE key = ?", (queue, key))

    def _remove(self, key: int, charge: int, queue: int) -> bool:
        count = entries.BLOCKS_PER_ENTRY
        if not if_free(self._locks, key * count, partial(entries.remove, self._root, key), count):
            return False
        self._database.execute("DELETE FROM entries WHERE key = ?", (key,))
        self._sizes[queue] -= charge
        self.count -= 1
        return True

    def _forget_ghosts(self, start: int) -> None:
        """Forget arbitrary ones. The oldest are the very ones that a long pass will meet next."""
        some = "SELECT key FROM ghosts WHERE key >= ? LIMIT ?"
        for low in (start, 0):
            excess = max(self._ghosts - self._most_ghosts, 0)
            query = f"DELETE FROM ghosts WHERE key IN ({some})"
            self._ghosts -= self._database.execute(query, (low, excess)).rowcount

    def _build(self) -> None:
        for statement in _SCHEMA:
            self._database.execute(statement)
        insert = f"INSERT INTO entries VALUES (?, ?, {_MAIN}, ?, 0)"
        self._database.executemany(insert, entries.scan(self._root))
        self._set_totals(self._database.execute(_ADD_UP).fetchone())
        self.copies.add_from_disk()

    def _totals(self) -> tuple[int, ...]:
        return *self._sizes, self.count, self._ghosts, self.copies.size, self.copies.count

    def _set_totals(self, totals: Sequence[int]) -> None:
        *self._sizes, self.count, self._ghosts, self.copies.size, self.copies.count = totals
