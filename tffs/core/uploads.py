"""Drives a plugin's upload: cuts bytes into parts, sends them, then commits or aborts."""

import _thread
import atexit
import contextlib
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from tffs.core import parts
from tffs.core.buffers import new_memory
from tffs.core.cancellation import Cancelled, Scope
from tffs.core.engine import Engine
from tffs.core.pool import Task
from tffs.core.snapshot import Progress, Snapshot
from tffs.core.stores import Location, Store, refuse_read_only
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Condition, Stat, Upload
from tffs.plugin.attempts import Attempt, running

Result = TypeVar("Result")

# A copy between stores fetches this many stretches of this size ahead, each in one request.
_COPY_BYTES = 8 << 20
_COPIES_AHEAD = 16

# Copies inside a store cost us no memory, so they get half of the pool.
_STEPS_AT_ONCE = 32

# A shorter write is quicker to copy than to send by itself.
_LEAST_BORROWED = 256 << 10

# An abort lets running parts end first, as they could outlive it.
_DRAIN_SECONDS = 30.0

# Ctrl-C waits this long for an abort, which then goes on in the background.
_HURRIED_SECONDS = 0.3

# Exit waits this long for running parts, and as long again for a store that does not answer.
_EXIT_SECONDS = 2.0

_unfinished: set["UploadSession"] = set()


