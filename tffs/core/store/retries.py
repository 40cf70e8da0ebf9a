"""When to try again, and how long to wait."""

import math
import random
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from tffs.core.runtime import log
from tffs.plugin.attempts import is_throttled

# Not the `random` module's own generator: users seed that, and forked workers would be in step.
_jitter = random.SystemRandom()

# In these schemes each host is a server of its own. Any other scheme is taken for one server.
_HOST = re.compile(r"(https?|s?ftp|ssh)://[^/]*")


class RetryPolicy(NamedTuple):
    tries: int = 8  # With the waits below, about 7 s: enough for a server to restart.
    throttled_tries: int = 16  # S3 takes tens of seconds to scale up a prefix.
    first_wait: float = 0.075
    longest_wait: float = 5.0
    first_timeout: float = 5.0  # Doubles after each stall.
    longest_timeout: float = 30.0
    deadline: float = 90.0  # The tries above end this long after the first failure.
    waits_out_outages: bool = True  # Whether `retry_time` applies once the tries are used up.
    sleep: Callable[[float], None] = time.sleep
    clock: Callable[[], float] = time.monotonic

    def with_few_tries(self) -> "RetryPolicy":
        """Gives up within a second on a store that refuses, and in 10 s on one that is silent."""
        return self._replace(
            tries=3,
            throttled_tries=3,
            longest_timeout=self.first_timeout,
            deadline=2.0,
            waits_out_outages=False,
        )

    def pause(self, seconds: float) -> None:
        self.sleep(seconds * _jitter.uniform(0.5, 1.0))


class Throttle:
    """A pause before every request to one store, which grows while the store is throttling.

    The two factors balance when about one request in five is refused. A path counts once until it
    has been served, so one that is always refused slows only its own requests.
    """

    _LEAST, _MOST = 0.005, 2.0
    _MOST_PATHS = 10_000

    def __init__(self, on_refusal: Callable[[], None] = lambda: None) -> None:
        self.pause = 0.0
        self._on_refusal = on_refusal
        self._refused: set[str] = set()

    def refused(self, path: str) -> None:
        if path not in self._refused:
            if len(self._refused) >= self._MOST_PATHS:
                self._refused.clear()
            self._refused.add(path)
            self._on_refusal()
            self.pause = min(max(self.pause * 1.5, self._LEAST), self._MOST)

    def succeeded(self, path: str) -> None:
        self._refused.discard(path)
        self.pause = self.pause * 0.9 if self.pause > self._LEAST else 0.0


class Backoff:
    """The failures in a row of one operation."""

    def __init__(self, policy: RetryPolicy) -> None:
        self._policy = policy
        self._tries = policy.tries
        self.failures = 0
        self.since = policy.clock()
        self.timeout = policy.first_timeout

    def note(self, error: OSError) -> None:
        self.failures += 1
        if is_throttled(error):
            self._tries = self._policy.throttled_tries  # Also if other errors come in between.
        if isinstance(error, TimeoutError):
            self.timeout = min(self.timeout * 2, self._policy.longest_timeout)

    def progressed(self) -> None:
        """Start the count again: a transfer that keeps moving may take as long as it needs."""
        self.failures, self.since = 0, self._policy.clock()

    @property
    def elapsed(self) -> float:
        return self._policy.clock() - self.since

    @property
    def is_exhausted(self) -> bool:
        return self.failures >= self._tries or self.elapsed > self._policy.deadline

    def wait(self) -> None:
        policy, doublings = self._policy, min(self.failures - 1, 32)
        policy.pause(min(policy.first_wait * 2**doublings, policy.longest_wait))


class Outages:
    """Tells a store that has gone away, which is waited for, from one that was never there."""

    def __init__(self, retry_time: float, clock: Callable[[], float]) -> None:
        self._retry_time = retry_time
        self._clock = clock
        self._servers: set[str] = set()
        self._warned_at = -math.inf
        self._is_away = False

    def answered(self, path: str) -> None:
        self._servers.add(_server_of(path))
        self._is_away = False

    def has_answered(self, path: str) -> bool:
        return _server_of(path) in self._servers

    def waits_for(self, path: str, backoff: Backoff, error: OSError) -> bool:
        """Whether an operation that has used up its tries goes on. Warns once for each outage."""
        is_credentials = isinstance(error, PermissionError)  # Waiting does not renew them.
        if is_credentials or not self.has_answered(path):
            return False
        if backoff.elapsed >= self._retry_time:
            return False
        if not self._is_away and backoff.since > self._warned_at:
            self._is_away = True
            self._warned_at = self._clock()
            message = "The store of %s is unavailable (%s). Trying again for up to %g s"
            log.warning(message, path, error.strerror or error, self._retry_time)
        return True


def _server_of(path: str) -> str:
    host = _HOST.match(path)
    return host[0] if host else ""


def cause_of(error: OSError) -> str:
    """The key under which `metrics()` counts a retry."""
    if is_throttled(error):
        return "throttled"
    if isinstance(error, TimeoutError):
        return "timeout"
    return "connection" if isinstance(error, ConnectionError) else "reply"
