"""Drives a plugin's upload: cuts bytes into parts, sends them, then commits or aborts."""

import _thread
import contextlib
import errno
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tffs._interpreter.shutdown import after_exit_hooks
from tffs.core.runtime import (
    Budget,
    Cancelled,
    Progress,
    Task,
    TaskGroup,
    log,
    no_progress,
)
from tffs.core.store import Location, Store, StoreUpload
from tffs.core.write import parts
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import Condition, Stat

# A shorter write is quicker to copy than to send by itself.
_LEAST_BORROWED = 256 << 10

# An abort lets running parts end first, as they could outlive it.
_DRAIN_SECONDS = 30.0

# Ctrl-C waits this long for an abort, which then goes on in the background.
_HURRIED_SECONDS = 0.3

# Exit waits this long for running parts, and as long again for a store that does not answer.
_EXIT_SECONDS = 2.0

# How often a file is sent, if other writers keep making the store give its upload up.
_UPLOAD_TRIES = 3

_unfinished: set["UploadSession"] = set()


class Uploads:
    """Starts the uploads of one FileSystem."""

    def __init__(self, tasks: TaskGroup, budget: Budget) -> None:
        self._tasks = tasks
        self._budget = budget

    def start(
        self,
        location: Location,
        condition: Condition,
        size: int | None = None,
        *,
        tasks: TaskGroup | None = None,
        progress: Progress = no_progress,
    ) -> "UploadSession":
        check_file_target(location)
        upload = location.store.write(location.path, condition, size)
        return self.drive(location, upload, tasks, progress)

    def drive(
        self,
        location: Location,
        upload: StoreUpload,
        tasks: TaskGroup | None = None,
        progress: Progress = no_progress,
    ) -> "UploadSession":
        """`progress` hears of bytes once the store has them. Cancelling `tasks` fails the write."""
        group = (tasks or self._tasks).child()
        return UploadSession(location.store, upload, group, self._budget, progress)

    def write_bytes(self, location: Location, data: memoryview, condition: Condition) -> Stat:
        for _ in range(_UPLOAD_TRIES - 1):
            try:
                return self.start(location, condition, len(data)).commit(data)
            except FileChangedError as error:
                if not needs_new_upload(error):
                    raise
        return self.start(location, condition, len(data)).commit(data)


