"""Parallel work that can be cancelled as a whole, and the two ways to run it."""

from __future__ import annotations

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Generic, Self, TypeVar, TypeVarTuple

from tffs.cache.served import Served
from tffs.core.runtime.metrics import Metrics
from tffs.core.runtime.pool import Pool, Task

Item = TypeVar("Item")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# A plugin that cannot be interrupted is waited for, but not without end.
_LONGEST_WAIT_SECONDS = 120.0

# How often a caller that is waiting for one result checks whether more work may start.
_REFILL_SECONDS = 0.01

Limit = int | Callable[[], int]
"""A number, or a function that gives one which moves while the work runs."""

# For each (process, thread) that is inside `guard`, how to interrupt it.
_Guarded = dict[tuple[int, int], Callable[[], object] | None]


class Cancelled(Exception):
    """Ends the work of a cancelled group. Never reaches a user."""


class TaskGroup:
    """The work of one call. Cancelling a group cancels its descendants too.

    A FileSystem has one root group, which is never cancelled. Leaving a `with` block cancels.
    """

    def __init__(self, pool: Pool, metrics: Metrics, parent: TaskGroup | None = None) -> None:
        self.pool = pool
        self.metrics = metrics
        self.served: Served = metrics.served if parent is None else parent.served
        self._parent = parent
        self._cancelled = False
        self._guarded: _Guarded = {}  # Here, or in a descendant.
        self._guard_tables: list[_Guarded] = (
            [] if parent is None else [self._guarded, *parent._guard_tables]
        )

    def child(self) -> TaskGroup:
        return TaskGroup(self.pool, self.metrics, self)

    @property
    def cancelled(self) -> bool:
        return self._cancelled or (self._parent is not None and self._parent.cancelled)

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def cancel(self) -> None:
        """Once this returns, no request of the group starts, and no guarded call runs."""
        self._cancelled = True
        if sys.is_finalizing():  # A generator was left open, and other threads no longer run.
            return
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while self._guarded and time.monotonic() < deadline:
            for (process, thread), interrupt in self._guarded.copy().items():
                # A fork leaves the parent's entries behind, and Ctrl-C may leave this thread's.
                if process != os.getpid() or thread == threading.get_ident():
                    self._guarded.pop((process, thread), None)
                elif interrupt is not None:
                    interrupt()
            time.sleep(0.001)

    def guard(
        self,
        interrupt: Callable[[], object] | None,
        call: Callable[[*Arguments], Result],
        *args: *Arguments,
    ) -> Result:
        """Make a call that uses the caller's memory. `cancel` interrupts it, and waits for it."""
        # This registers first and checks second. `cancel` does the opposite, so one sees the other.
        thread = os.getpid(), threading.get_ident()
        try:
            for table in self._guard_tables:
                table[thread] = interrupt
            self.check()
            return call(*args)
        finally:
            for table in self._guard_tables:
                table.pop(thread, None)

    def result_of(self, task: Task[Result]) -> Result:
        return task.result() if task.done else self.metrics.waiting_for(task.result)

    def run_all(
        self,
        work: Callable[[TaskGroup, Item], object],
        items: Iterable[Item],
        *,
        at_once: Limit | None = None,
    ) -> None:
        """Call `work(group, item)` for each item, in parallel, in a new child group.

        The first failure cancels that group, and is raised once the other calls have ended.
        """
        with self.child() as group:
            _Batch(group, work, items, _as_function(at_once or self._pool_size)).run()

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], *, ahead: Limit | None = None
    ) -> Generator[Result, None, None]:
        """The results in order, with at most `ahead` items under way. Closing drops the rest."""

        def submit(item: Item) -> Task[Result]:
            return self.pool.submit(partial(work, item))

        with LookAhead(self, submit, items, ahead or self._pool_size) as results:
            yield from results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _pool_size(self) -> int:
        return self.pool.max_threads


def _as_function(limit: Limit) -> Callable[[], int]:
    return limit if callable(limit) else lambda: limit


