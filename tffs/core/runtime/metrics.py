"""Running totals of what a FileSystem has done in this process. docs/caches.md explains them."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from tffs._interpreter.forks import repair_after_fork
from tffs.cache.served import Served

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

Progress = Callable[[int], object]
"""Called with each number of bytes done, from any thread."""


def no_progress(count: int) -> None:
    """The `Progress` of a caller that did not ask for any."""


class _ThreadState(threading.local):
    is_timed = True  # False in tffs's own threads, and inside a wait that is being timed.


timing = _ThreadState()


class Metrics:
    """Added to without a lock: CPython does not switch threads inside `metrics.field += n`."""

    def __init__(self) -> None:
        self.served = Served()
        self._after_fork()
        repair_after_fork(self)

    def waiting_for(self, call: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
        """Make the call, and count its time as waiting if this is one of the user's threads."""
        if not timing.is_timed:
            return call(*args)
        start = time.perf_counter_ns()
        try:
            timing.is_timed = False
            return call(*args)
        finally:
            timing.is_timed = True
            elapsed = (time.perf_counter_ns() - start) // 1000
            self.wait_microseconds += elapsed

    def as_dict(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for name, value in vars(self).items():
            if isinstance(value, Served):
                totals |= value.as_dict()
            elif isinstance(value, dict):
                totals[name] = sum(value.values())
                totals |= {f"{name}_{kind}": count for kind, count in value.items()}
            else:
                totals[name] = value
        return totals

    def _after_fork(self) -> None:
        self.requests = dict.fromkeys(("read", "stat", "list", "write", "copy", "delete"), 0)
        self.retries = dict.fromkeys(("connection", "timeout", "throttled", "reply"), 0)
        self.hedges = 0
        self.bytes_fetched = 0
        self.bytes_from_disk = 0
        self.bytes_from_shared = 0
        self.served.clear()
        self.bytes_written = 0
        self.wait_microseconds = 0
