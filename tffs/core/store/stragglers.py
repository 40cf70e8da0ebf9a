"""Learns how long a store's requests usually take, and notices those that take far longer.

A request is late once it has taken several times as long as recent ones of its phase. It is then
repeated, and again each time that its wait has doubled, unless:

- the store is throttling;
- most other requests are late too, so that the link is slow and not one connection;
- the budget of repeats is spent.
"""

import _thread
import contextlib
import math
import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from tffs._forks import repair_after_fork
from tffs.core.runtime import Metrics, log
from tffs.core.store.attempts import Request
from tffs.core.store.retries import Throttle

# Enough for a stable 90th percentile, and few enough that one wave of requests replaces half.
_SAMPLES = 64

# The time of a shorter transfer says more about latency than about speed.
_LEAST_SAMPLED_BYTES = 256 << 10

# The first body from a store is late if it moves at less than this. Nothing else is known yet.
_FIRST_SECONDS_PER_BYTE = 1 / (1 << 20)


@dataclass(frozen=True, slots=True)
class HedgePolicy:
    median_factor: float = 3.0  # Late is this many times the median,
    tail_factor: float = 1.5  # and this many times the 90th percentile.
    shortest_wait: float = 0.05  # A scheduler can add this much to any request.
    first_wait: float = 1.0  # Until a request of the phase has ended.
    burst: float = 16.0  # The budget holds this many repeats,
    per_request: float = 0.05  # and gains this many with each request,
    per_second: float = 2.0  # and this many with time.
    tick: float = 0.01  # How often the watchdog looks.
    clock: Callable[[], float] = time.monotonic


