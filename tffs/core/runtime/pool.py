"""The I/O threads.

Whoever needs the result of a task that has not started runs it there and then. So nobody waits
on a queued task: nested work cannot deadlock the pool, an urgent read does not queue behind
read-ahead, and everything still finishes where no thread can be started.
"""

import _thread
import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

from tffs._interpreter.forks import repair_after_fork
from tffs.cache.guarded import this_thread
from tffs.core.runtime.metrics import timing

Result = TypeVar("Result")

# Long enough to outlast a training step, so that threads are not started anew for each batch.
_IDLE_SECONDS = 10.0


class Task(Generic[Result]):
    """Ctrl-C may strike between any two calls, so one atomic step decides who owns the work."""

    __slots__ = ("_finished", "_owner", "_queue_entry", "_result", "_work", "done", "error")

    def __init__(self, work: Callable[[], Result]) -> None:
        self._work: Callable[[], Result] | None = work
        self._owner: dict[None, list[int]] = {}
        # The queue holds this list and not the task, so that a finished task can be freed at once.
        self._queue_entry: list[Task[Result]] = []
        self._result: Result | None = None
        self._finished = threading.Lock()
        self._finished.acquire()
        self.done = False
        self.error: BaseException | None = None

    def run(self) -> None:
        """Do the work in this thread, unless it has started or was cancelled."""
        me = [threading.get_ident()]
        try:
            if self._owner.setdefault(None, me) is me and self._work is not None:
                self._result = self._work()
        except BaseException as error:
            if None in self._owner and self._owner[None] is me:
                self.error = error
            if not isinstance(error, Exception):
                raise
        finally:
            if None in self._owner and self._owner[None] is me:
                self.done, self._work, self._queue_entry[:] = True, None, ()
                self._finished.release()
            del self  # The error's traceback holds this frame, and a cycle would hold its buffers.

    def cancel(self) -> bool:
        """Keep the work from starting. Returns False if it is too late."""
        me = [threading.get_ident()]
        if self._owner.setdefault(None, me) is not me:
            return False
        self.done, self._work, self._queue_entry[:] = True, None, ()
        self._finished.release()
        return True

    def hold(self) -> bool:
        """Keep the work from starting until `release`. Returns False if it is too late."""
        me = [threading.get_ident()]
        return self._owner.setdefault(None, me) is me

    def release(self) -> None:
        del self._owner[None]

    def runner(self) -> int | None:
        """The thread that is doing the work now."""
        owner = self._owner.get(None)
        return None if owner is None or self.done else owner[0]

    def wait(self, timeout: float = 1.0) -> bool:
        """Wait for a task that has started. Returns whether it is done."""
        if not self.done and self._finished.acquire(timeout=timeout):
            self._finished.release()
        return self.done

    def result(self) -> Result:
        """The work's result or error. The wait is as long as the work's own deadlines allow."""
        if not self.done:
            self.run()
            while not self.wait():
                pass
        if self.error is not None:
            try:
                raise self.error
            finally:
                del self
        return cast(Result, self._result)


class Pool:
    """Daemon threads that start on demand and end when idle."""

    def __init__(self, max_threads: int) -> None:
        self.max_threads = max_threads
        self.is_closed = False
        self._after_fork()
        repair_after_fork(self)

    @property
    def is_running_out_of_work(self) -> bool:
        return -self._spare <= self.max_threads // 4

    def submit(self, work: Callable[[], Result]) -> Task[Result]:
        task = Task(work)
        self.start(task)
        return task

    def start(self, task: Task[Any], *, wait: bool = True) -> None:
        """`wait` is for a new thread to begin, which takes 10 ms or more beside a busy one.

        By not waiting, a `read_many` of 128 files there takes a fifth less time.
        """
        # A signal handler that interrupted a cache's change holds a lock that the threads may need.
        if self.is_closed or this_thread.is_changing:
            return
        entry = task._queue_entry
        entry.append(task)
        self._spare -= 1
        self._queue.put(entry)
        self._add_thread(wait)

    def resize(self, max_threads: int) -> None:
        """Queued tasks get any new threads at once. Threads beyond a lower limit end when idle."""
        more, self.max_threads = max_threads - self.max_threads, max_threads
        for _ in range(0 if self.is_closed else more):
            self._add_thread(wait=False)

    def close(self, *, wait: float = 0.0) -> None:
        """End each thread after its task. From here on, all work is done by whoever needs it."""
        self.is_closed = True
        for _ in range(self._threads):
            self._queue.put([])
        deadline = time.monotonic() + wait
        while self._threads and time.monotonic() < deadline:
            time.sleep(0.001)

    def _add_thread(self, wait: bool) -> None:
        if self._spare < 0 and self._threads < self.max_threads:
            self._threads += 1
            self._spare += 1
            self._start_thread(wait)

    def _start_thread(self, wait: bool) -> None:
        try:
            if wait:
                threading.Thread(target=self._serve, name="tffs-io", daemon=True).start()
            else:  # `Thread.start` always waits, so a bare thread does that.
                _thread.start_new_thread(self._start_thread, (True,))
        except RuntimeError:  # Out of threads, or exiting: the task's owner will run it.
            self._threads -= 1
            self._spare -= 1

    def _serve(self) -> None:
        timing.is_timed = False
        while not self.is_closed:
            try:
                entry = self._queue.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._spare > 0:
                    break
                continue
            if not self.is_closed:
                with contextlib.suppress(BaseException):  # The task keeps it for its owner.
                    entry.pop().run()
            self._spare += 1
        self._spare -= 1
        self._threads -= 1

    def _after_fork(self) -> None:
        self._queue: queue.SimpleQueue[list[Task[Any]]] = queue.SimpleQueue()
        # CPython switches threads only at calls and loops, so these counts need no lock.
        self._threads = 0
        self._spare = 0  # Threads, less the tasks that are queued or running.
