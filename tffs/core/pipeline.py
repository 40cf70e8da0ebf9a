"""Many small reads from the caller's own thread, over connections that are open already.

Waking a thread for each file takes as much CPU as the read itself. So while the caller is only
waiting, it sends the requests and takes the replies. The pool is still the one that connects and
retries: a read that meets anything unusual is dropped here, and starts again there.
"""

from __future__ import annotations

import os
import select
import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tffs._forks import abandon
from tffs.cache.blocks import Name
from tffs.cache.stats import Ticket
from tffs.core.pool import MAX_THREADS, Task
from tffs.core.snapshot import Snapshot
from tffs.core.stores import Location, PathLike
from tffs.errors import UnsupportedError
from tffs.plugin import SentRead, Stat

if TYPE_CHECKING:
    from tffs.core.engine import Engine

# A task that ends in the pool does not end a poll, so this is how late it can be noticed.
_POLL_SECONDS = 0.002


class Allowance:
    """Decides when one thread is better than many, for all of a FileSystem's pipelines.

    It is worse if the caller is slow or shares the interpreter with a busy thread, if files are
    large, or if reads often fail. Each of those costs seconds, which good reads earn back.
    """

    _MOST_SECONDS = 0.25  # Outlasts a pause of the collector or the scheduler.
    _EARNED_SECONDS = 0.002  # More than a read takes; less than a wait for a busy thread.
    _FAILURE_SECONDS = 20 * _EARNED_SECONDS
    _BYTE_SECONDS = _EARNED_SECONDS / (256 << 10)
    _RESTING_FILES = 16_384  # Makes the cost of finding out again a few percent.

    def __init__(self) -> None:
        self.turn = threading.Lock()
        """Held by the one pipeline that may send, so that few connections are ever tied up."""
        self._seconds = self._MOST_SECONDS
        self._resting = 0

    @property
    def is_spent(self) -> bool:
        return self._resting > 0

    def spend(self, seconds: float) -> None:
        if not self._resting:
            self._seconds = min(self._seconds - seconds, self._MOST_SECONDS)
            if self._seconds < 0:
                self._seconds, self._resting = self._MOST_SECONDS, self._RESTING_FILES

    def succeeded(self, size: int) -> None:
        self.spend(size * self._BYTE_SECONDS - self._EARNED_SECONDS)

    def failed(self) -> None:
        self.spend(self._FAILURE_SECONDS)

    def rest(self) -> None:
        """Count a file that went to the pool instead."""
        self._resting = max(self._resting - 1, 0)


class Wanted(Protocol):
    path: PathLike
    task: Task[Any]
    """Reads the file. Not started yet."""
    fetched: Snapshot | None
    """Set before the task is run, if the start of the file has come."""


class _Sent(NamedTuple):
    file: Wanted
    location: Location
    read: SentRead
    ticket: Ticket
    deadline: float


