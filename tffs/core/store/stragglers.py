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
from typing import NamedTuple

from tffs._interpreter.forks import repair_after_fork
from tffs.core.runtime import Metrics, log
from tffs.core.store.attempts import Request
from tffs.core.store.retries import Throttle

# Enough for a stable 90th percentile, and few enough that one wave of requests replaces half.
_SAMPLES = 64

# The time of a shorter transfer says more about latency than about speed.
_LEAST_SAMPLED_BYTES = 256 << 10

# The first body from a store is late if it moves at less than this. Nothing else is known yet.
_FIRST_SECONDS_PER_BYTE = 1 / (1 << 20)


class HedgePolicy(NamedTuple):
    median_factor: float = 3.0  # Late is this many times the median,
    tail_factor: float = 1.5  # and this many times the 90th percentile.
    shortest_wait: float = 0.05  # A scheduler can add this much to any request.
    first_wait: float = 1.0  # Until a request of the phase has ended.
    burst: float = 16.0  # The budget holds this many repeats,
    per_request: float = 0.05  # and gains this many with each request,
    per_second: float = 2.0  # and this many with time.
    tick: float = 0.015  # How often the watchdog looks when a request is nearly late.
    clock: Callable[[], float] = time.monotonic


class _Sample:
    """One request's time and bytes so far. A body counts once, however many steps it takes."""

    concurrency = 0
    seconds = 0.0
    size = 0


