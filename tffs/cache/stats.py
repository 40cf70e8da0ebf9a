"""An expiring LRU cache whose values are never older than they seem.

Invariants:
- A value's age counts from the start of the request that produced it.
- A value whose request crossed an invalidation of its key is never stored or shared.
- Failures are neither stored nor shared.
- Every field changes under the guard, which is never held while a value is computed.
"""

import operator
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from threading import get_ident
from typing import Generic, NamedTuple, TypeVar

from tffs.cache import guarded
from tffs.cache.guarded import Guarded, this_thread
from tffs.cache.names import Directories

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


class _Computation(Generic[Value]):
    __slots__ = ("ended", "started", "thread", "value")

    def __init__(self, started: float) -> None:
        self.started = started
        self.thread = get_ident()  # If this thread asks again, it was interrupted in here.
        self.value: Value | None = None
        self.ended: threading.Event | None = None  # Made by the first thread that waits.


class StatCache(Guarded, Generic[Key, Value]):
    """Keeps values for `ttl` seconds, except those that `keep` refuses. 0 keeps nothing."""

    def __init__(
        self,
        ttl: float,
        clock: Callable[[], float],
        *,
        max_entries: int = MAX_ENTRIES,
        keep: Callable[[Value], bool] = lambda value: True,
        path_of: Callable[[Key], str] = str,
    ) -> None:
        super().__init__()
        self._ttl = ttl
        self._clock = clock
        self._keep = keep
        self._path_of = path_of
        self._max_entries = max_entries
        self._invalidations = 0
        self.hits = self.misses = 0
        self._reset()

    def lookup_or_compute(
        self, key: Key, compute: Callable[[], Value], wait: Callable[..., Value] = operator.call
    ) -> Value:
        """Return the fresh value of `key`, or compute it. Concurrent callers share one call.

        Each call that may take long is made as `wait(call, *arguments)`.
        """
        if not self._ttl or this_thread.is_changing:
            self.misses += 1
            return wait(compute)
        value, computation, ended = self._change(self._look_up, key, self._clock())
        if computation is not None and ended is not None:
            is_main = computation.thread == threading.main_thread().ident
            wait(ended.wait, guarded.MAIN_THREAD_SECONDS if is_main else _LONGEST_WAIT_SECONDS)
            value = computation.value
            if value is None:
                # All waiters try at once, so a dead store costs each of them two waits at most.
                computation = self._change(self._begin, key, self._clock())
        if value is not None:
            self.hits += 1
            return value
        assert computation is not None
        try:
            value = wait(compute)
            return value
        finally:
            self._change(self._end, key, computation, value)

    def peek(self, key: Key) -> Value | None:
        """The last value of `key`, however old. Only a hint."""
        entry = self._entries.get(key)
        return None if entry is None else entry[1]

    def ticket(self) -> Ticket:
        """Take before a request whose results will go to `store`."""
        return Ticket(self._clock(), self._invalidations)

    def store(self, items: Iterable[tuple[Key, Value]], ticket: Ticket) -> None:
        """Keep a request's results, unless anything was invalidated since its ticket."""
        if self._ttl:
            self._change_soon(self._store_all, list(items), ticket)

    def invalidate(self, key: Key) -> None:
        """Forget `key` and any computation of it."""
        self._change_soon(self._forget, [key])

    def invalidate_where(self, matches: Callable[[Key], bool]) -> None:
        self._change_soon(
            lambda: self._forget(list(filter(matches, (*self._computations, *self._entries))))
        )

    def holds_below(self, directory: str) -> bool:
        """Whether a value or a computation may lie below a directory."""

        def look() -> bool:
            paths = map(self._path_of, self._computations)
            return directory in self._directories or any(p.startswith(directory) for p in paths)

        return this_thread.is_changing or self._change(look)

    def _reset(self) -> None:
        self._invalidations += 1
        self._entries: OrderedDict[Key, tuple[float, Value]] = OrderedDict()  # In order of use.
        self._directories = Directories()
        self._computations: dict[Key, _Computation[Value]] = {}

    def _look_up(
        self, key: Key, now: float
    ) -> tuple[Value | None, _Computation[Value] | None, threading.Event | None]:
        """A fresh value; or another thread's computation and its event; or a new computation."""
        entry = self._entries.get(key)
        if entry is not None and now - entry[0] <= self._ttl:
            self._entries.move_to_end(key)
            return entry[1], None, None
        computation = self._computations.get(key)
        if (
            computation is None
            or now - computation.started > self._ttl
            or computation.thread == get_ident()
        ):
            return None, self._begin(key, now), None
        computation.ended = computation.ended or threading.Event()
        return None, computation, computation.ended

    def _forget(self, keys: list[Key]) -> None:
        self._invalidations += 1
        for key in keys:
            self._computations.pop(key, None)
            if self._entries.pop(key, None):
                self._directories.remove(self._path_of(key))

    def _begin(self, key: Key, now: float) -> _Computation[Value]:
        self.misses += 1
        computation = self._computations[key] = _Computation(now)
        return computation

    def _end(self, key: Key, computation: _Computation[Value], value: Value | None) -> None:
        if self._computations.get(key) is computation:
            del self._computations[key]
            if value is not None and self._store(key, value, computation.started):
                computation.value = value
        if computation.ended is not None:
            computation.ended.set()

    def _store_all(self, items: list[tuple[Key, Value]], ticket: Ticket) -> None:
        if ticket.invalidations == self._invalidations:
            for key, value in items:
                self._store(key, value, ticket.started)

    def _store(self, key: Key, value: Value, started: float) -> bool:
        entry = self._entries.get(key)
        if not self._keep(value) or (entry is not None and entry[0] > started):
            return False
        self._entries[key] = (started, value)
        if entry is not None:
            self._entries.move_to_end(key)
        else:
            self._directories.add(self._path_of(key))
            if len(self._entries) > self._max_entries:
                self._directories.remove(self._path_of(self._entries.popitem(last=False)[0]))
        return True

    def _after_fork(self) -> None:
        super()._after_fork()
        self._computations = {}
        self.hits = self.misses = 0