class Pipeline:
    """Sees that the task of each file that is added gets run. One thread uses it at a time."""

    def __init__(self, engine: Engine, length: int) -> None:
        self._engine = engine
        self._allowance = engine.pipelining
        self._length = length
        self._process = os.getpid()
        self._waiting: deque[Wanted] = deque()
        self._in_pool: list[Wanted] = []
        self._sent: dict[int, _Sent] = {}  # By descriptor, the longest silent first.
        self._repeats: dict[str, list[Wanted]] = {}  # For each sent path, who else wants it.
        self._poller = select.poll()
        self._busy_since = engine.clock()
        # With a disk tier, the store is asked for the version before any bytes.
        is_suited = engine.disk is None and length % engine.blocks.block_size == 0
        self._can_send = is_suited and self._allowance.turn.acquire(blocking=False)

    @property
    def is_inherited(self) -> bool:
        return self._process != os.getpid()

    def add(self, file: Wanted) -> None:
        self._waiting.append(file)
        self._start_waiting()

    def wait_for(self, task: Task[Any]) -> None:
        """Keep the requests going until `task` is done."""
        while True:
            if self._sent:
                self._receive(0 if task.done else _POLL_SECONDS)
            elif not task.done:
                task.run()
                task.wait(_POLL_SECONDS if self._waiting else 1.0)
            self._start_waiting()
            if task.done:
                self._forget_finished()  # They would keep their bytes alive.
                return

    def close(self) -> None:
        sent, self._sent = self._sent, {}
        if self.is_inherited:
            abandon(sent)  # The connections are the parent's.
            return
        self._stop_sending()
        for entry in sent.values():
            entry.read.close()

    def _stop_sending(self) -> None:
        if self._can_send:
            self._can_send = False
            self._allowance.turn.release()

    def _start_waiting(self) -> None:
        while self._waiting:
            if self._can_send:
                self._spend_busy_time()
            if not self._can_send or self._allowance.is_spent:
                self._allowance.rest()
                self._engine.pool.start(self._waiting.popleft().task)
                continue
            self._forget_finished()
            if len(self._in_pool) + len(self._sent) >= MAX_THREADS:
                return
            file = self._waiting.popleft()
            if not file.task.done and not self._send(file):
                self._leave_to_pool(file)

    def _send(self, file: Wanted) -> bool:
        engine = self._engine
        try:
            store, path = location = engine.locate(file.path)
            if path in self._repeats:
                self._repeats[path].append(file)
                return True
            if not self._needs_one_request(file, location.name):
                return False
            ticket = engine.stats.ticket()
            read = store.send_read(path, self._length)
        except UnsupportedError:
            self._stop_sending()
            return False
        except (OSError, TypeError, ValueError) as error:
            if _is_alarm(error):
                raise
            return False  # The task meets the same error, and raises it in the file's turn.
        if read is None:
            return False
        if not self._sent:
            self._busy_since = engine.clock()
        descriptor = read.fileno()
        deadline = time.monotonic() + store.first_timeout
        self._sent[descriptor] = _Sent(file, location, read, ticket, deadline)
        self._repeats[path] = []
        self._poller.register(descriptor, select.POLLIN)
        return True

    def _needs_one_request(self, file: Wanted, name: Name) -> bool:
        """False if some of the file is here or on its way, or if it is known not to be small."""
        stats = self._engine.stats
        if any(other.path == file.path for other in self._in_pool):
            return False
        if stats.is_computing(name) or self._engine.blocks.holds(name):
            return False
        known = stats.peek(name)
        return known is None or 0 < known.size <= self._length

    def _receive(self, seconds: float) -> None:
        self._spend_busy_time()
        ready = self._poller.poll(seconds * 1000)
        self._busy_since, now = self._engine.clock(), time.monotonic()
        for descriptor, _ in ready:
            sent = self._sent[descriptor]
            try:
                reply = sent.read.receive()
            except OSError as error:
                if _is_alarm(error):
                    raise
                self._give_up(descriptor)
                continue
            if reply is None:
                deadline = now + sent.location.store.first_timeout
                self._sent[descriptor] = self._sent.pop(descriptor)._replace(deadline=deadline)
            else:
                self._deliver(self._remove(descriptor), *reply)
                self._start_waiting()  # At once, so that no connection stands idle.
        while self._sent and self._sent[oldest := next(iter(self._sent))].deadline < now:
            self._give_up(oldest)

    def _deliver(self, sent: _Sent, stat: Stat, data: bytes) -> None:
        self._allowance.succeeded(len(data))
        sent.file.fetched = self._engine.adopt(sent.location, stat, data, sent.ticket)
        sent.file.task.run()
        self._leave_to_pool(*self._repeats.pop(sent.location.path))

    def _give_up(self, descriptor: int) -> None:
        sent = self._remove(descriptor)
        self._allowance.failed()
        self._engine.counters.retries += 1
        self._leave_to_pool(sent.file, *self._repeats.pop(sent.location.path))

    def _remove(self, descriptor: int) -> _Sent:
        self._poller.unregister(descriptor)
        sent = self._sent.pop(descriptor)
        sent.read.close()
        return sent

    def _leave_to_pool(self, *files: Wanted) -> None:
        for file in files:
            self._in_pool.append(file)
            self._engine.pool.start(file.task)

    def _forget_finished(self) -> None:
        if self._in_pool:
            self._in_pool = [file for file in self._in_pool if not file.task.done]

    def _spend_busy_time(self) -> None:
        since, self._busy_since = self._busy_since, self._engine.clock()
        if self._sent:  # Otherwise no reply waited, and the time may be a first import's.
            self._allowance.spend(self._busy_since - since)


def _is_alarm(error: Exception) -> bool:
    """Whether a signal handler raised it. The system's timeouts have a number, and so do ours."""
    return isinstance(error, TimeoutError) and error.errno is None
