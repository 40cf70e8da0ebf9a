"""A lock for a cache's bookkeeping that survives Ctrl-C, signal handlers and finalizers.

Python may raise an exception, or run a handler or a finalizer, between any two steps of a change.
An exception leaves the books half done, so they are reset: a cache may always forget. A handler
that uses tffs, to save a checkpoint on SIGTERM say, would wait for its own thread, so it goes
without the cache.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TypeVar, TypeVarTuple

from tffs._interpreter.forks import repair_after_fork

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# About as long as it takes to wake another thread.
_PAUSE_SECONDS = 0.0002

# A signal handler may have interrupted the main thread, and be waiting for the very thread that
# waits for its work. So others wait only this long for the main thread.
MAIN_THREAD_SECONDS = 5.0


class Reentered(Exception):
    """This thread is in the middle of a change already. The caller must do without the cache."""


class _ThreadState(threading.local):
    is_changing = False


this_thread = _ThreadState()


class Guarded(ABC):
    _pauses_before_queueing = 100  # Enough for every thread to have had a turn.

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entrants = 0  # Threads that hold the lock or wait for it. Only a hint.
        self._put_off: deque[Callable[[], object]] = deque()
        repair_after_fork(self)

    @abstractmethod
    def _reset(self) -> None:
        """Return to a consistent state after a change that did not finish."""

    def _change(self, change: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
        if this_thread.is_changing:
            raise Reentered
        if self._entrants > 0:
            self._let_others_finish()
        try:
            self._entrants += 1
            this_thread.is_changing = True
            with self._lock:
                try:
                    while self._put_off:
                        self._put_off.popleft()()
                    return change(*args)
                except BaseException:
                    self._reset()
                    raise
        finally:
            this_thread.is_changing = False
            self._entrants -= 1

    def _change_soon(self, change: Callable[[*Arguments], object], *args: *Arguments) -> None:
        """Make a change now, or else before the next one."""
        if this_thread.is_changing:
            self._put_off.append(partial(change, *args))
        else:
            self._change(change, *args)

    def _let_others_finish(self) -> None:
        """A thread that queues for a lock gets it before it gets the interpreter back.

        That makes the next one queue too, without end, and each change five times as slow.
        """
        try:
            for _ in range(self._pauses_before_queueing):
                time.sleep(_PAUSE_SECONDS)
                if self._entrants <= 0:
                    return
        except BaseException:
            self._put_off.append(self._reset)  # The change that is lost may be an invalidation.
            raise

    def _after_fork(self) -> None:
        if not self._lock.acquire(blocking=False):
            self._reset()
        self._lock = threading.Lock()
        self._entrants = 0