class _Baseline:
    """Recent requests, and the limit above which one is late: in seconds, or seconds a byte."""

    def __init__(self, first_limit: float) -> None:
        self.samples: deque[_Sample] = deque(maxlen=_SAMPLES)
        self.count = 0
        self.limit = first_limit
        self.slack = first_limit  # The time allowed for a transfer's first byte.

    def update(self, policy: HedgePolicy, running: int, least: float = 0.0) -> None:
        if not (samples := self.samples.copy()):
            return
        times = sorted(sample.seconds / (sample.size or 1) for sample in samples)
        median, tail = times[len(times) // 2], times[len(times) * 9 // 10]
        concurrency = sorted(sample.concurrency for sample in samples)[len(samples) // 2]
        self.slack = max(times[0] * policy.median_factor, median * policy.tail_factor, least)
        if samples[0].size and running * 4 <= concurrency:
            # The last few transfers no longer compete for the link or the CPU, so get less slack.
            self.limit = median * policy.tail_factor
        else:
            self.limit = max(median * policy.median_factor, tail * policy.tail_factor, least)


class _BucketBaselines:
    """What is usual for one bucket or host."""

    def __init__(self, policy: HedgePolicy) -> None:
        self.seconds = {"reply": _Baseline(policy.first_wait), "list": _Baseline(math.inf)}
        self.seconds_per_byte = {
            "body": _Baseline(_FIRST_SECONDS_PER_BYTE),
            "write": _Baseline(math.inf),
        }


class Watchdog:
    """One store's watches, and a thread that runs while there are any. Needs no lock."""

    _is_running: bool

    def __init__(self, policy: HedgePolicy, throttle: Throttle, metrics: Metrics) -> None:
        self.policy = policy
        self.budget = policy.burst
        self._throttle = throttle
        self._metrics = metrics
        self._buckets: dict[str, _BucketBaselines] = {}
        self._looked_at = policy.clock()
        self._after_fork()
        repair_after_fork(self)

    def baselines_of(self, name: str) -> _BucketBaselines:
        return self._buckets.get(name) or self._buckets.setdefault(
            name, _BucketBaselines(self.policy)
        )

    def add(self, watch: "Watch") -> None:
        self.watches[watch] = None
        if not self._is_running:
            self._is_running = True
            try:
                _thread.start_new_thread(self._run, ())  # `threading` would wait for it to start.
            except RuntimeError:
                self._is_running = False

    def _run(self) -> None:
        policy = self.policy
        pause = policy.shortest_wait
        while True:
            asleep_at = time.monotonic()
            time.sleep(pause)
            if self.watches:
                lateness = self._look(overslept=time.monotonic() - asleep_at - pause)
                # Waking takes the GIL, so it is frequent only while something is nearly late.
                pause = policy.tick if lateness > 0.5 else policy.shortest_wait
                continue
            self._is_running = False
            if not self.watches or self._is_running:  # A watch may have come just now.
                return
            self._is_running = True

    def _look(self, overslept: float) -> float:
        """Repeat the late requests. Returns the greatest lateness."""
        policy, now = self.policy, self.policy.clock()
        earned, self._looked_at = (now - self._looked_at) * policy.per_second, now
        self.budget = min(self.budget + earned, policy.burst)
        watches = list(self.watches)
        for baseline in {watch.seconds for watch in watches}:
            baseline.update(policy, len(watches), policy.shortest_wait)
        for baseline in {watch.seconds_per_byte for watch in watches}:
            baseline.update(policy, len(watches))
        if overslept > policy.tick:  # This process was held up, which is not the store's doing.
            for watch in watches:
                watch.started += overslept
        # Interrupting a request can raise SIGPIPE, which Python ignores unless told otherwise.
        if self._throttle.pause or signal.getsignal(signal.SIGPIPE) is signal.SIG_DFL:
            return 0.0
        ratios = {watch: watch.lateness(now) for watch in watches}
        late = [(watch, ratio) for watch, ratio in ratios.items() if ratio > 1]
        for watch, ratio in late:
            # Many late requests suggest a slow link, so raise the threshold, unless even more
            # requests have overtaken this one.
            if len(late) <= max(2 * ratio, watch.overtaken_by / 2) and self.budget >= 1:
                self.budget -= 1
                self._metrics.hedges += 1
                watch.repeat(now)
        return max(ratios.values(), default=0.0)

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
        bucket = watchdog.baselines_of(request.bucket)
        self.seconds = bucket.seconds["list" if phase == "list" else "reply"]
        self.seconds_per_byte = bucket.seconds_per_byte["write" if phase == "write" else "body"]
        self.started = self._step_started = self._behind = 0.0
        self._baseline = self.seconds if phase in ("reply", "list") else self.seconds_per_byte
        self._count_before = 0
        self._watchdog = watchdog
        self._request = request
        self._phase = phase
        self._repeat = repeat
        self._repeats = self._size = 0
        self._sample = _Sample()

    def start(self, size: int) -> None:
        """Begin a step that moves at most `size` bytes."""
        watchdog = self._watchdog
        self._step_started = watchdog.policy.clock()
        self._size, self.started = size, self._step_started - self._behind
        if not self._behind:
            self._count_before = self._baseline.count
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
        sample = self._sample
        sample.seconds, sample.size = sample.seconds + seconds, sample.size + size
        if not sample.concurrency and (not size or sample.size >= _LEAST_SAMPLED_BYTES):
            sample.concurrency = len(watchdog.watches) or 1
            self._baseline.samples.append(sample)
            self._baseline.count += 1

    def stop(self) -> None:
        self._watchdog.watches.pop(self, None)

    def reset(self) -> None:
        """The rest of the body comes on another connection, which starts with no delay owed."""
        self._behind, self._sample = 0.0, _Sample()

    @property
    def overtaken_by(self) -> int:
        """How many requests of this phase have made headway since this step fell behind."""
        return self._baseline.count - self._count_before

    def lateness(self, now: float) -> float:
        """The time that this step has taken, as a multiple of the time that it is allowed."""
        if self._request.upload is not None and not self._request.upload.may_hedge:
            return 0.0
        if self._size:
            allowed = self.seconds.slack + self._size * self.seconds_per_byte.limit
        else:
            allowed = self.seconds.limit
        return (now - self.started) / allowed / 2.0**self._repeats

    def repeat(self, now: float) -> None:
        self._repeats += 1
        message = "hedge %s %s: its %s is late after %.0f ms"
        waited = (now - self.started) * 1000
        log.debug(message, self._request, self._request.path, self._phase, waited)
        with contextlib.suppress(Exception):  # A plugin's fault must not end the watchdog.
            self._repeat()
