"""Worker processes that make batches in turns, and that only their parent can end.

They are not torch's, since torch ends its workers with SIGTERM, which these must outlive. It also
waits 5 s for each busy one, and a busy one does not notice that its parent has died.
"""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from itertools import cycle
from multiprocessing import resource_tracker, util
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, NamedTuple

from tffs._interpreter.allocator import keep_freed_memory
from tffs.datasets.loader.batches import BatchMaker, BatchResult, Seed
from tffs.datasets.loader.slots import Slots, memory_file
from tffs.datasets.sources.source import RawSample

# Schedulers, launchers and terminals send these to the whole process group. The loop decides.
_GROUP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

# A worker that is told to stop is killed if it takes longer to finish its batch and clean up.
_GRACE_SECONDS = 1.0

_Worker = tuple[BaseProcess, Connection]


class WorkerPool:
    """The workers stop with `stop()`, when the pool is collected, or as the process exits.

    Each first calls `set_up` with its number. A thread here calls `finish` on each result.
    """

    def __init__(
        self,
        maker: BatchMaker,
        count: int,
        depth: int,
        set_up: Callable[[int], object],
        finish: Callable[[BatchResult], BatchResult],
    ) -> None:
        self.depth = depth
        self.pending = 0
        """The batches that were submitted and not yet taken. There may be `depth` of them."""
        self._slots = Slots([memory_file() for _ in range(depth)], maker.user_parsers)
        self._results: SimpleQueue[BatchResult | Exception] = SimpleQueue()
        self._parent = os.getpid()
        workers: list[_Worker] = []
        receiver = threading.Thread(
            target=_receive,
            args=(workers, self._slots, finish, self._results),
            name="tffs-loader",
            daemon=True,
        )
        # At exit, this runs before multiprocessing sends SIGTERM and waits for ever.
        self.stop = util.Finalize(self, _stop, (workers, receiver), exitpriority=0)
        try:
            for number in range(count):
                _start(workers, (number, maker, self._slots, set_up))
            receiver.start()
        except BaseException:
            self.stop()
            raise
        self._connections = [connection for _, connection in workers]
        self._submitted = 0

    @property
    def is_usable(self) -> bool:
        return self._parent == os.getpid() and self.stop.still_active()

    def submit(self, samples: list[RawSample], seed: Seed) -> None:
        place = self._slots.put_samples(self._submitted % self.depth, samples)
        with contextlib.suppress(ConnectionError):  # `take` reports that the worker has died.
            self._connections[self._submitted % len(self._connections)].send((place, seed))
        self._submitted += 1
        self.pending += 1

    def take(self) -> BatchResult | Exception:
        """The oldest batch, or the error that making it raised. Raises if a worker has died."""
        result = self._results.get()
        self.pending -= 1
        if isinstance(result, _WorkerDied):
            result.process.join(_GRACE_SECONDS)
            raise RuntimeError(
                f"A Loader's worker (pid {result.process.pid}) ended with the code "
                f"{result.process.exitcode}. -9 usually means that memory ran out, and -7 that "
                "/dev/shm is full. To debug the transform, pass num_workers=0"
            )
        return result


class _Failure(NamedTuple):
    error: Exception
    traceback: str


class _WorkerDied(Exception):
    def __init__(self, process: BaseProcess) -> None:
        self.process = process


def _start(workers: list[_Worker], arguments: tuple[Any, ...]) -> None:
    # A fork server would die of the signals, or block them in the program's other children too.
    is_forked = multiprocessing.get_start_method() == "fork"
    context: Any = multiprocessing.get_context("fork" if is_forked else "spawn")
    if not is_forked:
        resource_tracker.ensure_running()  # Starting it unblocks SIGTERM.
    ours, theirs = context.Pipe()
    process = context.Process(target=_work, args=(theirs, *arguments), daemon=True)
    # The worker inherits the mask, which protects it until it can ignore the signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _GROUP_SIGNALS)
    try:
        with theirs:
            process.start()
        workers.append((process, ours))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _receive(
    workers: Sequence[_Worker],
    slots: Slots,
    finish: Callable[[BatchResult], BatchResult],
    results: SimpleQueue[BatchResult | Exception],
) -> None:
    """Runs in a thread, so that the loop does not wait for unpickling or pinning."""
    for process, connection in cycle(workers):
        try:
            place = connection.recv()
        except (EOFError, OSError):
            results.put(_WorkerDied(process))
            return
        try:
            result = slots.take_result(place)
            if isinstance(result, _Failure):
                result.error.add_note(result.traceback)
            results.put(result.error if isinstance(result, _Failure) else finish(result))
        except Exception as error:
            results.put(error)


def _stop(workers: Sequence[_Worker], receiver: threading.Thread) -> None:
    try:
        for _, connection in workers:
            # Closing would not do, since every process that was forked later has a copy.
            end = socket.socket(fileno=os.dup(connection.fileno()))
            with end, contextlib.suppress(OSError):  # macOS raises if the worker has died.
                end.shutdown(socket.SHUT_RDWR)
        deadline = time.monotonic() + _GRACE_SECONDS
        for process, _ in workers:
            process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process, _ in workers:
            process.kill()
            process.join()
    if receiver.is_alive() and receiver is not threading.current_thread():
        receiver.join(_GRACE_SECONDS)


def _work(
    connection: Connection,
    number: int,
    maker: BatchMaker,
    slots: Slots,
    set_up: Callable[[int], object],
) -> None:
    for each in _GROUP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _GROUP_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # Or a collection would copy the parent's pages, and free its CUDA tensors.
    keep_freed_memory(30 << 20)
    is_set_up = False
    with contextlib.suppress(EOFError, ConnectionError):  # The parent has stopped the pool.
        while True:
            place, seed = connection.recv()
            try:
                if not is_set_up:  # Here, so that its error has a batch to be raised at.
                    set_up(number)
                    is_set_up = True
                place = slots.put_result(place[0], maker.make(slots.take_samples(place), seed))
            except Exception as error:
                place = slots.put_result(place[0], _failure(error, number))
            connection.send(place)


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    # `join` returns at once when the parent dies, unless another of its children holds its pipe.
    while parent.is_alive() and os.getppid() == parent.pid:
        parent.join(0.5)
    os._exit(1)


def _failure(error: Exception, worker: int) -> _Failure:
    story = f"In the Loader's worker {worker}:\n{''.join(traceback.format_exception(error))}"
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    return _Failure(error, story.rstrip())
