"""How a backend and the core's retry loop talk to each other."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

_Error = TypeVar("_Error", bound=OSError)


@dataclass(slots=True)
class Attempt:
    """One try at one plugin operation.

    `timeout` is how many seconds the backend may wait on a silent store; it grows with each try.
    A backend that sends several requests for one operation adds each to `requests`.
    """

    timeout: float = 30.0
    requests: int = 0

    def note_reply(self, request: str, status: int, request_id: str = "") -> None:
        """Give the debug log the backend's name for a request, and what the store said to it."""

    def on_interrupt(self, interrupt: Callable[[], object] | None) -> None:
        """Say how another thread can end the wait that follows, in place of any earlier way.

        Raises ConnectionAbortedError if this try has been interrupted already.
        """


class _Running(threading.local):
    attempt: Attempt | None = None


running = _Running()


def current_attempt() -> Attempt:
    """The try that the calling thread is making."""
    return running.attempt or Attempt()


def transient(error: _Error, *, throttled: bool = False) -> _Error:
    """Mark `error` as worth another try, and return it.

    `throttled` says that the store asked for fewer requests, which slows all requests to it.
    """
    vars(error).update(_tffs_transient=True, _tffs_throttled=throttled)
    return error


def is_transient(error: BaseException) -> bool:
    return bool(getattr(error, "_tffs_transient", False))


def is_throttled(error: BaseException) -> bool:
    return bool(getattr(error, "_tffs_throttled", False))
