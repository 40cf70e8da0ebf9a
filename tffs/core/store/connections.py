"""Keeps the requests to one store within a limit, which may move."""

import threading

from tffs._interpreter.forks import repair_after_fork
from tffs.cache import guarded


class ConnectionLimit:
    """A queue of threads, the first `limit` of which may each have a request open.

    Unlike a semaphore, it serves threads in order, so a caller's own read is not starved by
    read-ahead. A thread that is in the queue passes at once, as a signal handler must. Each
    change is one dict operation, which needs no lock.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._after_fork()
        repair_after_fork(self)

    @property
    def in_flight(self) -> int:
        return min(len(self._queue), self._limit)

    def resize(self, limit: int) -> None:
        """Requests that are open beyond a lower limit go on, but no new one joins them."""
        self._limit = limit
        self._remove(0)

    def acquire(self) -> None:
        me = threading.get_ident()
        if me in self._queue:
            return
        self._queue[me] = None
        while len(self._queue) > self._limit:
            turn = threading.Lock()
            turn.acquire()
            self._waiting[me] = turn  # Before the check, so that no wake-up is missed.
            if me not in list(self._queue)[self._limit :]:
                break
            if not turn.acquire(timeout=guarded.MAIN_THREAD_SECONDS):
                # A signal handler, or Ctrl-C at a bad moment, can keep the main thread from
                # leaving the queue. Taking it out at worst allows one connection too many.
                self._remove(threading.main_thread().ident or 0)
        self._waiting.pop(me, None)

    def try_acquire(self, key: int) -> bool:
        """Take a connection for a read that has no thread of its own, if one is free now."""
        self._queue[key] = None
        if len(self._queue) > self._limit:
            self._remove(key)
        return key in self._queue

    def release(self, key: int = 0) -> None:
        self._remove(key or threading.get_ident())

    def _remove(self, thread: int) -> None:
        self._queue.pop(thread, None)
        if self._waiting:
            for admitted in [thread, *list(self._queue)[: self._limit]]:
                if turn := self._waiting.pop(admitted, None):
                    turn.release()

    def _after_fork(self) -> None:
        self._queue: dict[int, None] = {}
        self._waiting: dict[int, threading.Lock] = {}
