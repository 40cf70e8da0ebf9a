"""The one place that every request to a store passes."""

import copy
import logging
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from tffs._interpreter.forks import repair_after_fork
from tffs._interpreter.signals import raised_by_handler
from tffs.core.runtime import Metrics, log
from tffs.core.store.attempts import Request, Try, note_retry
from tffs.core.store.connections import ConnectionLimit
from tffs.core.store.controller import Controller
from tffs.core.store.hedging import Race
from tffs.core.store.polling import PolledRead
from tffs.core.store.retries import Backoff, Outages, RetryPolicy, Throttle
from tffs.core.store.stragglers import HedgePolicy, Watch, Watchdog
from tffs.errors import remove_secrets
from tffs.plugin import SentRead
from tffs.plugin.attempts import is_throttled, is_transient, running

Result = TypeVar("Result")


class Requests:
    """Limits, retries, hedges, counts and logs the requests to one store."""

    def __init__(
        self,
        metrics: Metrics,
        policy: RetryPolicy,
        hedging: HedgePolicy | None,
        controller: Controller,
        *,
        on_limit: Callable[[int], None] = lambda limit: None,
        retry_time: float,
    ) -> None:
        self.metrics = metrics
        self.connections = ConnectionLimit(controller.limit)
        self.controller = controller
        self._on_limit = on_limit
        self._policy = policy
        self._throttle = Throttle(controller.refused)
        self.outages = Outages(retry_time, policy.clock)
        self._watchdog = None if hedging is None else Watchdog(hedging, self._throttle, metrics)
        repair_after_fork(self)

    def with_few_tries(self) -> "Requests":
        """A view that shares the connections, and gives up on a fault after a few quick tries."""
        view = copy.copy(self)
        view._policy = self._policy.with_few_tries()
        return view

    def send(self, request: Request, call: Callable[..., Result], *args: object) -> Result:
        """Call a plugin's operation until it succeeds, or is given up.

        A "read" keeps its connection for the body, so its caller must `connections.release()`,
        and `record` the bytes that came.
        """
        return self.metrics.waiting_for(self._send, request, partial(call, *args))

    def send_polled(
        self, request: Request, send: Callable[[], SentRead | None]
    ) -> PolledRead | None:
        """Make one try that does not wait for its reply. None if it cannot be made at once."""
        if self._throttle.pause or not self.connections.try_acquire(id(request)):
            return None
        attempt = Try(
            request, self._policy.first_timeout, is_logged=log.isEnabledFor(logging.DEBUG)
        )
        read, request.sent_at = None, self.controller.clock()
        try:
            running.attempt = attempt
            if (sent := send()) is not None:
                self.metrics.requests[request.operation] += 1
                limit, throttle, watchdog = self.connections, self._throttle, self._watchdog
                read = PolledRead(
                    sent, request, attempt, limit, throttle, watchdog, self.metrics, self.record
                )
        finally:
            running.attempt = None
            if read is None:
                self.connections.release(id(request))
        return read

    def record(self, request: Request, size: int) -> None:
        """Tell the controller of a request that has moved `size` bytes, and is still in flight."""
        if self.controller.record(request, size, self.connections.in_flight):
            self._apply_limit()

    def watch_body(self, request: Request, abandon: Callable[[], object]) -> Watch | None:
        """A way to have `abandon` called when a body crawls, if the request may be hedged."""
        if self._watchdog is None or not request.may_hedge:
            return None
        return Watch(self._watchdog, request, "body", abandon)

    def wait_to_retry(self, request: Request, error: OSError) -> None:
        """Return when it is time for the next try, or raise `error` if there is to be none."""
        if request.tasks is not None:
            request.tasks.check()
        # The plugin may have taken a signal handler's error for the network's.
        if is_transient(error) and (interruption := raised_by_handler(error)):
            raise interruption
        remove_secrets(error, request.path)
        if not is_transient(error):
            try:
                raise error
            finally:
                del error  # A cycle would keep each caller's variables, and so its unclosed files.
        backoff = request.backoff = request.backoff or Backoff(self._policy)
        backoff.note(error)
        may_wait = request.waits_out_outages and self._policy.waits_out_outages
        if backoff.is_exhausted and not (
            may_wait and self.outages.waits_for(request.path, backoff, error)
        ):
            error.add_note(f"Gave up after {backoff.failures} tries.")
            raise error
        note_retry(self.metrics, request, error)
        backoff.wait()

    def _send(self, request: Request, call: Callable[[], Result]) -> Result:
        while True:
            if self._throttle.pause:
                self._policy.pause(self._throttle.pause)
            keeps_connection = False
            try:
                try:
                    self.connections.acquire()
                    request.sent_at = self.controller.clock()
                    result = self._try_with_hedges(request, call)
                    keeps_connection = request.operation == "read"
                    if request.count and request.size is not None:
                        self.record(request, request.size)
                    return result
                finally:
                    if not keeps_connection:
                        self.connections.release()
            except OSError as error:
                self.wait_to_retry(request, error)

    def _try_with_hedges(self, request: Request, call: Callable[[], Result]) -> Result:
        timeout = request.backoff.timeout if request.backoff else self._policy.first_timeout
        new_try = partial(Try, request, timeout, is_logged=log.isEnabledFor(logging.DEBUG))
        if self._watchdog is None or not request.may_hedge:
            return self._try(request, call, new_try())
        race = Race(partial(self._try, request, call), new_try, self.connections)
        return race.run(request, self._watchdog)

    def _try(self, request: Request, call: Callable[[], Result], attempt: Try) -> Result:
        if request.tasks is not None:
            request.tasks.check()
        outer, failure = running.attempt, None
        try:
            running.attempt = attempt
            result = call()
        except BaseException as error:
            failure = type(error)
            if is_throttled(error):
                self._throttle.refused(request.path)
            raise
        finally:
            running.attempt = outer
            attempt.end(failure)
            if count := attempt.requests or request.count:
                self.metrics.requests[request.operation] += count
                if failure in (None, FileNotFoundError):
                    self.outages.answered(request.path)
        if count:  # A call that only prepares says nothing about the store.
            self._throttle.succeeded(request.path)
        return result

    def _apply_limit(self) -> None:
        self.connections.resize(self.controller.limit)
        self._on_limit(self.controller.limit)

    def _after_fork(self) -> None:
        """Each of many workers would otherwise start with buffers for the whole link."""
        limit = self.controller.limit
        self.controller.reset()
        if self.controller.limit != limit:
            self._apply_limit()
