"""What the disk tier holds, and what it gives up to make room. Kept in SQLite.

A row is committed before its file is written, and deleted after its file is, so a process that is
killed at any moment leaves no file uncounted. Hits never come here: they set the file's time,
which is looked at when the entry is about to be evicted.

Admission follows cache/admission.py, for whole entries. Several reads may share an entry, so a new
visit begins only when a block is missed again. Local copies that nobody holds take their turn with
the main queue.
"""

import contextlib
import math
import os
import shutil
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from tffs.cache.admission import WINDOW_SHARE, Demand, Visits, displaces, has_room
from tffs.cache.disk import copy_index, entries
from tffs.cache.disk.entries import Addition
from tffs.cache.disk.locks import KeyLocks, if_free
from tffs.cache.machine import default_disk_size

Result = TypeVar("Result")

# Left for the index itself. A ghost, the record of an entry's visits, takes about 40 bytes.
_INDEX_SHARE = 0.01
_BYTES_PER_GHOST = 4096

MAIN_SHARE = 1 - WINDOW_SHARE - _INDEX_SHARE

# The most entries that one admission evicts, which keeps the index's lock brief.
_MOST_STEPS = 128

# How many entries one step may spare for having been hit. After an epoch, all of them have been.
_SECOND_CHANCES = 32

_MAIN, _WINDOW = 0, 1

