"""The disk tier as the rest of tffs sees it. A fault in it costs speed, and never fails a read."""

import contextlib
import errno
import logging
import sqlite3
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from tffs._interpreter.forks import abandon, hold_forks
from tffs.cache.admission import Demand
from tffs.cache.disk import roots
from tffs.cache.disk.entries import Entries
from tffs.cache.disk.heartbeats import Heartbeat
from tffs.cache.disk.index import MAIN_SHARE, Index
from tffs.cache.disk.locks import Lease, locks_for, with_lease
from tffs.cache.disk.recent import RecentVersions
from tffs.cache.guarded import Guarded, Reentered
from tffs.cache.machine import make_private
from tffs.cache.names import FileKey, Name

Result = TypeVar("Result")

# The index is held for a millisecond or so. A process that holds it for this long has stalled.
_INDEX_WAIT_SECONDS = 2.0

# After a failure to write, such as a full disk, the tier only reads for this long.
_REST_NANOSECONDS = 30 * 10**9

# Entries removed in one hold of the index, so that readers get a turn well within their wait.
_CLEAR_BATCH = 500

# A smaller file is read long before the store answers, so guessing its version would gain little.
_LEAST_GUESSED = 16 << 20

# What a damaged index leads to: a flipped bit can change a table's name, or a value's type.
_SIGNS_OF_DAMAGE = (sqlite3.Error, TypeError, ValueError, LookupError, OverflowError, MemoryError)


class Usage(NamedTuple):
    entries: int
    size: int
    capacity: int
    copies: int
    copies_size: int  # A part of `size`.


class Claim:
    """The next `count` blocks are the holder's to fetch. Others wait for those it will store."""

    def __init__(
        self, tier: "DiskCache", lease: Lease, entries: Entries, index: int, count: int
    ) -> None:
        self.count = count
        self.is_kept = False  # Whether any of the blocks will do more than pass through.
        self._admitted_at = 0
        self._lease = lease
        self._tier = tier
        self._entries = entries
        self._index = index
        self._locked = 0
        self._heartbeat = tier.heartbeat(entries)

    def beat(self) -> None:
        """Tell those who wait that bytes are arriving."""
        if self._locked:
            self._heartbeat.beat()

    def store(self, data: bytes | None) -> None:
        """Write the next block, if there is room for it. None leaves it out."""
        if self._locked:
            try:
                if data is not None:  # A later time than the index has would look like a hit.
                    self._entries.write(self._index, data, self._admitted_at)
            except OSError as error:
                self._tier.rest(error)
                self.keep_first(0)
                return
            self._release(0, 1)
            self._index += 1
            self._locked -= 1

    def keep_first(self, count: int) -> None:
        """Unlock all but the next `count` blocks."""
        locked, self._locked = self._locked, min(self._locked, count)
        self._release(count, locked)

    def _release(self, start: int, stop: int) -> None:
        first = self._entries.first_lock + self._index
        self._tier.locks.release(range(first + start, first + stop), self._lease)