class _Batch(Generic[Item]):
    """The items of one `run_all`, and the tasks that take them in turn."""

    def __init__(
        self,
        group: TaskGroup,
        work: Callable[[TaskGroup, Item], object],
        items: Iterable[Item],
        limit: Callable[[], int],
    ) -> None:
        self._group = group
        self._work = work
        self._remaining = deque(items)  # Unlike an iterator, it can be shared without the GIL.
        self._count = len(self._remaining)
        self._limit = limit
        self._tasks: list[Task[None]] = []
        self._running = 0  # No call comes between a test of it and its change, so it needs no lock.
        self._failures: list[Exception] = []

    def run(self) -> None:
        try:
            if min(self._count, self._limit()) <= 1:
                self._running = 1
                self._take_items()
            else:
                self._add_tasks(self._limit())
            for task in self._tasks:  # Until the last has ended, they may add more.
                self._group.result_of(task)
            if self._failures:
                raise self._failures[0]
        finally:
            # Their tracebacks lead back here, and would keep buffers alive.
            self._failures.clear()
            self._tasks.clear()

    def _add_tasks(self, limit: int) -> None:
        wanted = min(limit, self._count, self._running + len(self._remaining))
        while self._running < wanted:
            self._running += 1
            self._tasks.append(self._group.pool.submit(self._take_items))

    def _take_items(self) -> None:
        while True:
            try:
                item = self._remaining.popleft()
            except IndexError:
                return
            try:
                self._group.check()
                self._work(self._group, item)
            except Exception as error:
                self._failures.append(error)
                self._group.cancel()
                return
            limit = max(self._limit(), 1)
            if self._running > limit:
                self._running -= 1
                return
            self._add_tasks(limit)


class LookAhead(Generic[Item, Result]):
    """Iterates over the results of the tasks `submit(item)` in order, while later ones run.

    The items that have started and were not yet handed out cost at most `limit` together. Once one
    has ended, `result_cost` may find that it costs less than `cost` assumed. That makes room to go
    on while the caller waits for a late item. One thread iterates, and a forked child may go on.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        submit: Callable[[Item], Task[Result]],
        items: Iterable[Item],
        limit: Limit,
        *,
        cost: Callable[[Item], int] = lambda item: 1,
        result_cost: Callable[[Result], int] | None = None,
    ) -> None:
        self._tasks = tasks
        self._submit = submit
        self._items = iter(items)
        self._limit = _as_function(limit)
        self._cost = cost
        self._result_cost = result_cost
        self._unstarted: deque[Item] = deque()
        self._started: deque[tuple[Item, Task[Result]]] = deque()
        self._spent = 0
        self._process = os.getpid()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        if self._process != os.getpid():  # The tasks are the parent's, and never end here.
            self._unstarted.extendleft(item for item, _ in reversed(self._started))
            self._started, self._spent, self._process = deque(), 0, os.getpid()
        self.fill()
        if not self._started:
            raise StopIteration
        if not self._started[0][1].done:
            self._tasks.metrics.waiting_for(self._wait_for_first)
        self._spent -= self._cost(self._started[0][0])
        return self._started.popleft()[1].result()

    def fill(self, extra: int = 0) -> None:
        """Start as many items as fit. One always does."""
        limit = self._limit() + extra
        while True:
            if not self._unstarted:
                self._unstarted.extend(islice(self._items, 1))
                if not self._unstarted:
                    return
            cost = self._cost(self._unstarted[0])
            if self._started and self._spent + cost > limit:
                return
            item = self._unstarted.popleft()
            self._started.append((item, self._submit(item)))
            self._spent += cost

    def finished(self) -> Iterator[tuple[Item, Result]]:
        """The items that have succeeded and were not yet handed out, with their results."""
        return (
            (item, task.result()) for item, task in self._started if task.done and not task.error
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._started:
            self._started.pop()[1].cancel()

    def _wait_for_first(self) -> None:
        first, result_cost = self._started[0][1], self._result_cost
        try:
            first.run()
            while not first.wait(1.0 if result_cost is None else _REFILL_SECONDS):
                first.run()  # It may have been held, and released with no thread to take it.
                if result_cost is not None and self._tasks.pool.is_running_out_of_work:
                    self.fill(sum(self._cost(item) - result_cost(r) for item, r in self.finished()))
        finally:
            del first  # Its error's traceback may hold this frame, which would make a cycle.
