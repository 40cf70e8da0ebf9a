"""`follow(latest=True)`."""

import contextlib
import itertools
from types import SimpleNamespace

import pytest

import tffs
from tests.support.object_store import objects
from tests.support.tensors import FIXTURES
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.manager import following, step_saver

__all__ = ["objects"]


@pytest.fixture
def clock(monkeypatch):
    """`events` maps moments to what happens while a follower sleeps."""

    def sleep(seconds):
        clock.now += seconds
        for moment in [moment for moment in clock.events if moment <= clock.now]:
            clock.events.pop(moment)()

    clock = SimpleNamespace(now=0.0, events={}, sleep=sleep, monotonic=lambda: clock.now)
    monkeypatch.setattr(following, "time", clock)
    return clock


def long_run(objects, count):
    """Its saver. Only the last step has been saved by it, which is quicker."""
    for step in range(count - 1):
        objects.put(f"step-{step}.tffs.json")
        objects.put(step_manifest.data_name(step, "0" * 16, by_ranks=False, is_delta=False))
    (saver := tffs.CheckpointManager(objects.url)).save(count - 1, None)
    return saver


@pytest.mark.parametrize("count", [3, 110])
def test_each_newest_step_is_noticed_at_once_and_the_rest_are_skipped(objects, clock, count):
    saver = long_run(objects, count)
    clock.events = {
        20: lambda: [saver.save(step, None) for step in (160, 161, 1000)],
        40: lambda: saver.save(1000, 1),
        60: lambda: saver.rewind(160),
        80: lambda: saver.save(170, None),
    }
    steps = tffs.CheckpointManager(objects.url).follow(latest=True, timeout=25)
    seen = [(step, clock.now // 0.5 / 2) for step in steps]
    assert seen == [(count - 1, 0), (1000, 20), (1000, 40), (160, 60), (170, 80)]
    assert (step_manifest.HINT_NAME in objects.names()) == (count > 100)
    saver.rewind(1)
    assert step_manifest.HINT_NAME not in objects.names()


def test_following_and_restoring_a_long_run_lists_nothing(objects, clock):
    saver, follower = long_run(objects, 3000), tffs.CheckpointManager(objects.url)
    steps = follower.follow(latest=True)
    assert next(steps) == 2999
    clock.events = {5: lambda: (saver.save(4000, 7), objects.log.clear())}
    assert follower.restore(next(steps)) == (4000, 7)
    assert "list" not in objects.counts() and len(objects.log) < 6


def test_a_saver_that_dies_at_any_request_hides_no_step(objects, clock):
    class Killed(BaseException):
        pass

    long_run(objects, 110)
    steps, seen = tffs.CheckpointManager(objects.url).follow(latest=True, timeout=1), []
    assert next(steps) == 109
    for moment in range(8):
        requests = itertools.count()

        def die(operation, path, requests=requests, moment=moment):
            if next(requests) >= moment and operation != "abort":
                raise Killed

        objects.before, saver = die, tffs.CheckpointManager(objects.url)
        with contextlib.suppress(Killed):
            saver.save(200 + moment, None)
        objects.before = lambda operation, path: None
        if 200 + moment in saver.steps():
            seen.append(next(steps) - moment)
    assert set(seen) == {200} and len(seen) < 8


def test_a_saver_that_writes_no_hint_is_noticed_too(objects, clock, monkeypatch):
    saver = long_run(objects, 110)
    monkeypatch.setattr(step_saver.StepFiles, "write_hint", lambda self, steps: None)
    clock.events = {1: lambda: saver.save(150, None)}
    assert list(tffs.CheckpointManager(objects.url).follow(latest=True, timeout=30)) == [109, 150]


def test_version_1_of_the_hint_still_reads():
    assert step_manifest.parse_hint((FIXTURES / "hint-v1.json").read_bytes()) == [1100, 1200]