class DiskCache(Guarded):
    """The guard is for the connection to the index."""

    _pauses_before_queueing = 0  # Its holder waits for the disk, and lets others run meanwhile.

    def __init__(self, directory: str, capacity: int | None) -> None:
        super().__init__()
        self._capacity = capacity
        self.clock = time.time_ns
        self.root = roots.choose_root(directory)
        self.locks = locks_for(self.root)
        self._recent = RecentVersions(self.root)
        self._index: Index | None = None
        self._is_private = False
        self._index_is_stuck = False
        self._resting_until = 0
        self._has_warned = False

    @property
    def capacity(self) -> int:
        """Raises OSError if it comes from the disk, and the directory cannot be used."""
        if self._capacity is None:
            return self.for_user(lambda index: index.capacity)
        return self._capacity

    def entries(self, file: FileKey, block_size: int) -> Entries | None:
        """The entries of a file version, or None if the directory cannot be used or trusted."""
        self._prepare_if_due()
        return Entries(self.root, file, block_size) if self._is_private else None

    def claim(
        self, entries: Entries, blocks: range, fetch: Callable[[Claim], object], demand: Demand
    ) -> int | None:
        """Claim the first blocks that are missing, have them fetched, and return their number.

        That is 0 if the first has just arrived, and None if another has claimed it.
        """

        def claim_and_fetch(lease: Lease) -> int | None:
            claim = Claim(self, lease, entries, blocks.start, len(blocks))
            try:
                is_due = self.clock() >= self._resting_until
                if is_due and not self._lock_and_admit(claim, entries, demand):
                    return None
            except (TimeoutError, Reentered):
                claim.keep_first(0)
            except (OSError, sqlite3.Error) as error:
                claim.keep_first(0)
                self.rest(error)
            if claim.count:
                fetch(claim)
            return claim.count

        return with_lease(claim_and_fetch)

    def heartbeat(self, entries: Entries) -> Heartbeat:
        return Heartbeat(self.locks, entries.first_lock)

    def note_seen(self, file: FileKey) -> None:
        if file.size >= _LEAST_GUESSED and self.is_writable():
            self._recent.note(file)

    def forget_seen(self, name: Name) -> None:
        self._recent.forget(name)

    def last_seen(self, name: Name) -> FileKey | None:
        """A guess at a file's version, which only the store can confirm."""
        self._prepare_if_due()
        return self._recent.recall(name) if self._is_private else None

    def is_writable(self) -> bool:
        """Whether blocks can be stored, as far as is known."""
        self._prepare_if_due()
        return self._is_private and self.clock() >= self._resting_until

    def room(self) -> int:
        """How much of blocks it can keep for certain."""
        capacity, held = self._capacity or 0, 0
        with contextlib.suppress(OSError, Reentered):
            capacity, held = self.for_user(lambda index: (index.capacity, index.copies.held_size()))
        return max(int(capacity * MAIN_SHARE) - held, 0)

    def usage(self) -> Usage:
        return self.for_user(
            lambda index: Usage(
                index.count, index.size, index.capacity, index.copies.count, index.copies.size
            )
        )

    def clear(self) -> None:
        """Remove all but the entries that are being written, and the copies that are held."""
        self.for_user(Index.check)
        self.for_user(lambda index: index.copies.add_from_disk())  # Damage may have lost some.
        while self.for_user(lambda index: index.copies.evict_oldest()):
            pass
        last: int | None = -1
        while (after := last) is not None:
            last = self.for_user(lambda index: index.clear_some(after, _CLEAR_BATCH))

    def rest(self, error: Exception) -> None:
        self._resting_until = self.clock() + _REST_NANOSECONDS
        if not self._has_warned:
            self._has_warned = True
            message = "Cannot write to the disk cache in %s, so reads go on without it: %s"
            logging.getLogger("tffs").warning(message, self.root, error)

    def close(self) -> None:
        self._change_soon(self._reset)

    def _reset(self) -> None:
        index, self._index = self._index, None
        if index is not None:
            with hold_forks():
                index.close()  # Which rolls back what was begun.

    def _lock_and_admit(self, claim: Claim, entries: Entries, demand: Demand) -> bool:
        index = claim._index
        if self._index is None:
            self._in_index(lambda index: None)  # Opens the locks too.
        key, count = entries.first_lock + index, claim.count
        while count and not claim._lease.acquire(self.locks, key, count):
            count //= 2
        if not count:
            return False
        claim._locked = count
        indices = range(index, index + count)
        stop = entries.first_written(indices)
        if stop == index:
            scratch = memoryview(bytearray(entries.length(index)))
            if entries.read_into(index, [[scratch]], None):
                claim.count = 0
                return True
            stop = entries.first_written(indices[1:])
        claim.count = stop - index
        claim.keep_first(claim.count)
        additions = entries.additions(range(index, stop), demand.unvisited)

        def admit(table: Index) -> tuple[int, bool]:
            claim._admitted_at = self.clock()  # In the transaction, so that times never go back.
            return table.admit(additions, claim._admitted_at, demand)

        count, claim.is_kept = self._in_index(admit)
        claim.keep_first(count)
        return True

    def for_user(self, work: Callable[[Index], Result]) -> Result:
        """Do work in the index that the user asked for, so that a failure is an OSError."""
        try:
            return self._in_index(work)
        except sqlite3.Error as error:
            is_full = _code_of(error) == sqlite3.SQLITE_FULL
            number = errno.ENOSPC if is_full else errno.EIO
            raise OSError(number, f"Cannot use the index: {error}", self.root) from error

    def _in_index(self, work: Callable[[Index], Result]) -> Result:
        deadline = None
        has_failed = False
        while True:
            outcome = self._change(self._transact, work)
            if not isinstance(outcome, sqlite3.DatabaseError):
                self._index_is_stuck = False
                return outcome
            if _code_of(outcome) != sqlite3.SQLITE_BUSY:
                if has_failed:
                    raise outcome
                has_failed = True
            deadline = deadline or time.monotonic() + _INDEX_WAIT_SECONDS
            if self._index_is_stuck or time.monotonic() > deadline:
                self._index_is_stuck = True  # So that only the first few reads wait for it.
                raise TimeoutError(errno.ETIMEDOUT, "Another process holds the index", self.root)
            time.sleep(0.002)

    def _transact(self, work: Callable[[Index], Result]) -> Result | sqlite3.DatabaseError:
        """Returns an error that is worth another try: the index is busy, damaged or out of room."""
        with hold_forks():  # So that a child inherits no lock of SQLite's.
            index = self._open_index()
            try:
                return index.transact(work)
            except _SIGNS_OF_DAMAGE as error:
                code = _code_of(error)
                if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):  # The second is a quota.
                    index.keep_journal_in_memory()
                elif code == sqlite3.SQLITE_CANTOPEN:
                    raise
                elif code != sqlite3.SQLITE_BUSY:
                    self._index = None
                    index.destroy()
                if isinstance(error, sqlite3.DatabaseError):
                    return error.with_traceback(None)
                return sqlite3.DatabaseError(repr(error))

    def _open_index(self) -> Index:
        if self._index is not None and not self._index.is_current():
            self._reset()
        if self._index is None:
            self.prepare_directory()
            self.locks.reopen_if_replaced()
            self._index = Index(self.root, self._capacity, self.locks, self.clock)
        return self._index

    def _prepare_if_due(self) -> None:
        if not self._is_private and self.clock() >= self._resting_until:
            try:
                self.prepare_directory()
            except OSError as error:
                self.rest(error)

    def prepare_directory(self) -> None:
        self._is_private = False
        make_private(self.root)
        self._is_private = True

    def _after_fork(self) -> None:
        if self._index is not None:
            abandon(self._index)
        self._index = None
        super()._after_fork()


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
