"""Notices when another thread keeps the GIL busy, which rules out polling through `ssl`.

`ssl` releases the GIL for each record. Beside a thread that is running Python, getting it back
takes 5 ms. A thread for each request waits that out in parallel, but a polling thread cannot.
"""

import sys
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

# The GIL counts as contended once this share of about the last 30 calls has waited for it.
_WAITING_SHARE, _WEIGHT = 0.25, 1 / 30

# Each new look costs a few waits, so the finding stands for this long.
_CONTENDED_SECONDS = 5.0


class GilContention:
    """Needs no lock, since a lost update only delays the finding."""

    def __init__(self) -> None:
        self._waiting_share = 0.0
        self._contended_until = 0.0

    @property
    def is_contended(self) -> bool:
        return time.monotonic() < self._contended_until

    def watch(self, call: Callable[[*Arguments], Result], *args: *Arguments) -> Result:
        """Make a call that releases the GIL, and waits for nothing else."""
        start = time.monotonic()
        try:
            return call(*args)
        finally:
            end = time.monotonic()
            has_waited = end - start >= sys.getswitchinterval()
            self._waiting_share += _WEIGHT * (has_waited - self._waiting_share)
            if self._waiting_share > _WAITING_SHARE:
                self._contended_until = end + _CONTENDED_SECONDS
