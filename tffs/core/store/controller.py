"""Finds how many requests in flight a store's link rewards.

Throughput is the requests in flight over the time that each takes. So it grows with the limit for
as long as requests take no longer than they did with fewer. The controller measures that slowdown
in rounds, from medians, which neither stragglers nor an idle caller can move.

The best pace on record goes stale when the link changes, and a client that came to a full link
never saw a good one. So at regular times a client halves its limit, and measures afresh. The
processes of a machine share the clock, and so all do that together.
"""

import math
from collections import deque
from collections.abc import Callable

from tffs.core.store.attempts import Request

_LEAST_CONNECTIONS = 8

# A round has this many requests and this much time under load, and is judged by its last samples.
_ROUND_REQUESTS = 16
_ROUND_SECONDS = 0.5
_SAMPLES = 256

# A request's pace is its seconds for each unit of work: one unit for the round trip, and one for
# as many bytes as a connection to S3 moves in that time.
_UNIT_BYTES = 2 << 20
_QUICK_PACE = 0.25  # Up to here, the usual limit is not cut for small requests.
_SLOW_PACE = 1.0  # Nor up to here for large ones. A slower first round suggests a thin link.
_SLOWEST_PACE = 2.0  # Growth that gains nothing stays below this, far from any timeout.

# The limit grows in leaps until two rounds show this slowdown.
_SLOWED = 1.25

# A round with a greater share of refusals halves the limit. S3 refuses a few at any rate.
_THROTTLED_SHARE = 0.02

# On a simulated link of 100 Gb/s, measuring afresh this often costs 3% of the throughput.
_REMEASURE_SECONDS = 30.0
# The limit needs time to recover, so that period doubles until it is this many requests long.
_RECOVERY_REQUESTS = 16

_Kind = tuple[str, str, int]
"""Requests whose paces compare: the same bucket and operation, and about the same size."""

_SMALL_CLASS, _LARGE_CLASS = 6, 10  # Sizes are told apart in powers of 4, from 4 KiB to 1 MiB.


class _Round:
    def __init__(self, started: float) -> None:
        self.started = started
        self.samples: deque[tuple[str, str, int, float]] = deque(maxlen=_SAMPLES)
        self.requests = self.refusals = self.most_in_flight = 0
        self.request_seconds = 0.0


class Controller:
    """Moves `limit` from `usual`, up to `most`. It needs no lock: a lost sample does no harm."""

    def __init__(self, usual: int, most: int, clock: Callable[[], float]) -> None:
        self.clock = clock
        self._usual = usual
        self._most = most
        self.reset()

    def reset(self) -> None:
        self.limit = self._usual
        self._round = _Round(self.clock())
        self._best_paces: dict[_Kind, float] = {}
        self._settled: set[_Kind] = set()  # The kinds for which the limit has stopped leaping.
        self._remeasure_at = math.inf  # It is due only while the limit is in use and settled.
        self._is_slowed = False

    @property
    def for_one_transfer(self) -> int:
        """Half of the limit, which leaves room for others, or more of a user's low one."""
        return self.limit * max(min(self._usual, 32), self._usual // 2) // self._usual

    def refused(self) -> None:
        self._round.refusals += 1

    def record(self, request: Request, size: int, in_flight: int) -> bool:
        """Note that a request has moved `size` bytes. Returns whether the limit may have moved."""
        current, sent_at, now = self._round, request.sent_at, self.clock()
        if sent_at < current.started:  # It ran under an earlier limit.
            return False
        if sent_at < self._remeasure_at <= now:
            self._remeasure_at, self._best_paces = math.inf, {}
            self._round = _Round(now)
            self._move_to(self.limit / 2)
            return True
        current.samples.append((request.bucket, request.operation, size, now - sent_at))
        current.requests += 1
        current.request_seconds += now - sent_at
        most = current.most_in_flight = max(current.most_in_flight, in_flight)
        if current.request_seconds < _ROUND_SECONDS * most:
            return False
        if current.requests < max(_ROUND_REQUESTS, most * 3 // 4):
            return False
        following = _Round(now)
        if self._round is not current:  # No call comes between this test and the change.
            return False
        self._round = following
        self._move_to(self._next_limit(current))
        return True

    def _move_to(self, limit: float) -> None:
        self.limit = min(max(math.ceil(limit), _LEAST_CONNECTIONS), self._most)

    def _next_limit(self, ended: _Round) -> float:
        limit, best_paces = self.limit, self._best_paces
        used = min(limit, 2 * ended.most_in_flight)  # One transfer takes half of the limit.
        due, self._remeasure_at = self._remeasure_at, math.inf
        if ended.refusals > ended.requests * _THROTTLED_SHARE:
            return used / 2
        kind, pace, seconds = _typical(ended)
        if kind in self._settled and kind not in best_paces:
            best_paces[kind] = pace
            return limit  # Measuring afresh takes a second round, as other clients' requests drain.
        slowdown = max(pace / best_paces.get(kind, _SLOW_PACE), 1.0)
        best_paces[kind] = min(pace, best_paces.get(kind, pace))
        if used < limit / 4:  # The caller sets the pace of its requests, and the limit does not.
            return limit
        was_slowed, self._is_slowed = self._is_slowed, slowdown > _SLOWED
        if self._is_slowed and not was_slowed and pace < _SLOW_PACE:
            self._remeasure_at = due
            return limit  # A wave of requests that all began together slows one round.
        if self._is_slowed or self._usual < limit == self._most:
            self._settled.add(kind)
        if kind in self._settled:
            # This is what the link rewards, and a margin. The margin is relatively larger for a
            # low limit, so clients that share a link tend towards equal shares.
            wanted = (limit + 4 * math.sqrt(limit)) / slowdown
            self._remeasure_at = _next_remeasure(self.clock(), seconds)
        else:
            wanted = limit * _SLOWEST_PACE / pace
        # New connections cost CPU, which only long requests repay at once.
        highest = max(used * (1 + 4 * seconds), limit)
        # Every client of a link sees this pace, so none can push another far below its share.
        harmless = _SLOW_PACE if kind[2] == _LARGE_CLASS else _QUICK_PACE
        lowest = min(self._usual * harmless / pace, limit * 2, self._usual)
        return max(min(wanted, highest), lowest)


def _next_remeasure(now: float, request_seconds: float) -> float:
    """Clients on one link see requests take about as long, so they choose the same time."""
    period = _REMEASURE_SECONDS
    while period < request_seconds * _RECOVERY_REQUESTS:
        period *= 2
    return now - now % period + period


def _typical(ended: _Round) -> tuple[_Kind, float, float]:
    """A round's commonest kind of request, and the median pace and seconds of those."""
    by_kind: dict[_Kind, list[tuple[float, float]]] = {}
    for bucket, operation, size, seconds in ended.samples.copy():
        size_class = min(max((size.bit_length() - 1) // 2, _SMALL_CLASS), _LARGE_CLASS)
        kind = bucket, operation, size_class
        by_kind.setdefault(kind, []).append((seconds / (1 + size / _UNIT_BYTES), seconds))
    kind = max(by_kind, key=lambda each: len(by_kind[each]))
    pace, seconds = sorted(by_kind[kind])[len(by_kind[kind]) // 2]
    return kind, max(pace, 1e-6), seconds
