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

from tffs.core.buffers import new_memory
from tffs.core.cancellation import Scope
from tffs.core.engine import Engine
from tffs.core.pool import Task
from tffs.core.snapshot import Progress, Snapshot
from tffs.core.stores import Location
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Condition, Stat, Upload

Result = TypeVar("Result")

# Parts in flight over all writers. Past it, each writer sends one part while it fills the next.
_IN_FLIGHT_BYTES = 128 << 20

# A copy between stores holds this many stretches of this size, each fetched in parallel.
_COPY_BYTES = 32 << 20
_COPIES_AHEAD = 3

# An abort lets running parts end first, as they could outlive it. Ctrl-C waits the shorter time.
_DRAIN_SECONDS = 30.0
_HURRIED_DRAIN_SECONDS = 0.5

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
        self._part = bytearray()
        self._part_size = upload.part_size(0)
        self._sending: deque[tuple[Task[None], int]] = deque()
        self._ended = False
        _unfinished.add(self)

    def write(self, data: memoryview, *, borrow: bool = False) -> None:
        """Add bytes. With `borrow`, the caller leaves them alone until the session has ended."""
        if len(self._part) + len(data) < self._part_size and not self._ended:
            self._part += data
            return
        with self._aborting_on_error():
            if not self._upload.parallel:
                self._write_in_order(data)
                return
            while data:
                # A full part waits for one more byte, so that a file of one part is one request.
                if len(self._part) == self._part_size:
                    self._send_gathered()
                room = self._part_size - len(self._part)
                if borrow and not self._part and len(data) > room:
                    self._send(data[:room])
                else:
                    self._part += data[:room]
                data = data[room:]

    def write_file(self, source: Snapshot, progress: Progress | None = None) -> None:
        """Add all of `source`. Each stretch is fetched while the one before it is written."""

        def fetch(offset: int) -> memoryview:
            view = memoryview(new_memory(min(_COPY_BYTES, source.stat.size - offset)))
            source.scatter([(offset, view)])
            return view

        offsets = range(0, source.stat.size, _COPY_BYTES)
        with self._aborting_on_error():
            for view in self._engine.pool.map(fetch, offsets, ahead=_COPIES_AHEAD):
                self.write(view, borrow=True)
                if progress is not None:
                    progress(len(view))

    def run_steps(self, steps: Sequence[Callable[[], None]]) -> None:
        """Fill the upload with a plugin's own steps, in place of `write`."""
        with self._aborting_on_error():
            for step in steps:
                self._start(step, 0)
            self._index = max(len(steps), 1)

    def commit(self, last: memoryview | None = None) -> Stat:
        """Publish the file, after adding the bytes `last`."""
        if last is not None and (self._index or self._part or len(last) > self._part_size):
            self.write(last, borrow=True)
            last = None
        with self._aborting_on_error():
            try:
                if not self._index:
                    whole = memoryview(self._part) if last is None else last
                    stat = self._call(self._upload.put, whole)
                    self._count(whole)
                else:
                    if self._part:
                        self._send_gathered()
                    while self._sending:
                        self._finish_oldest()
                    stat = self._call(self._upload.commit)
            finally:
                self._invalidate()  # Even a commit that raised may have landed.
        self._end()
        return stat

    def abort(self, *, hurry: bool = False) -> None:
        """Publish nothing. Does nothing in a forked child, whose parent owns the upload."""
        if not self._end() or self._process != os.getpid():
            return
        self._scope.cancelled = True
        running = [task for task, _ in self._sending if not task.cancel()]
        released = sum(size for _, size in self._sending)
        self._engine.upload_bytes -= released
        self._sending.clear()
        deadline = time.monotonic() + (_HURRIED_DRAIN_SECONDS if hurry else _DRAIN_SECONDS)
        for task in running:
            task.wait(max(deadline - time.monotonic(), 0))
        try:
            if hurry:
                self._upload.abort()
            else:
                self._location.store.call(self._upload.abort, requests=0)
        except (OSError, ValueError) as error:
            logging.getLogger("tffs").warning("Could not clean up an unfinished write: %s", error)

    def abort_from_finalizer(self) -> None:
        """Garbage collection may run under any lock, so waiting on the network needs a thread."""
        if self._index and self._upload.parallel:
            with contextlib.suppress(RuntimeError):  # Exiting, and the exit handler has it.
                _thread.start_new_thread(self.abort, ())
        else:
            self.abort(hurry=True)

    def check_usable(self) -> None:
        path = self._location.path
        if self._process != os.getpid():
            cause = "A file that is open for writing cannot be used in a forked child"
            raise path_error(UnsupportedError, path, cause)
        if self._ended:
            raise path_error(OSError, path, "The write was given up earlier, and is not published")

    @contextlib.contextmanager
    def _aborting_on_error(self) -> Iterator[None]:
        self.check_usable()
        try:
            yield
        except BaseException as error:
            self.abort(hurry=not isinstance(error, Exception))
            raise

    def _write_in_order(self, data: memoryview) -> None:
        if self._part:
            self._send_gathered()
        if len(data) < self._part_size:
            self._part += data
        elif data:
            self._send(data)

    def _send_gathered(self) -> None:
        part, self._part = self._part, bytearray()
        self._send(memoryview(part))

    def _send(self, part: memoryview) -> None:
        send = partial(self._upload.write, self._index, part)
        self._index += 1
        if self._upload.parallel:
            self._start(send, len(part))
        else:
            self._call(send)
        self._count(part)
        self._part_size = self._upload.part_size(self._index)

    def _start(self, send: Callable[[], None], size: int) -> None:
        engine = self._engine
        while self._sending and (
            self._sending[0][0].done or engine.upload_bytes + size > _IN_FLIGHT_BYTES
        ):
            self._finish_oldest()
        task = Task(lambda: self._call(send))
        self._sending.append((task, size))
        engine.upload_bytes += size
        engine.pool.start(task)

    def _finish_oldest(self) -> None:
        task, size = self._sending[0]
        task.result()
        self._sending.popleft()
        self._engine.upload_bytes -= size

    def _call(self, operation: Callable[..., Result], *args: object) -> Result:
        requests = int(self._name is not None)
        retrier = self._location.store.retrier(self._scope)
        return retrier.call(operation, *args, requests=requests)

    def _count(self, part: memoryview) -> None:
        size = len(part)
        self._engine.counters.bytes_written += size

    def _invalidate(self) -> None:
        if self._name is not None:
            self._engine.forget(self._name)

    def _end(self) -> bool:
        """Returns False if the session had ended already."""
        was_open, self._ended = not self._ended, True
        self._part = bytearray()
        _unfinished.discard(self)
        return was_open


def start_upload(
    engine: Engine, location: Location, condition: Condition, size: int | None = None
) -> UploadSession:
    store, path = location
    if path.endswith("/"):
        raise path_error(IsADirectoryError, path, "A file's name cannot end in '/'")
    upload = store.call(store.plugin.write, path, condition, size, requests=0)
    return UploadSession(engine, location, upload)


@atexit.register
def _abort_at_exit() -> None:
    for session in _unfinished.copy():
        session.abort(hurry=True)
