"""Runs a request against its own repeats, and takes the first to succeed."""

import _thread
import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar, cast

from tffs.core.runtime import Task
from tffs.core.store.attempts import Request, Try
from tffs.core.store.connections import ConnectionLimit
from tffs.core.store.stragglers import Watch, Watchdog
from tffs.plugin import Download

Result = TypeVar("Result")


class Race(Generic[Result]):
    """The first try runs in the caller's thread, and each repeat in a thread of its own.

    A read races only until its reply's headers, so no loser writes to the caller's memory. A
    write's losers read that memory, so `run` waits for them. A repeat's failure is ignored.
    """

    def __init__(
        self, make: Callable[[Try], Result], new_try: Callable[[], Try], limit: ConnectionLimit
    ) -> None:
        self._make = make
        self._new_try = new_try
        self._limit = limit
        self._first = new_try()
        self._repeats: list[tuple[Try, Task[None]]] = []
        self._winner: dict[None, tuple[Try, Any]] = {}  # `setdefault` decides, in one atomic step.

    def run(self, request: Request, watchdog: Watchdog) -> Result:
        is_write = request.upload is not None
        size = request.span[1] - request.span[0] if is_write and request.span else 0
        phase = "reply" if request.operation in ("read", "stat") else request.operation
        watch = Watch(watchdog, request, phase, self._start_repeat)
        try:
            watch.start(size)
            if self._finish(self._first, self._make(self._first)):
                watch.succeeded(size)
        except BaseException as error:
            winner, result = self._winner.setdefault(None, (self._first, None))
            if winner is self._first or not isinstance(error, OSError):
                _discard(result)
                raise
        finally:
            watch.stop()
            if self._repeats:
                self._stop_losers(wait=is_write)
        return cast(Result, self._winner[None][1])

    def _finish(self, attempt: Try, result: Result) -> bool:
        """Returns whether `attempt` has won."""
        has_won = self._winner.setdefault(None, (attempt, result))[0] is attempt
        if not has_won:
            _discard(result)
        return has_won

    def _start_repeat(self) -> None:
        attempt = self._new_try()
        task = Task(partial(self._repeat, attempt))
        self._repeats.append((attempt, task))
        with contextlib.suppress(RuntimeError):  # No thread can be started, so no repeat runs.
            _thread.start_new_thread(self._run_on_own_connection, (task,))

    def _run_on_own_connection(self, task: Task[None]) -> None:
        try:
            self._limit.acquire()
            task.run()
        finally:
            self._limit.release()

    def _repeat(self, attempt: Try) -> None:
        # If the task kept the error, its traceback would keep the caller's buffer alive.
        with contextlib.suppress(Exception):
            if not self._winner and self._finish(attempt, self._make(attempt)):
                self._first.interrupt()

    def _stop_losers(self, *, wait: bool) -> None:
        winner = self._winner[None][0]
        running = [(attempt, task) for attempt, task in self._repeats if not task.cancel()]
        for attempt, _ in running:
            if attempt is not winner:
                attempt.interrupt()
        while wait and not all(task.wait() for _, task in running):
            pass


def _discard(result: object) -> None:
    if isinstance(result, Download):
        result.close()
