"""Speed targets, judged on the medians of one run."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.samples import Sample, summarize
from benchmarks.units import format_metric
from benchmarks.venue import Venue

Samples = Mapping[str, Sequence[Sample]]

# How far apart two medians of three can be on a shared machine.
_NOISE = 1.25


class Status(enum.StrEnum):
    MET = "met"
    MISSED = "MISSED"
    NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Verdict:
    target: str
    status: Status
    ratio: float | None = None
    detail: str = ""
    close_call: tuple[str, ...] = ()
    """The two contenders, if their ratio is so near the target that noise could decide it."""


@dataclass(frozen=True)
class Faster:
    """The subject is at least `factor` times as fast as the fastest of `peers` that ran."""

    factor: float
    peers: Sequence[str]
    subject: str = "tffs"

    def judge(self, samples: Samples, venue: Venue) -> Verdict:
        target = f"{self.subject} at least {self.factor:g}x as fast as {_describe(self.peers)}"
        if (race := _race(samples, self.subject, self.peers)) is None:
            return Verdict(target, Status.NOT_MEASURED)
        own_seconds, peer_seconds, peer = race
        ratio = peer_seconds / own_seconds
        detail = f"{ratio:.2f}x as fast as {peer}"
        close_call = (self.subject, peer) if _is_near(ratio, self.factor) else ()
        return Verdict(target, _status(ratio >= self.factor), ratio, detail, close_call)


@dataclass(frozen=True)
class Within:
    """The subject takes at most `factor` times the time of the fastest of `peers` that ran."""

    factor: float
    peers: Sequence[str]
    subject: str = "tffs"

    def judge(self, samples: Samples, venue: Venue) -> Verdict:
        bound = "no slower than" if self.factor == 1 else f"within {self.factor:g}x of"
        target = f"{self.subject} {bound} {_describe(self.peers)}"
        if (race := _race(samples, self.subject, self.peers)) is None:
            return Verdict(target, Status.NOT_MEASURED)
        own_seconds, peer_seconds, peer = race
        ratio = own_seconds / peer_seconds
        detail = f"{ratio:.2f}x the time of {peer}"
        close_call = (self.subject, peer) if _is_near(ratio, self.factor) else ()
        return Verdict(target, _status(ratio <= self.factor), ratio, detail, close_call)


@dataclass(frozen=True)
class AtMost:
    """A field of Sample stays within a limit, which may depend on the venue's data."""

    metric: str
    limit: float | Callable[[Venue], float]
    description: str
    subject: str = "tffs"

    def judge(self, samples: Samples, venue: Venue) -> Verdict:
        target = f"{self.subject} {self.description}"
        if (summary := summarize(samples.get(self.subject, ()), self.metric)) is None:
            return Verdict(target, Status.NOT_MEASURED)
        limit = self.limit(venue) if callable(self.limit) else self.limit
        shown = [format_metric(self.metric, value) for value in (summary.median, limit)]
        ratio = summary.median / limit if limit else None
        return Verdict(target, _status(summary.median <= limit), ratio, " against ".join(shown))


Target = Faster | Within | AtMost


def _race(samples: Samples, subject: str, peers: Sequence[str]) -> tuple[float, float, str] | None:
    """The subject's median time, then the fastest peer's time and name."""
    medians = {
        name: summary.median
        for name in (subject, *peers)
        if (summary := summarize(samples.get(name, ()), "seconds"))
    }
    own_seconds = medians.pop(subject, None)
    if own_seconds is None or not medians:
        return None
    fastest = min(medians, key=medians.__getitem__)
    return own_seconds, medians[fastest], fastest


def _is_near(ratio: float, factor: float) -> bool:
    return 1 / _NOISE < ratio / factor < _NOISE


def _describe(peers: Sequence[str]) -> str:
    return peers[0] if len(peers) == 1 else f"the fastest of {', '.join(peers)}"


def _status(is_met: bool) -> Status:
    return Status.MET if is_met else Status.MISSED