class UploadSession:
    """One write, from one thread at a time. After any failure it is aborted, and stays so."""

    def __init__(self, engine: Engine, location: Location, upload: Upload) -> None:
        self._engine = engine
        self._location = location
        self._name = None if location.store.plugin.uses_descriptors else location.name
        self._upload = upload
        self._scope = Scope()
        self._process = os.getpid()
        self._index = 0
        self._part = parts.Part(upload.part_size(0))
        self._sending: deque[Task[None]] = deque()
        self._ended = False
        self._progress: Progress = lambda count: None
        self.writes_in_place = not self._part.capacity
        _unfinished.add(self)

    def write(self, data: memoryview, *, borrow: bool = False) -> None:
        """Add bytes. With `borrow`, the caller leaves them alone until the session has ended."""
        part = self._part
        borrow = borrow and self._upload.parallel and len(data) >= _LEAST_BORROWED
        if part.size + len(data) < part.capacity and not self._ended:
            try:
                part.add(data, borrow=borrow)
            except BaseException:
                self.abort(hurry=True)
                raise
            return
        with self._aborting_on_error():
            if not self._upload.parallel:
                self._write_in_order(data)
                return
            while data:
                # A full part waits for one more byte, so that a file of one part is one request.
                if self._part.size == self._part.capacity:
                    self._send_gathered()
                room = self._part.capacity - self._part.size
                self._part.add(data[:room], borrow=borrow)
                data = data[room:]

    def write_file(self, source: Snapshot, progress: Progress | None = None) -> None:
        """Add all of `source`. Later stretches are fetched while one is written.

        `progress` hears of bytes once the store has them, so of the last ones during `commit`.
        """
        self._progress = progress or self._progress

        def fetch(offset: int) -> memoryview:
            view = new_memory(min(_COPY_BYTES, source.stat.size - offset))
            source.scatter([(offset, view)], request_size=_COPY_BYTES)
            return view

        offsets = range(0, source.stat.size, _COPY_BYTES)
        with self._aborting_on_error():
            for view in self._engine.pool.map(fetch, offsets, ahead=_COPIES_AHEAD):
                self._progress(0)  # A caller that wants to stop raises here.
                self.write(view, borrow=True)

    def run_steps(self, steps: Sequence[Callable[[], None]]) -> None:
        """Fill the upload with a plugin's own steps, in place of `write`."""
        with self._aborting_on_error():
            self._index = max(len(steps), 1)
            for step in steps:
                if not self._upload.parallel:
                    self._call(step)
                    continue
                if len(self._sending) == _STEPS_AT_ONCE:
                    self._finish_oldest()
                self._sending.append(Task(partial(self._call, step)))
                self._engine.pool.start(self._sending[-1])

    def commit(self, last: memoryview | None = None) -> Stat:
        """Publish the file, after adding the bytes `last`."""
        with self._aborting_on_error():
            part = self._part
            if last is not None and (self._index or part.size or len(last) > part.capacity):
                self.write(last, borrow=True)
                last = None
            try:
                if not self._index:
                    whole = self._part.whole() if last is None else last
                    stat = self._call(self._upload.put, whole)
                    self._count(len(whole))
                else:
                    if self._part.size:
                        self._send_gathered()
                    while self._sending:
                        self._finish_oldest()
                    stat = self._call(self._upload.commit)
            finally:
                if self._name is not None:
                    self._engine.forget(self._name)  # Even a commit that raised may have landed.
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
        if self._upload.parallel or self._name is not None:
            self._clean_up_in_background()
        else:
            self._clean_up()

    def check_usable(self) -> None:
        if self._process != os.getpid():
            cause = "A file that is open for writing cannot be used in a forked child"
            raise path_error(UnsupportedError, self._location.path, cause)
        if self._ended:
            cause = "The write was given up earlier, and is not published"
            raise path_error(OSError, self._location.path, cause)

    # Sending.

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        self.check_usable()
        try:
            yield
        except BaseException as error:
            if isinstance(error, Cancelled):
                self.check_usable()  # Another thread gave the write up.
            self.abort(hurry=not isinstance(error, Exception))
            raise

    def _write_in_order(self, data: memoryview) -> None:
        if self._part.size:
            self._send_gathered()
        if len(data) < self._part.capacity:
            self._part.add(data)
        elif data:
            self._part.add(data, borrow=True)  # It is sent before the caller has it back.
            self._send_gathered()

    def _send_gathered(self) -> None:
        part, send = self._part, partial(self._store_part, self._index, self._part)
        self._index += 1
        size = self._upload.part_size(self._index)
        self._part = parts.Part(size, likely_to_fill=self._upload.parallel)
        if self._upload.parallel:
            self._start(Task(send), part.size)
        else:
            send()

    def _store_part(self, index: int, part: parts.Part) -> None:
        self._call(self._upload.write_pieces, index, part.pieces())
        part.release(recycle=not self._ended)
        self._count(part.size)

    def _start(self, task: Task[None], size: int) -> None:
        while self._sending and self._sending[0].done:
            self._finish_oldest()
        self._sending.append(task)
        while not parts.in_flight.admit(task, size):
            # In the end this sends the new part from this thread, so no writer waits on another.
            self._finish_oldest()
            if not self._sending:
                return
        self._engine.pool.start(task)

    def _finish_oldest(self) -> None:
        sending = self._sending
        sending[0].result()
        sending.popleft()

    def _call(self, operation: Callable[..., Result], *args: object) -> Result:
        retrier = self._location.store.retrier(self._scope)
        return retrier.call(operation, *args, requests=int(self._name is not None))

    def _count(self, size: int) -> None:
        self._engine.counters.bytes_written += size
        self._progress(size)

    # Giving up.

    def _stop(self) -> bool:
        """Start no more requests. Returns whether it falls to the caller to clean up."""
        if self._ended or self._process != os.getpid():
            return False
        self._ended = self._scope.cancelled = True
        for task in self._sending.copy():
            task.cancel()
        return True

    def _drain(self, deadline: float) -> None:
        for task in self._sending.copy():
            task.wait(max(deadline - time.monotonic(), 0))

    def _clean_up(self) -> None:
        self._part = parts.Part(0)
        parts.drop_spares()
        self._drain(time.monotonic() + _DRAIN_SECONDS)
        self._sending = deque()
        try:
            self._location.store.call(self._upload.abort, requests=0)
        except (OSError, ValueError) as error:
            _report_leftover(error)
        _unfinished.discard(self)

    def _clean_up_in_background(self) -> Task[None]:
        task = Task(self._clean_up)
        # `threading` takes locks. If no thread can start, the exit handler does the work.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(task.run, ())
        return task


def start_upload(
    engine: Engine, location: Location, condition: Condition, size: int | None = None
) -> UploadSession:
    check_file_target(location)
    store, path = location
    upload = store.call(store.plugin.write, path, condition, size, requests=0)
    return UploadSession(engine, location, upload)


def check_file_target(location: Location) -> None:
    """Raise, with no request, if no file could ever be written there."""
    refuse_read_only(location)
    if location.path.endswith("/"):
        raise path_error(IsADirectoryError, location.path, "A file's name cannot end in '/'")


def _report_leftover(error: Exception) -> None:
    logging.getLogger("tffs").warning("Could not clean up an unfinished write: %s", str(error))


@atexit.register
def _abort_at_exit() -> None:
    sessions = [session for session in _unfinished.copy() if session._process == os.getpid()]
    for session in sessions:
        session._stop()
    deadline = time.monotonic() + _EXIT_SECONDS
    unreachable: set[Store] = set()
    running.attempt = Attempt(_EXIT_SECONDS)
    for session in sessions:
        session._drain(deadline)
        if session._location.store not in unreachable:
            try:
                session._upload.abort()
            except (OSError, ValueError) as error:
                _report_leftover(error)
                if isinstance(error, TimeoutError):
                    unreachable.add(session._location.store)
    running.attempt = None
