"""Waits for work in another thread, with a deadline, and can be interrupted."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from tffs.plugin import current_attempt, path_error, transient

Result = TypeVar("Result")

POLL_SECONDS = 0.05

# A library shows no progress inside a call, so a call gets longer than a silent socket would.
_LIBRARY_CALL_FACTOR = 4


class Waiter:
    """Does the waiting of one operation on `path`, until a timeout or until `interrupted`."""

    def __init__(self, path: str, timeout_factor: float = _LIBRARY_CALL_FACTOR) -> None:
        self.path = path
        self.seconds = current_attempt().timeout * timeout_factor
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
        self,
        future: "concurrent.futures.Future[Result]",
        more_seconds: Callable[[], float] = lambda: 0,
    ) -> Result:
        """The wait is longer by the most that `more_seconds` says while it lasts."""
        seconds, start = self.seconds, time.monotonic()
        try:
            while not concurrent.futures.wait([future], POLL_SECONDS).done:
                self.check()
                seconds = max(seconds, self.seconds + more_seconds())
                if time.monotonic() > start + seconds:
                    cause = f"No reply within {seconds:g} seconds"
                    raise transient(path_error(TimeoutError, self.path, cause))
        except BaseException:
            future.cancel()
            raise
        if future.cancelled():
            raise path_error(ConnectionError, self.path, "The FileSystem was closed")
        return future.result()
