"""Fetches the starts of many files from one thread, over connections that are open already.

With a thread for each small file, much of the time goes on handing the GIL around. So one thread
sends the requests and polls for the replies. It never connects or retries: a file that meets
anything unusual, a late reply included, is read in the pool like any other.
"""

import math
import select
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

from tffs._interpreter.forks import repair_after_fork
from tffs._interpreter.signals import raised_by_handler
from tffs.cache.names import Name
from tffs.cache.stats import Ticket
from tffs.core.read.pinning import Snapshots
from tffs.core.read.snapshot import Snapshot
from tffs.core.runtime import Pool, Task
from tffs.core.store import Locate, Location, PathLike, PolledRead
from tffs.errors import UnsupportedError
from tffs.plugin import Stat

Result = TypeVar("Result")

Fetched = bytes | Snapshot | None
"""What polling has brought of a file: all of it, its start, or nothing."""

# New files and late replies do not end a poll, so this is how soon they are noticed.
_POLL_SECONDS = 0.004

# Each step is done for this many replies in a row, while its code is still in the CPU's caches.
# More would leave their connections idle for too long.
_BATCH = 8

# Where a reply takes this long, a pause that lets a batch gather saves a tenth of the CPU time.
_FAR_SECONDS, _GATHER_SECONDS = 0.02, 0.001

# Threads do better with large or cached files, and a failure wastes a request. Each reply earns
# `_BREAK_EVEN` less its size, and once the credit is spent, the remaining files go to the pool.
_BREAK_EVEN = 128 << 10
_FAILURE_COST = 512 << 10
_UNSUITED_COST = 64 << 10
_MOST_CREDIT = 4 << 20

# A TLS handshake takes the CPU time of a dozen small files, and a near store needs few connections.
# So only as many are opened at once as the files that this thread can handle, at best, in the time
# of the quickest reply. More follow slowly, because other replies may take far longer.
_SECONDS_PER_FILE = 0.00015
_SECONDS_PER_CONNECTION = 0.05


class _File:
    def __init__(self, path: str) -> None:
        self.path = path
        self.task: Task[Any] | None = None  # None once it has run.
        self.fetched: Fetched = None


@dataclass(slots=True)
class _Sent:
    read: PolledRead
    file: _File
    task: Task[Any]
    location: Location
    name: Name
    ticket: Ticket
    sent_at: float


