"""Speed targets, judged on the medians of one run."""

import enum
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benchmarks.samples import Sample, Summary, summarize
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
    is_close_call: bool = False
    """Whether noise could decide on which side of the target the ratio falls."""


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
        own_time, peer_time, peer = race
        ratio = peer_time.median / own_time.median
        detail = f"{ratio:.2f}x as fast as {peer}"
        is_close = _is_close(peer_time, own_time, self.factor)
        return Verdict(target, _status(ratio >= self.factor), ratio, detail, is_close)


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
        own_time, peer_time, peer = race
        ratio = own_time.median / peer_time.median
        detail = f"{ratio:.2f}x the time of {peer}"
        is_close = _is_close(own_time, peer_time, self.factor)
        return Verdict(target, _status(ratio <= self.factor), ratio, detail, is_close)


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
        ratio, detail = summary.median / limit if limit else None, " against ".join(shown)
        return Verdict(target, _status(self.holds(summary.median, limit)), ratio, detail)

    def holds(self, value: float, limit: float) -> bool:
        return value <= limit


class AtLeast(AtMost):
    def holds(self, value: float, limit: float) -> bool:
        return value >= limit


@dataclass(frozen=True)
class Extra:
    """Over all runs, a field of Sample exceeds that of the one peer by less than `share`."""

    metric: str
    share: float
    peers: Sequence[str] = ("tffs@unhedged",)
    subject: str = "tffs"

    def judge(self, samples: Samples, venue: Venue) -> Verdict:
        target = (
            f"{self.subject} has under {self.share:.0%} more {self.metric} than {self.peers[0]}"
        )
        own, base = (
            [getattr(sample, self.metric) for sample in samples.get(name, ())]
            for name in (self.subject, self.peers[0])
        )
        if not (own and base and all(base)):
            return Verdict(target, Status.NOT_MEASURED)
        extra = statistics.mean(own) / statistics.mean(base) - 1
        return Verdict(target, _status(extra < self.share), 1 + extra, f"{extra:.1%} more")


Target = Faster | Within | AtMost | Extra

# `tffs@ssl` has fast_tls=False, like a Python whose OpenSSL is hidden.
FAST_TLS_PAYS = Within(1.1, ["tffs@ssl"])


def hedging_costs(share: float, direction: str = "bytes_down") -> list[Target]:
    return [Extra("requests", share), Extra(direction, share)]


def on_thin_link(peer: str, direction: str = "bytes_down") -> list[Target]:
    no_timeout = AtMost("timeouts", 0, "has no timeout")
    return [Within(1.1, [peer]), no_timeout, Extra(direction, 0.05, [peer])]


def on_other_links(
    peers: Sequence[str], *, rough: float, tls: float = 1, direction: str = "bytes_down"
) -> dict[str, list[Target]]:
    """The usual targets: `rough` times as fast as the best peer there, and `tls` times its time."""
    return {
        "tail": [Within(1, peers), Within(1.2, ["tffs@distant"])],
        "rough": [Faster(rough, peers), *hedging_costs(0.1, direction)],
        "remote": [Within(1, peers)],
        "tls": [Within(tls, peers), FAST_TLS_PAYS],
        "busy": [Within(tls, peers), FAST_TLS_PAYS],
    }


def _race(
    samples: Samples, subject: str, peers: Sequence[str]
) -> tuple[Summary, Summary, str] | None:
    """The subject's time, then the fastest peer's time and name."""
    times = {
        name: summary
        for name in (subject, *peers)
        if (summary := summarize(samples.get(name, ()), "seconds"))
    }
    own_time = times.pop(subject, None)
    if own_time is None or not times:
        return None
    fastest = min(times, key=lambda name: times[name].median)
    return own_time, times[fastest], fastest


def _is_close(top: Summary, bottom: Summary, factor: float) -> bool:
    """Whether `top / bottom` is near `factor` by the medians, or on both sides by single runs."""
    is_near = 1 / _NOISE < top.median / bottom.median / factor < _NOISE
    return is_near or top.low / bottom.high < factor < top.high / bottom.low


def _describe(peers: Sequence[str]) -> str:
    return peers[0] if len(peers) == 1 else f"the fastest of {', '.join(peers)}"


def _status(is_met: bool) -> Status:
    return Status.MET if is_met else Status.MISSED
