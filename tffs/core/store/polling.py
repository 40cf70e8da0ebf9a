"""One try at a read, for a thread that polls many of them.

Polling small files from one thread takes a quarter less time than a thread for each, over TLS or
beside a busy thread.
"""

import contextlib
import time
from collections.abc import Callable

from tffs.core.runtime import Cancelled, Metrics
from tffs.core.store.attempts import Request, Try, note_retry
from tffs.core.store.connections import ConnectionLimit
from tffs.core.store.retries import Throttle
from tffs.core.store.stragglers import Watch, Watchdog
from tffs.plugin import SentRead, Stat
from tffs.plugin.attempts import is_throttled


class PolledRead:
    """Holds one of the store's connections until it is closed. Its caller makes any retry."""

    def __init__(
        self,
        sent: SentRead,
        request: Request,
        attempt: Try,
        limit: ConnectionLimit,
        throttle: Throttle,
        watchdog: Watchdog | None,
        metrics: Metrics,
        record: Callable[[Request, int], None],
    ) -> None:
        self.descriptor = sent.fileno()
        self._length = request.span[1] if request.span else 0
        self._sent = sent
        self._request = request
        self._attempt = attempt
        self._limit = limit
        self._throttle = throttle
        self._metrics = metrics
        self._record = record
        self._deadline = time.monotonic() + attempt.timeout
        self._failure: type[Exception] | None = Cancelled
        self._watch = None
        if watchdog is not None and request.may_hedge:
            self._watch = Watch(watchdog, request, "reply", attempt.interrupt)
            self._watch.start(0)

    def receive(self) -> tuple[Stat, bytes] | None:
        """None until the whole reply is here. Raises OSError if it is anything unusual."""
        self._deadline = time.monotonic() + self._attempt.timeout
        try:
            reply = self._sent.receive()
            if reply and len(reply[1]) != min(reply[0].size, self._length):
                raise OSError("The reply has another length than was asked for")
        except OSError as error:
            self._fail(error)
            raise
        if reply is not None:
            self._failure = None
            self._metrics.bytes_fetched += len(reply[1])
            self._record(self._request, len(reply[1]))
            if self._watch is not None:
                self._watch.succeeded(0)
        return reply

    @property
    def is_hedged(self) -> bool:
        """Whether the watchdog has found this read late, so that it should be sent again."""
        return self._attempt.interrupted

    def has_stalled(self, now: float) -> bool:
        if now > self._deadline:
            self._fail(TimeoutError("The store stopped answering"))
        return now > self._deadline

    def close(self) -> None:
        if self._watch is not None:
            self._watch.stop()
        self._attempt.end(self._failure)
        with contextlib.suppress(Exception):  # A plugin's fault must not strand the other reads.
            self._sent.close()
        self._limit.release(id(self._request))

    def _fail(self, error: OSError) -> None:
        self._failure = type(error)
        if is_throttled(error):
            self._throttle.refused(self._request.path)
        note_retry(self._metrics, self._request, error)
