"""An expiring LRU cache whose values are never older than they seem.

Invariants:
- A value's age counts from the start of the request that produced it.
- A value whose request crossed an invalidation of its key is never stored or shared.
- Failures are neither stored nor shared.
- `_lock` guards every field, and is never held while a value is computed.
"""

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

from cachetools import LRUCache

from tffs._forks import repair_after_fork

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

# About 100 MB when full. Room for a listing of 100,000 files beside other work.
MAX_ENTRIES = 250_000

# A caller that has waited this long for another thread's computation makes its own.
_LONGEST_WAIT_SECONDS = 30.0


class Ticket(NamedTuple):
    """When a request began, for storing its results later."""

    started: float
    invalidations: int


class _Flight(Generic[Value]):
    __slots__ = ("landed", "started", "value")

    def __init__(self, started: float) -> None:
        self.started = started
        self.value: Value | None = None
        self.landed: threading.Event | None = None  # Made by the first thread that waits.


class StatCache(Generic[Key, Value]):
    """Keeps values for `ttl` seconds, except those that `keep` refuses. 0 keeps nothing."""

    def __init__(
        self,
        ttl: float,
        clock: Callable[[], float],
        *,
        max_entries: int = MAX_ENTRIES,
        keep: Callable[[Value], bool] = lambda value: True,
    ) -> None:
        self._ttl = ttl
        self._clock = clock
        self._keep = keep
        self._lock = threading.Lock()
        self._entries: LRUCache[Key, tuple[float, Value]] = LRUCache(max_entries)
        self._flights: dict[Key, _Flight[Value]] = {}
        self._invalidations = 0
        self.hits = 0
        self.misses = 0
        repair_after_fork(self)

    def lookup_or_compute(self, key: Key, compute: Callable[[], Value]) -> Value:
        """Return the fresh value of `key`, or compute it. Concurrent callers share one call."""
        if not self._ttl:
            self.misses += 1
            return compute()
        now = self._clock()
        landed = None
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None and now - entry[0] <= self._ttl:
                self.hits += 1
                return entry[1]
            flight = self._flights.get(key)
            if flight is not None and now - flight.started <= self._ttl:
                landed = flight.landed = flight.landed or threading.Event()
            else:
                flight = self._take_off(key, now)
        if landed is not None:
            landed.wait(_LONGEST_WAIT_SECONDS)
            with self._lock:
                if flight.value is not None:
                    self.hits += 1
                    return flight.value
                # All waiters try at once, so a dead store costs each of them two waits at most.
                flight = self._take_off(key, self._clock())
        value = None
        try:
            value = compute()
            return value
        finally:
            self._land(key, flight, value)

    def ticket(self) -> Ticket:
        """Take before a request whose results will go to `store`."""
        return Ticket(self._clock(), self._invalidations)

    def store(self, items: Iterable[tuple[Key, Value]], ticket: Ticket) -> None:
        """Keep a request's results, unless anything was invalidated since its ticket."""
        if not self._ttl:
            return
        items = list(items)
        with self._lock:
            if ticket.invalidations == self._invalidations:
                for key, value in items:
                    self._store(key, value, ticket.started)

    def invalidate(self, key: Key) -> bool:
        """Forget `key` and any computation of it. Returns whether it had an entry."""
        with self._lock:
            self._invalidations += 1
            self._flights.pop(key, None)
            return self._entries.pop(key, None) is not None

    def invalidate_where(self, matches: Callable[[Key], bool]) -> None:
        with self._lock:
            self._invalidations += 1
            for table in (self._flights, self._entries):
                for key in [key for key in table if matches(key)]:
                    del table[key]

    def _take_off(self, key: Key, now: float) -> _Flight[Value]:
        self.misses += 1
        flight = self._flights[key] = _Flight(now)
        return flight

    def _land(self, key: Key, flight: _Flight[Value], value: Value | None) -> None:
        with self._lock:
            if self._flights.get(key) is flight:
                del self._flights[key]
                if value is not None and self._store(key, value, flight.started):
                    flight.value = value
            if flight.landed is not None:
                flight.landed.set()

    def _store(self, key: Key, value: Value, started: float) -> bool:
        entry = self._entries.get(key)
        if not self._keep(value) or (entry is not None and entry[0] > started):
            return False
        self._entries[key] = (started, value)
        return True

    def _after_fork(self) -> None:
        if not self._lock.acquire(blocking=False):  # A thread was part-way through a change.
            self._entries = LRUCache(self._entries.maxsize)
        self._lock = threading.Lock()
        self._flights = {}
        self.hits = self.misses = 0
