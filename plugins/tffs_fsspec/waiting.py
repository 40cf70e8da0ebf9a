"""Waits for work in another thread, with a deadline and a way out."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TypeVar

from tffs.plugin import Download, Stat, current_attempt, path_error, transient

Result = TypeVar("Result")

POLL_SECONDS = 0.05


class Patience:
    """How long one operation waits on a silent store, unless it is interrupted first."""

    def __init__(self, path: str, factor: float = 1.0) -> None:
        self.path = path
        self.seconds = current_attempt().timeout * factor
        self.interrupted = False

    def check(self) -> None:
        if self.interrupted:
            raise path_error(InterruptedError, self.path, "The read was interrupted")

    @contextlib.contextmanager
    def holding(self, slots: threading.Semaphore) -> Iterator[None]:
        while not slots.acquire(timeout=POLL_SECONDS):
            self.check()
        try:
            yield
        finally:
            slots.release()

    def result_of(
        self, future: "concurrent.futures.Future[Result]", more_seconds: float = 0
    ) -> Result:
        seconds = self.seconds + more_seconds
        deadline = time.monotonic() + seconds
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self.check()
                if time.monotonic() > deadline:
                    cause = f"No reply within {seconds:g} seconds"
                    raise transient(path_error(TimeoutError, self.path, cause))
        except BaseException:
            future.cancel()
            raise
        if future.cancelled():
            raise path_error(ConnectionError, self.path, "The FileSystem was closed")
        return future.result()


class Pieces(Download):
    """A download whose bytes come from `_next_piece`, which returns nothing at the end."""

    def __init__(self, stat: Stat, offset: int, length: int, patience: Patience) -> None:
        self.stat = stat
        self._position = offset
        self._end = min(offset + length, stat.size)
        self._patience = patience
        self._piece = memoryview(b"")

    def readinto(self, buffer: memoryview) -> int:
        if not self._piece and self._position < self._end:
            self._piece = memoryview(self._next_piece())[: self._end - self._position]
            self._position += len(self._piece)
        count = min(len(buffer), len(self._piece))
        buffer[:count], self._piece = self._piece[:count], self._piece[count:]
        return count

    def interrupt(self) -> None:
        self._patience.interrupted = True

    def close(self) -> None:
        self._piece = memoryview(b"")

    def _next_piece(self) -> bytes:
        raise NotImplementedError
