"""The I/O threads.

Whoever needs the result of a task that has not started runs it there and then. So nobody waits
on a queued task: nested work cannot deadlock the pool, an urgent read does not queue behind
read-ahead, and everything still finishes where no thread can be started.
"""

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar, cast

from tffs._forks import repair_after_fork

Item = TypeVar("Item")
Result = TypeVar("Result")

# At 25 ms a request, this many keep two cores busy with small files, and fill 40 Gb/s with large.
MAX_THREADS = 64

_IDLE_SECONDS = 10.0


class Task(Generic[Result]):
    __slots__ = ("_finished", "_result", "_work", "done", "error")

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work = [work]  # Popping is atomic, so exactly one thread gets it.
        self._result: Result | None = None
        self._finished = threading.Lock()
        self._finished.acquire()
        self.done = False
        self.error: BaseException | None = None

    def run(self) -> None:
        """Do the work in this thread, unless it has started or was cancelled."""
        work = None
        try:
            with contextlib.suppress(IndexError):
                work = self._work.pop()
            if work is not None:
                self._result = work()
        except BaseException as error:
            self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            if work is not None:
                self.done = True
                self._finished.release()

    def cancel(self) -> bool:
        """Keep the work from starting. Returns False if it is too late."""
        try:
            self._work.pop()
        except IndexError:
            return False
        self.done = True
        self._finished.release()
        return True

    def wait(self, timeout: float = 1.0) -> bool:
        """Wait for a task that has started. Returns whether it is done."""
        if not self.done and self._finished.acquire(timeout=timeout):
            self._finished.release()
        return self.done

    def result(self) -> Result:
        """The work's result or error. The wait is as long as the work's own deadlines allow."""
        self.run()
        while not self.wait():
            pass
        if self.error is not None:
            raise self.error
        return cast(Result, self._result)


class Pool:
    """Daemon threads that start on demand and end when idle."""

    def __init__(self, max_threads: int = MAX_THREADS) -> None:
        self._max_threads = max_threads
        self._closed = False
        self._after_fork()
        repair_after_fork(self)

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        task = Task(work)
        self.start(task)
        return task

    def start(self, task: Task[Any]) -> None:
        with self._lock:
            self._spare -= 1
            grow = self._spare < 0 and self._threads < self._max_threads
            if grow:
                self._threads += 1
                self._spare += 1
        self._queue.put(task)
        if grow:
            try:
                threading.Thread(target=self._serve, name="tffs-io", daemon=True).start()
            except RuntimeError:  # Out of threads, or exiting: the task's owner will run it.
                with self._lock:
                    self._threads -= 1
                    self._spare -= 1

    def map(
        self, work: Callable[[Item], Result], items: Iterable[Item], *, ahead: int = MAX_THREADS
    ) -> Iterator[Result]:
        """Results in order, with at most `ahead` items under way. Closing it cancels the rest."""
        tasks: deque[Task[Result]] = deque()
        try:
            for item in items:
                if len(tasks) >= ahead:
                    yield tasks.popleft().result()
                tasks.append(self.submit(partial(work, item)))
            while tasks:
                yield tasks.popleft().result()
        finally:
            for task in tasks:
                task.cancel()

    def run_all(
        self, work: Callable[[Item], object], items: Iterable[Item], *, ahead: int = MAX_THREADS
    ) -> None:
        """Do all the work. After an error no more starts, and what has started ends first."""
        tasks: deque[Task[object]] = deque()
        try:
            for item in items:
                if len(tasks) >= ahead:
                    tasks.popleft().result()
                tasks.append(self.submit(partial(work, item)))
            while tasks:
                tasks.popleft().result()
        except Exception:
            for task in [task for task in tasks if not task.cancel()]:
                while not task.wait():
                    pass
            raise
        finally:
            for task in tasks:
                task.cancel()

    def close(self) -> None:
        """End each thread once the queue is empty."""
        self._closed = True
        for _ in range(self._threads):
            self._queue.put(None)

    def _serve(self) -> None:
        while True:
            try:
                task = self._queue.get(timeout=0.0 if self._closed else _IDLE_SECONDS)
            except queue.Empty:
                task = None
            if task is not None:
                with contextlib.suppress(BaseException):  # The task keeps it for its owner.
                    task.run()
            with self._lock:
                if task is not None:
                    self._spare += 1
                elif self._spare > 0:
                    self._spare -= 1
                    self._threads -= 1
                    return
            del task

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._queue: queue.SimpleQueue[Task[Any] | None] = queue.SimpleQueue()
        self._threads = 0
        self._spare = 0  # Threads, less the tasks that are queued or running.