class _Usual:
    """Recent durations, and the limit above which one is late."""

    def __init__(self, first_limit: float) -> None:
        self.samples: deque[float] = deque(maxlen=_SAMPLES)
        self.limit = first_limit

    def update(self, policy: HedgePolicy, least: float = 0.0) -> None:
        if ordered := sorted(self.samples.copy()):
            median, tail = ordered[len(ordered) // 2], ordered[len(ordered) * 9 // 10]
            self.limit = max(median * policy.median_factor, tail * policy.tail_factor, least)


class _Bucket:
    """What is usual for one bucket or host, which may be farther away than the store's others."""

    def __init__(self, policy: HedgePolicy) -> None:
        self.seconds = {"reply": _Usual(policy.first_wait), "list": _Usual(math.inf)}
        self.seconds_per_byte = {"body": _Usual(_FIRST_SECONDS_PER_BYTE), "write": _Usual(math.inf)}


class Watchdog:
    """One store's watches, and a thread that runs while there are any. Needs no lock."""

    _is_running: bool

    def __init__(self, policy: HedgePolicy, throttle: Throttle, metrics: Metrics) -> None:
        self.policy = policy
        self.on_time = 0  # How many steps have ended on time.
        self.budget = policy.burst
        self._throttle = throttle
        self._metrics = metrics
        self._buckets: dict[str, _Bucket] = {}
        self._looked_at = policy.clock()
        self._after_fork()
        repair_after_fork(self)

    def bucket_of(self, path: str) -> _Bucket:
        name = path.partition("://")[2].partition("/")[0]
        return self._buckets.get(name) or self._buckets.setdefault(name, _Bucket(self.policy))

    def add(self, watch: "Watch") -> None:
        self.watches[watch] = None
        if not self._is_running:
            self._is_running = True
            try:
                _thread.start_new_thread(self._run, ())  # `threading` would wait for it to start.
            except RuntimeError:
                self._is_running = False

    def _run(self) -> None:
        tick = self.policy.tick
        while True:
            asleep_at = time.monotonic()
            time.sleep(tick)
            if self.watches:
                self._look(overslept=time.monotonic() - asleep_at - tick)
                continue
            self._is_running = False
            if not self.watches or self._is_running:  # A watch may have come just now.
                return
            self._is_running = True

    def _look(self, overslept: float) -> None:
        policy, now = self.policy, self.policy.clock()
        earned, self._looked_at = (now - self._looked_at) * policy.per_second, now
        self.budget = min(self.budget + earned, policy.burst)
        watches = list(self.watches)
        for usual in {watch.seconds for watch in watches}:
            usual.update(policy, policy.shortest_wait)
        for usual in {watch.seconds_per_byte for watch in watches}:
            usual.update(policy)
        if overslept > policy.tick:  # This process was held up, which is not the store's doing.
            for watch in watches:
                watch.started += overslept
        # Interrupting a request can raise SIGPIPE, which Python ignores unless told otherwise.
        if self._throttle.pause or signal.getsignal(signal.SIGPIPE) is signal.SIG_DFL:
            return
        late = [watch for watch in watches if watch.is_late(now)]
        for watch in late:
            is_exception = len(late) <= max(self.on_time - watch.on_time_before, 2)
            if is_exception and self.budget >= 1:
                self.budget -= 1
                self._metrics.hedges += 1
                watch.repeat(now)

    def _after_fork(self) -> None:
        self.watches: dict[Watch, None] = {}
        self._is_running = False


class Watch:
    """Times one phase of a request: its "reply", its "body", a "list" or the "write" of a part.

    A body is timed in steps, and what it has fallen behind in one is carried into the next.
    """

    def __init__(
        self, watchdog: Watchdog, request: Request, phase: str, repeat: Callable[[], object]
    ) -> None:
        bucket = watchdog.bucket_of(request.path)
        self.seconds = bucket.seconds["list" if phase == "list" else "reply"]
        self.seconds_per_byte = bucket.seconds_per_byte["write" if phase == "write" else "body"]
        self.started = self._step_started = self._behind = 0.0
        self.on_time_before = 0
        self._watchdog = watchdog
        self._request = request
        self._phase = phase
        self._repeat = repeat
        self._repeats = self._size = 0
        self._unsampled = (0, 0.0)  # Bytes, and the seconds that they took.

    def start(self, size: int) -> None:
        """Begin a step that moves at most `size` bytes."""
        watchdog = self._watchdog
        self._step_started = watchdog.policy.clock()
        self._size, self.started = size, self._step_started - self._behind
        if not self._behind:
            self.on_time_before = watchdog.on_time
        watchdog.add(self)

    def succeeded(self, size: int) -> None:
        """The step has moved `size` bytes."""
        watchdog = self._watchdog
        now = watchdog.policy.clock()
        seconds = now - self._step_started
        if self._phase == "body":
            self._behind = max(now - self.started - size * self.seconds_per_byte.limit, 0.0)
        else:
            watchdog.budget += watchdog.policy.per_request
        watchdog.on_time += not self._behind
        if not size:
            self.seconds.samples.append(seconds)
            return
        size, seconds = self._unsampled = (self._unsampled[0] + size, self._unsampled[1] + seconds)
        if size >= _LEAST_SAMPLED_BYTES:
            self.seconds_per_byte.samples.append(seconds / size)
            self._unsampled = (0, 0.0)

    def stop(self) -> None:
        self._watchdog.watches.pop(self, None)

    def reset(self) -> None:
        """The rest of the body comes on another connection, which starts with no delay owed."""
        self._behind, self._unsampled = 0.0, (0, 0.0)

    def is_late(self, now: float) -> bool:
        if self._request.upload is not None and not self._request.upload.may_hedge:
            return False
        allowed = self.seconds.limit + (self._size and self._size * self.seconds_per_byte.limit)
        return bool(now - self.started > allowed * 2**self._repeats)

    def repeat(self, now: float) -> None:
        self._repeats += 1
        message = "hedge %s %s: its %s is late after %.0f ms"
        waited = (now - self.started) * 1000
        log.debug(message, self._request, self._request.path, self._phase, waited)
        with contextlib.suppress(Exception):  # A plugin's fault must not end the watchdog.
            self._repeat()