_TOTALS = "main, window, entries, ghosts, copies_size, copies, checksum"
_SCHEMA = (
    "CREATE TABLE entries (key INTEGER PRIMARY KEY, charge, queue, used, was_hit)",
    "CREATE INDEX by_age ON entries (queue, used)",
    "CREATE TABLE ghosts (key INTEGER PRIMARY KEY, used, used_before, visited)",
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


class _Entry(NamedTuple):
    key: int
    charge: int
    queue: int
    used: int
    was_hit: bool


class Index:
    """One connection, for one thread at a time. The other methods run inside `transact`."""

    def __init__(
        self, root: str, capacity: int | None, locks: KeyLocks, clock: Callable[[], int]
    ) -> None:
        self._root = root
        self._locks = locks
        self._given_capacity = capacity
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

    @cached_property
    def capacity(self) -> int:
        if self._given_capacity is None:
            return default_disk_size(shutil.disk_usage(self._root).free, self.size)
        return self._given_capacity

    @cached_property
    def _capacity(self) -> int:
        """What entries and copies may take."""
        return int(self.capacity * (1 - _INDEX_SHARE))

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

    def admit(self, additions: Sequence[Addition], now: int, demand: Demand) -> tuple[int, bool]:
        """Make room for a run of blocks.

        Returns how many of them may now be written, and whether any is in the main queue.
        """
        admitted, is_kept, remaining = 0, False, iter(additions)
        for addition in remaining:
            if (queue := self._admit(addition, now, demand)) is None:
                break
            admitted += addition.blocks
            is_kept |= queue == _MAIN
        for addition in remaining:  # Those after a refusal were visited all the same.
            self._visit(addition, now)
        self._forget_ghosts(additions[0].key)
        return admitted, is_kept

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
        self._make_room(self._capacity - limit, _MAIN)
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

    def _admit(self, addition: Addition, now: int, demand: Demand) -> int | None:
        """Charge for the blocks. Returns their entry's queue, or None if they are refused."""
        execute, key = self._database.execute, addition.key
        if row := execute("SELECT * FROM entries WHERE key = ?", (key,)).fetchone():
            return self._grow(self._with_hits(_Entry(*row)), addition, now, demand)
        visits = self._visit(addition, now)
        # An entry may grow with no further trial, so it is tried at its full size.
        is_free = has_room(self.size, addition.full_charge, self._capacity)
        queue = _MAIN if demand.insist or is_free or self._displaces_oldest(visits) else _WINDOW
        charge = addition.charge + (0 if addition.is_start else entries.PAGE)
        if not self._make_room(charge, queue):
            return None
        execute("INSERT INTO entries VALUES (?, ?, ?, ?, 0)", (key, charge, queue, now))
        self._sizes[queue] += charge
        self.count += 1
        return queue

    def _grow(self, entry: _Entry, addition: Addition, now: int, demand: Demand) -> int | None:
        # A block that was damaged or never written is charged again, as far as a full entry.
        charge = max(min(addition.charge, addition.full_charge - entry.charge), 0)
        is_free = demand.insist or demand.is_samples or has_room(self.size, charge, self._capacity)
        # Without this trial, a hot block such as a footer would let all its cold neighbours in.
        is_on_trial = charge and entry.was_hit and entry.queue == _MAIN and not is_free
        if is_on_trial and not self._displaces_oldest(self._visit(addition, now)):
            return None
        queue = _MAIN if demand.insist else entry.queue
        if not self._make_room(charge, queue):
            return None
        # It counts as not hit, since a run that fills it also reads its neighbour's last block.
        row = entry.key, entry.charge + charge, queue, now
        self._database.execute("REPLACE INTO entries VALUES (?, ?, ?, ?, 0)", row)
        self._sizes[entry.queue] -= entry.charge
        self._sizes[queue] += entry.charge + charge
        return queue

    def _visit(self, addition: Addition, now: int) -> Visits:
        """Note a miss. Returns the earlier visits, or none if this only goes on with the last."""
        execute, key, slots = self._database.execute, addition.key, addition.visited
        query = "SELECT used, used_before, visited FROM ghosts WHERE key = ?"
        ghost = execute(query, (key,)).fetchone()
        if ghost and not ghost[2] & slots:
            execute("UPDATE ghosts SET visited = visited | ? WHERE key = ?", (slots, key))
            return Visits()
        visits = Visits(*ghost[:2]) if ghost else Visits()
        execute("INSERT OR REPLACE INTO ghosts VALUES (?, ?, ?, ?)", (key, now, visits.last, slots))
        self._ghosts += not ghost
        return visits

    def _displaces_oldest(self, visits: Visits) -> bool:
        """Whether data with these visits takes the place of the oldest copy or main entry."""
        if not visits.last:
            return False
        oldest, copy_used = self._oldest(_MAIN), self.copies.oldest_use()
        if copy_used is not None and displaces(visits, copy_used, was_hit=True):
            return True
        return oldest is None or displaces(visits, oldest.used, was_hit=oldest.was_hit)

    def _make_room(self, charge: int, queue: int) -> bool:
        """Evict until `charge` fits, for an entry of `queue`. Returns whether it does."""
        if charge > self._capacity:
            return False
        for _ in range(_MOST_STEPS):
            if self.size + charge <= self._capacity:
                return True
            window = self._sizes[_WINDOW] + (charge if queue == _WINDOW else 0)
            oldest = self._oldest(_WINDOW) if window > self._capacity * WINDOW_SHARE else None
            if oldest is None:
                oldest = self._oldest(_MAIN)
                before = oldest.used if oldest else math.inf
                if self.copies.count and self.copies.evict_oldest(before):
                    continue
            if (oldest := oldest or self._oldest(_WINDOW)) is None:
                return False
            if not self._evict(oldest) and oldest.queue == queue == _WINDOW:
                return False  # The window is full of downloads, and the newer ones are busy too.
        return False

    def _oldest(self, queue: int) -> _Entry | None:
        """The least recently used entry of a queue, as far as a few looks at the files can tell."""
        query, entry = "SELECT * FROM entries WHERE queue = ? ORDER BY used LIMIT 1", None
        for _ in range(_SECOND_CHANCES):
            row = self._database.execute(query, (queue,)).fetchone()
            if row is None or (entry := self._with_hits(_Entry(*row))) == row:
                break
        return entry

    def _with_hits(self, entry: _Entry) -> _Entry:
        """Bring a row up to date with its file's time."""
        if (used := entries.last_used(self._root, entry.key)) <= entry.used:
            return entry
        update = "UPDATE entries SET used = ?, was_hit = 1 WHERE key = ?"
        self._database.execute(update, (used, entry.key))
        return entry._replace(used=used, was_hit=True)

    def _evict(self, entry: _Entry) -> bool:
        """An entry that is being written goes to the back instead."""
        if self._remove(entry.key, entry.charge, entry.queue):
            return True
        newest = "SELECT max(used) + 1 FROM entries WHERE queue = ?"
        update = f"UPDATE entries SET used = ({newest}) WHERE key = ?"
        self._database.execute(update, (entry.queue, entry.key))
        return False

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
            if (excess := self._ghosts - max(self.capacity // _BYTES_PER_GHOST, 1024)) > 0:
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