class Pipeline(Generic[Result]):
    """Runs `work(path, fetched)` for each file. `work` must fetch whatever is missing.

    There is no lock. At worst a task is left unstarted, and whoever needs its result runs it.
    """

    def __init__(
        self,
        work: Callable[[PathLike, Fetched], Result],
        snapshots: Snapshots,
        adopt: Callable[[Location, Name, Stat, bytes, Ticket], Fetched],
        pool: Pool,
        locate: Locate,
        length: int,
    ) -> None:
        self._work = work
        self._snapshots = snapshots
        self._adopt = adopt
        self._pool = pool
        self._locate = locate
        self._length = length
        self._credit = _MOST_CREDIT
        self._quickest = math.inf  # The seconds that the quickest reply took.
        self._open = math.inf  # How many connections there were when they first ran out,
        self._ran_out_at = 0.0  # and when that was.
        self._is_on = True
        self._is_running = self._is_closed = False
        self._waiting: deque[_File] = deque()
        self._under_way: set[_File] = set()  # Sent, or handed to the pool.
        self._repeats: dict[str, list[Task[Result]]] = {}  # These wait for the same path's read.
        self._sent: dict[int, _Sent] = {}
        self._poller = select.poll()
        repair_after_fork(self)

    def submit(self, path: PathLike) -> Task[Result]:
        if not (self._is_on and isinstance(path, str) and "://" in path):
            return self._pool.submit(partial(self._work, path, None))
        if (repeats := self._repeats.get(path)) is not None:
            repeats.append(task := Task(partial(self._work, path, None)))
            return task
        file = _File(path)
        task = file.task = Task(partial(self._finish, file))
        self._repeats[path] = []
        self._waiting.append(file)
        self._wake()
        return task

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed = True

    def _finish(self, file: _File) -> Result:
        try:
            return self._work(file.path, file.fetched)
        finally:
            file.task = file.fetched = None
            self._under_way.discard(file)
            for task in self._repeats.pop(file.path, ()):
                self._pool.start(task, wait=False)
            self._wake()

    def _wake(self) -> None:
        # The flag's first test only saves a call. No call comes between its second test and
        # setting it, so only one thread gets past.
        if not self._is_running and self._can_start_another() and not self._is_running:
            self._is_running = True
            self._pool.submit(self._run)

    def _can_start_another(self) -> bool:
        count = len(self._under_way)
        if count >= self._pool.max_threads or not self._waiting or self._is_closed:
            return False
        if count < self._open or not self._is_on:
            return True
        age = time.monotonic() - self._ran_out_at
        return count < min(age, self._quickest) / _SECONDS_PER_FILE + age / _SECONDS_PER_CONNECTION

    def _run(self) -> None:
        try:
            self._send_waiting()
            checked_at = 0.0
            while self._sent and not (self._is_closed or self._pool.is_closed):
                ready = dict(self._poller.poll(_POLL_SECONDS * 1000))
                if (now := time.monotonic()) > checked_at + _POLL_SECONDS:
                    checked_at = now
                    self._give_up_late(now, ready)
                descriptors = list(ready)
                for start in range(0, len(descriptors) or 1, _BATCH):
                    self._receive(descriptors[start : start + _BATCH])
                    self._send_waiting()
                if len(ready) < _BATCH < len(self._waiting) and self._quickest > _FAR_SECONDS:
                    time.sleep(_GATHER_SECONDS)
        finally:
            for descriptor in list(self._sent):
                self._give_up(descriptor)
            self._is_running = False
        self._wake()

    def _send_waiting(self) -> None:
        while self._can_start_another():
            file = self._waiting.popleft()
            if (task := file.task) is None or not task.hold():
                continue
            self._under_way.add(file)
            is_sent = False
            try:
                is_sent = self._is_on and self._send(file, task)
            except UnsupportedError:
                self._is_on = False
            except Exception:  # The task meets the same error, and raises it in the file's turn.
                pass
            if not is_sent:
                task.release()
                self._pool.start(task, wait=False)

    def _send(self, file: _File, task: Task[Any]) -> bool:
        store, path = location = self._locate(file.path)
        name = store.name_of(path)
        if not self._snapshots.needs_one_request(store, name, self._length):
            self._earn(-_UNSUITED_COST)
            return False
        ticket, read = store.ticket(), store.send_read(path, self._length)
        if read is not None:
            self._sent[read.descriptor] = _Sent(
                read, file, task, location, name, ticket, time.monotonic()
            )
            self._poller.register(read.descriptor, select.POLLIN)
        elif self._sent and self._open == math.inf:
            self._open, self._ran_out_at = len(self._under_way), time.monotonic()
        return read is not None

    def _receive(self, descriptors: list[int]) -> None:
        arrived: list[tuple[_Sent, Stat, bytes]] = []
        for descriptor in descriptors:
            sent = self._sent[descriptor]
            try:
                if reply := sent.read.receive():
                    arrived.append((sent, *reply))
            except OSError as error:
                if raised_by_handler(error):
                    raise
                self._give_up(descriptor)
        now = time.monotonic()
        for sent, stat, data in arrived:
            self._quickest = min(self._quickest, now - sent.sent_at)
            self._earn(_BREAK_EVEN - len(data))
            sent.file.fetched = self._adopt(sent.location, sent.name, stat, data, sent.ticket)
        for sent, _, _ in arrived:
            self._end(sent.read.descriptor).task.run()

    def _give_up_late(self, now: float, ready: dict[int, int]) -> None:
        for descriptor, sent in list(self._sent.items()):
            if descriptor not in ready and (sent.read.is_hedged or sent.read.has_stalled(now)):
                self._give_up(descriptor)

    def _give_up(self, descriptor: int) -> None:
        sent = self._end(descriptor)
        if not sent.read.is_hedged:  # Hedges have a budget of their own.
            self._earn(-_FAILURE_COST)
        if self._is_closed:
            sent.task.cancel()
        else:
            self._pool.start(sent.task, wait=False)

    def _end(self, descriptor: int) -> _Sent:
        self._poller.unregister(descriptor)
        sent = self._sent.pop(descriptor)
        sent.task.release()
        sent.read.close()
        return sent

    def _earn(self, credit: int) -> None:
        self._credit = min(self._credit + credit, _MOST_CREDIT)
        self._is_on &= self._credit > 0

    def _after_fork(self) -> None:
        self._is_on, self._is_running = False, True  # The thread and its sockets are the parent's.
