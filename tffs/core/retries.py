"""When to try again, and how long to wait."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from tffs.core.cancellation import Scope
from tffs.core.metrics import Counters
from tffs.plugin.attempts import Attempt, is_throttled, is_transient, running

Result = TypeVar("Result")

# Not the `random` module's own generator: users seed that, and forked workers would be in step.
_jitter = random.SystemRandom()


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    tries: int = 8  # With the waits below, about 7 s: enough for a server to restart.
    throttled_tries: int = 16  # S3 takes tens of seconds to scale up a prefix.
    first_wait: float = 0.075
    longest_wait: float = 5.0
    first_timeout: float = 5.0  # Doubles after each stall.
    longest_timeout: float = 30.0
    deadline: float = 90.0  # No try starts later than this after the first failure.
    sleep: Callable[[float], None] = time.sleep
    clock: Callable[[], float] = time.monotonic


class Pacer:
    """A pause before every request to one store, which grows while the store is throttling.

    The two factors balance when about one request in five is refused.
    """

    _LEAST, _MOST = 0.005, 2.0

    def __init__(self) -> None:
        self.pause = 0.0

    def throttled(self) -> None:
        self.pause = min(max(self.pause * 1.5, self._LEAST), self._MOST)

    def succeeded(self) -> None:
        self.pause = self.pause * 0.9 if self.pause > self._LEAST else 0.0


class Retrier:
    """The tries of one operation."""

    __slots__ = (
        "_counters",
        "_failures",
        "_pacer",
        "_policy",
        "_scope",
        "_since",
        "_timeout",
        "_tries",
    )

    def __init__(
        self, policy: RetryPolicy, pacer: Pacer, counters: Counters, scope: Scope | None
    ) -> None:
        self._policy = policy
        self._pacer = pacer
        self._counters = counters
        self._scope = scope
        self._timeout = policy.first_timeout
        self._tries = policy.tries
        self._failures = 0
        self._since = 0.0

    def call(self, operation: Callable[..., Result], *args: object, requests: int = 1) -> Result:
        """Run a plugin operation, which counts as `requests` unless the plugin reports more."""
        while True:
            if self._pacer.pause:
                self._policy.sleep(self._pacer.pause * _jitter.uniform(0.5, 1.0))
            if self._scope is not None:
                self._scope.check()
            outer = running.attempt
            attempt = running.attempt = Attempt(self._timeout)
            try:
                result = operation(*args)
            except OSError as error:
                self.failed(error)
            else:
                if self._pacer.pause:
                    self._pacer.succeeded()
                return result
            finally:
                running.attempt = outer
                self._counters.requests += attempt.requests or requests

    def failed(self, error: OSError) -> None:
        """Wait for the next try, or raise `error` if there is to be none."""
        if self._scope is not None:
            self._scope.check()
        if not is_transient(error):
            raise error
        policy = self._policy
        if not self._failures:
            self._since = policy.clock()
        self._failures += 1
        if is_throttled(error):
            self._pacer.throttled()
            self._tries = policy.throttled_tries  # Also if other errors come in between.
        if isinstance(error, TimeoutError):
            self._timeout = min(self._timeout * 2, policy.longest_timeout)
        if self._failures >= self._tries or policy.clock() - self._since > policy.deadline:
            error.add_note(f"Gave up after {self._failures} tries.")
            raise error
        wait = min(policy.first_wait * 2 ** (self._failures - 1), policy.longest_wait)
        self._counters.retries += 1
        policy.sleep(wait * _jitter.uniform(0.5, 1.0))

    def progressed(self) -> None:
        """Start the count again: a transfer that keeps moving may take as long as it needs."""
        self._failures = 0
