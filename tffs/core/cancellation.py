"""Stops transfers that run in other threads."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tffs.plugin import Download

Result = TypeVar("Result")

# A plugin that cannot be interrupted is waited for, but not without end.
_LONGEST_WAIT_SECONDS = 120.0


class Cancelled(Exception):
    """Ends the work of a cancelled scope. Never reaches a user."""


class Scope:
    """The transfers of one call. Once `cancel` returns, none of them writes to memory again."""

    def __init__(self) -> None:
        self.cancelled = False
        self._receiving: dict[int, Download | None] = {}

    def check(self) -> None:
        if self.cancelled:
            raise Cancelled

    def receive(self, download: Download, buffer: memoryview) -> int:
        # Announce first and check second; `cancel` does the opposite, so one sees the other.
        thread = threading.get_ident()
        try:
            self._receiving[thread] = download
            self.check()
            return download.readinto(buffer)
        finally:
            self._receiving.pop(thread, None)

    def write(self, fill: Callable[..., Result], *args: object) -> Result:
        """Call `fill`, which writes to the caller's memory from somewhere that does not block."""
        thread = threading.get_ident()
        try:
            self._receiving[thread] = None
            self.check()
            return fill(*args)
        finally:
            self._receiving.pop(thread, None)

    def cancel(self) -> None:
        self.cancelled = True
        self._receiving.pop(threading.get_ident(), None)
        deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
        while self._receiving and time.monotonic() < deadline:
            for download in self._receiving.copy().values():
                if download is not None:
                    download.interrupt()
            time.sleep(0.001)
