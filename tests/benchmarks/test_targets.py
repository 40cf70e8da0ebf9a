"""Targets are judged on medians, and never pass for want of a measurement."""

from pathlib import Path

import pytest

from benchmarks.link import SHAPES, TLS_LINKS
from benchmarks.rows import load_row, row_names
from benchmarks.samples import Sample
from benchmarks.targets import AtLeast, AtMost, Faster, Status, Within
from benchmarks.venue import Venue

VENUE = Venue(Path("unused"))


def runs(*seconds, requests=None):
    return [Sample(each, 0, 0, 0, requests) for each in seconds]


@pytest.mark.parametrize(
    ("target", "status", "ratio"),
    [
        (Faster(5, ["slow"]), Status.MET, 5),
        (Faster(5.1, ["slow"]), Status.MISSED, 5),
        (Within(1, ["slow"]), Status.MET, 0.2),
        (Within(1.1, ["slow", "fast", "absent"]), Status.MISSED, 2),
        (AtMost("requests", 40, "few requests"), Status.MET, 1),
        (AtMost("requests", lambda venue: 20, "fewer requests"), Status.MISSED, 2),
        (AtMost("requests", 0, "no request"), Status.MISSED, None),
        (AtLeast("requests", 20, "many requests"), Status.MET, 2),
        (AtLeast("requests", 80, "more requests"), Status.MISSED, 0.5),
        (Faster(1, ["absent"]), Status.NOT_MEASURED, None),
        (Within(1, ["slow"], subject="absent"), Status.NOT_MEASURED, None),
        (AtMost("bytes_down", 1, "uncounted"), Status.NOT_MEASURED, None),
    ],
)
def test_verdict(target, status, ratio):
    samples = {"tffs": runs(0.1, 2, 90, requests=40), "slow": runs(10), "fast": runs(1)}
    verdict = target.judge(samples, VENUE)
    assert (verdict.status, verdict.ratio) == (status, ratio)


@pytest.mark.parametrize("target", [Within(2, ["peer"]), Faster(0.5, ["peer"])])
@pytest.mark.parametrize(
    ("seconds", "is_close"),
    [((1, 1, 1.9), False), ((1, 1, 2.1), True), ((1.9, 4, 4), True), ((2.1, 4, 4), False)],
)
def test_runs_on_both_sides_of_a_target_make_a_close_call(target, seconds, is_close):
    verdict = target.judge({"tffs": runs(*seconds), "peer": runs(1, 1, 1)}, VENUE)
    assert verdict.is_close_call == is_close


@pytest.mark.parametrize("name", row_names())
def test_a_row_loads_without_the_peers_and_its_targets_name_its_contenders(name):
    row = load_row(name)
    for target in [*row.targets, *(each for link in row.link_targets.values() for each in link)]:
        for name in (target.subject, *getattr(target, "peers", ())):
            contender, _, variant = name.partition("@")
            assert contender in row.contenders
            assert variant in ("", "unhedged", "ssl", *SHAPES, *TLS_LINKS)