class UploadSession:
    """One write, from one thread at a time. After any failure it is aborted, and stays so."""

    def __init__(
        self,
        store: Store,
        upload: StoreUpload,
        tasks: TaskGroup,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._store = store
        self._upload = upload
        self._tasks = tasks
        self._budget = budget
        self._metrics = tasks.metrics
        self._progress = progress
        self._process = os.getpid()
        self._index = self._offset = 0
        self._part = parts.Part(upload.part_size(0))
        self._sending: dict[object, Task[None]] = {}
        self._finished: queue.SimpleQueue[object] = queue.SimpleQueue()  # Keys of `_sending`.
        self._ended = False
        self.writes_in_place = not self._part.capacity
        self.may_borrow = upload.parallel
        _unfinished.add(self)

    def write(self, data: memoryview, *, borrow: bool = False, lasting: bool = False) -> None:
        """Add bytes. With `borrow`, the caller leaves them alone until the session has ended.

        Borrowed bytes are `lasting` if the caller keeps them as long anyway. The budget then does
        not count them.
        """
        part = self._part
        borrow = borrow and self.may_borrow and len(data) >= _LEAST_BORROWED
        if part.size + len(data) < part.capacity and not self._ended:
            try:
                part.add(data, borrow=borrow, lasting=lasting)
            except BaseException:
                self.abort(hurry=True)
                raise
            return
        with self.aborting_on_error():
            if not self._upload.parallel and (self._upload.is_local or self.writes_in_place):
                self._write_uncut(data)
                return
            waits = not borrow and self._is_better_sent_at_once(len(data))
            while data:
                # A full part waits for one more byte, so that a file of one part is one request.
                if self._part.size == self._part.capacity:
                    self._send_gathered()
                room = self._part.capacity - self._part.size
                lent = waits and len(data) > room  # This call sends the part.
                self._part.add(data[:room], borrow=borrow or lent, lasting=lasting or lent)
                data = data[room:]
            if waits:
                self._wait_for_all_parts()

    def run_steps(self, steps: Sequence[Callable[[], None]]) -> None:
        """Fill the upload's first parts by a plugin's own steps, in place of `write`."""
        with self.aborting_on_error():
            self._index = max(len(steps), 1)
            self._part = parts.Part(self._upload.part_size(self._index))
            for step in steps:
                self._start(partial(self._upload.copy_part, self._tasks, step), 0)
            self._wait_for_all_parts()

    def commit(self, last: memoryview | None = None) -> Stat:
        """Publish the file, after adding the bytes `last`."""
        with self.aborting_on_error():
            part = self._part
            if last is not None and (self._index or part.size or len(last) > part.capacity):
                self.write(last, borrow=True, lasting=True)
                last = None
            if not self._index:
                whole = self._part.whole() if last is None else last
                stat = self._upload.publish(self._tasks, whole)
                self._count(len(whole))
            else:
                if self._part.size:
                    self._send_gathered()
                self._wait_for_all_parts()
                stat = self._upload.publish(self._tasks, None)
        self._ended = True
        self._part.release(recycle=False)
        parts.drop_spares()
        _unfinished.discard(self)
        return stat

    def abort(self, *, hurry: bool = False) -> None:
        """Publish nothing. Does nothing in a forked child, whose parent owns the upload."""
        if not self._stop():
            return
        if hurry and self._upload.parallel:
            self._clean_up_in_background().wait(_HURRIED_SECONDS)
        else:
            self._clean_up()

    def abort_from_finalizer(self) -> None:
        """Garbage collection may run under any lock, so whatever could wait needs a thread."""
        if not self._stop():
            return
        if self._upload.parallel or not self._upload.is_local:
            self._clean_up_in_background()
        else:
            self._clean_up()

    @property
    def is_usable(self) -> bool:
        return not self._ended and self._process == os.getpid()

    def has_target(self) -> bool:
        """Whether something has the file's name now."""
        return Location(self._store, self._upload.path).find(fresh=True) is not None

    def check_usable(self) -> None:
        if self._process != os.getpid():
            cause = "A file that is open for writing cannot be used in a forked child"
            raise path_error(UnsupportedError, self._upload.path, cause)
        if self._ended:
            cause = "The write was given up earlier, and is not published"
            raise path_error(OSError, self._upload.path, cause)

    @contextlib.contextmanager
    def aborting_on_error(self) -> Iterator[None]:
        self.check_usable()
        try:
            yield
        except BaseException as error:
            if isinstance(error, Cancelled):
                self.check_usable()  # Another thread gave the write up.
            self.abort(hurry=not isinstance(error, Exception))
            raise

    # Sending.

    def _is_better_sent_at_once(self, size: int) -> bool:
        """Whether a write should wait for its parts, which then need no copy of the bytes."""
        capacity = self._part.capacity
        few_copies_fit = capacity * 4 > self._budget.parts_in_flight
        return not self._upload.parallel or (few_copies_fit and size > capacity * 2)

    def _write_uncut(self, data: memoryview) -> None:
        """For a descriptor, which takes any amount. Only short writes are gathered."""
        if self._part.size:
            self._send_gathered()
        if len(data) < self._part.capacity:
            self._part.add(data)
        elif data:
            self._part.add(data, borrow=True)  # It is sent before the caller has it back.
            self._send_gathered()

    def _send_gathered(self) -> None:
        part, index, offset = self._part, self._index, self._offset
        self._index, self._offset = index + 1, offset + part.size
        size = self._upload.part_size(self._index)
        self._part = parts.Part(size, likely_to_fill=self._upload.parallel)
        self._start(partial(self._send_part, index, offset, part), part.size - part.lasting)

    def _send_part(self, index: int, offset: int, part: parts.Part) -> None:
        self._upload.write(self._tasks, index, offset, part.pieces())
        part.release(recycle=not self._ended)
        self._count(part.size)

    def _start(self, send: Callable[[], None], size: int) -> None:
        """Run `send` in the pool, once the `size` bytes that it holds fit the budget."""
        if not self._upload.parallel:
            send()
            return

        def send_and_report() -> None:
            try:
                send()
            finally:
                self._finished.put(key)

        self._collect_finished(wait=False)
        key, budget = object(), self._budget
        task = self._sending[key] = Task(send_and_report)
        while len(self._sending) > self._store.requests_at_once() or not parts.in_flight.admit(
            task, size, budget.widened(budget.parts_in_flight)
        ):
            # In the end this sends the new part from this thread, so no writer waits on another.
            self._metrics.waiting_for(self._wait_for_a_part)
            if not self._sending:
                return
        self._tasks.pool.start(task)

    def _wait_for_all_parts(self) -> None:
        while self._sending:
            self._metrics.waiting_for(self._wait_for_a_part)

    def _wait_for_a_part(self) -> None:
        """Not only for the oldest: a late one must not leave the other connections idle."""
        for oldest in list(self._sending.values())[:1]:
            oldest.run()
        self._collect_finished(wait=True)

    def _collect_finished(self, *, wait: bool) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                key, wait = self._finished.get(wait, timeout=1.0), False
                if task := self._sending.pop(key, None):
                    task.result()
        self._tasks.check()  # A part that an abort has cancelled never reports.

    def _count(self, size: int) -> None:
        self._metrics.bytes_written += size
        self._progress(size)

    # Giving up.

    def _stop(self) -> bool:
        """Start no more requests. Returns whether it falls to the caller to clean up."""
        if not self.is_usable:
            return False
        self._ended = True
        self._tasks.cancel()
        for task in self._sending.copy().values():
            task.cancel()
        return True

    def _drain(self, deadline: float) -> None:
        for task in self._sending.copy().values():
            task.wait(max(deadline - time.monotonic(), 0))

    def _clean_up(self) -> None:
        self._part = parts.Part(0)
        parts.drop_spares()
        self._drain(time.monotonic() + _DRAIN_SECONDS)
        self._sending = {}
        parts.in_flight.drop_finished()
        try:
            self._upload.abort()
        except (OSError, ValueError) as error:
            _report_leftover(error)
        _unfinished.discard(self)

    def _clean_up_in_background(self) -> Task[None]:
        task = Task(self._clean_up)
        # `threading` takes locks. If no thread can start, the exit handler does the work.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(task.run, ())
        return task


def check_file_target(location: Location) -> None:
    """Raise, with no request, if no file could ever be written there."""
    location.refuse_if_read_only()
    if location.path.endswith("/"):
        raise path_error(IsADirectoryError, location.path, "A file's name cannot end in '/'")


def needs_new_upload(error: OSError) -> bool:
    """Whether a commit failed only because the store gave that one upload up."""
    return isinstance(error, FileChangedError) and error.errno == errno.EAGAIN


def _report_leftover(error: Exception) -> None:
    log.warning("Could not clean up an unfinished write: %s", error)


@after_exit_hooks
def _abort_at_exit() -> None:
    sessions = [session for session in _unfinished.copy() if session._process == os.getpid()]
    for session in sessions:
        session._stop()
    deadline = time.monotonic() + _EXIT_SECONDS
    unreachable: set[Store] = set()
    for session in sessions:
        session._drain(deadline)
        if session._store not in unreachable:
            try:
                session._upload.abort_in_one_try(_EXIT_SECONDS)
            except (OSError, ValueError) as error:
                _report_leftover(error)
                if isinstance(error, TimeoutError):
                    unreachable.add(session._store)
