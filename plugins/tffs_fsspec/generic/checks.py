"""Lets parallel reads of one file share the check of its version that must follow each."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import TypeVar

from tffs_fsspec.common.waiter import Waiter

Result = TypeVar("Result")

# How long a finished read waits for the others. About what one metadata call takes.
_GATHER_SECONDS = 0.1


class SharedChecks:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: Counter[Hashable] = Counter()
        self._next: dict[Hashable, Future[bool | None]] = {}  # None: the check itself failed.

    def read(
        self,
        key: Hashable,
        read: Callable[[], Result],
        check: Callable[[], bool],
        waiter: Waiter,
    ) -> Result | None:
        """Run `read`, and then a `check` that begins after it. None if that check says False."""
        with self._changed:
            self._running[key] += 1
        try:
            result = read()
        finally:
            with self._changed:
                self._running -= Counter([key])
                self._changed.notify_all()
        return result if self._check(key, check, waiter) else None

    def _check(self, key: Hashable, check: Callable[[], bool], waiter: Waiter) -> bool:
        with self._changed:
            if is_first := key not in self._next:
                self._next[key] = Future()
                self._next[key].set_running_or_notify_cancel()
            shared = self._next[key]
        if not is_first:
            verdict = waiter.result_of(shared)
            return check() if verdict is None else verdict
        verdict = None
        try:
            with self._changed:
                try:
                    self._changed.wait_for(lambda: not self._running[key], _GATHER_SECONDS)
                finally:
                    del self._next[key]
            verdict = check()
            return verdict
        finally:
            shared.set_result(verdict)
