"""A request, and the core's side of one try at it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tffs.core.runtime import Metrics, TaskGroup, log
from tffs.core.store.retries import Backoff, cause_of
from tffs.plugin import Upload
from tffs.plugin.attempts import Attempt


@dataclass(slots=True)
class Request:
    """One call of a plugin's operation, over all of its tries."""

    operation: str
    """The key under which `metrics()` counts it."""

    path: str

    count: int = 1
    """How many requests a try is, unless the plugin says. 0 for a call that only prepares."""

    tasks: TaskGroup | None = None
    """Once this group is cancelled, no further try starts."""

    span: tuple[int, int] | None = None
    """The start and end of the bytes that are read or sent."""

    may_hedge: bool = False
    upload: Upload | None = None
    """For a part. An upload may learn only as it begins whether its parts can be hedged."""

    waits_out_outages: bool = True
    backoff: Backoff | None = None
    size: int | None = None
    """The bytes that it sends, if its time says something about the link. A read's are unknown."""

    sent_at: float = 0.0
    """When its last try got a connection, by the controller's clock."""

    @property
    def bucket(self) -> str:
        """Its bucket or host, which may be farther away than the store's others."""
        return self.path.partition("://")[2].partition("/")[0]

    def __str__(self) -> str:
        return self.operation + ("" if self.span is None else " bytes {}-{}".format(*self.span))


def note_retry(metrics: Metrics, request: Request, error: OSError) -> None:
    cause = cause_of(error)
    metrics.retries[cause] += 1
    log.debug("retry %s %s (%s): %s", request, request.path, cause, error.strerror or error)


class Try(Attempt):
    """Logs what the plugin reports, and lets another thread interrupt it."""

    __slots__ = ("_interrupt", "_logged", "_request", "_started", "interrupted")

    def __init__(self, request: Request, timeout: float, *, is_logged: bool) -> None:
        self.timeout = timeout
        self.requests = 0
        self.interrupted = False
        self._interrupt: Callable[[], object] | None = None
        self._request = request
        self._started = time.perf_counter() if is_logged else None
        self._logged = 0

    def note_reply(self, request: str, status: int, request_id: str = "") -> None:
        if self._started is not None:
            self._log(f"{request} {status}", request_id)

    def on_interrupt(self, interrupt: Callable[[], object] | None) -> None:
        # This registers first and checks second. `interrupt` does the opposite.
        self._interrupt = interrupt
        if self.interrupted:
            raise ConnectionAbortedError("the request was no longer needed")

    def interrupt(self) -> None:
        self.interrupted = True
        if interrupt := self._interrupt:
            interrupt()

    def end(self, failure: type[BaseException] | None) -> None:
        """Log the outcome, if there was a request whose reply the plugin did not report."""
        self._interrupt = None
        if self._started is not None and self._logged < (self.requests or self._request.count):
            outcome = "ok" if failure is None else failure.__name__
            self._log("interrupted" if self.interrupted else outcome, "")

    def _log(self, outcome: str, request_id: str) -> None:
        now, request = time.perf_counter(), self._request
        milliseconds, self._started = (now - (self._started or now)) * 1000, now
        self._logged += 1
        known_as = f", request id {request_id}" if request_id else ""
        log.debug("%s %s: %s in %.1f ms%s", request, request.path, outcome, milliseconds, known_as)
