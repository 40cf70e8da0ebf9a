"""Which steps a manager keeps, and how they are chosen, deleted and followed."""

import json
import math
import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest

import tffs
from tests.support.object_store import objects
from tests.support.tensors import FIXTURES, assert_same
from tffs.checkpoints.manager import following
from tffs.core.store import RetryPolicy
from tffs.plugin import path_error, transient

__all__ = ["objects"]

LOSSES = {1: math.nan, 2: 0.5, 3: 0.25, 4: None, 5: 0.25, 6: math.inf, 7: 0.75, 8: math.nan}


def saved(directory, steps, **rules):
    manager = tffs.CheckpointManager(directory, **rules)
    for step in steps:
        manager.save(step, step)
    return manager


@pytest.mark.parametrize(
    ("rules", "kept"),
    [
        ({}, list(LOSSES)),
        ({"monitor": "loss"}, list(LOSSES)),
        ({"keep_every": 3}, [3, 6, 8]),
        ({"keep_best": 1, "monitor": "loss"}, [3, 8]),
        ({"keep_best": 2, "monitor": "loss", "mode": "max"}, [6, 7, 8]),
        ({"keep_best": 9, "monitor": "loss"}, [2, 3, 5, 6, 7, 8]),
        ({"keep": 2, "keep_every": 4, "keep_best": 2, "monitor": "loss"}, [3, 4, 5, 7, 8]),
    ],
)
def test_the_union_of_the_rules_is_kept_across_restarts(tmp_path, rules, kept):
    manager = tffs.CheckpointManager(tmp_path, **rules)
    for step, loss in LOSSES.items():
        manager = pickle.loads(pickle.dumps(manager))
        manager.save(step, step, metrics=None if loss is None else {"loss": loss})
    assert manager.steps() == kept and len(os.listdir(tmp_path)) == 2 * len(kept)


def test_metrics_come_back_as_numbers_from_strict_json(tmp_path):
    manager = tffs.CheckpointManager(tmp_path)
    metrics = {"a": numpy.float32(0.5), "b": numpy.array([2]), "c": -math.inf, "d": math.nan}
    manager.save(1, None, metrics=metrics, wait=False)
    metrics.clear()
    assert_same(manager.metrics(1), {"a": 0.5, "b": 2, "c": -math.inf, "d": math.nan})
    json.loads((tmp_path / "step-1.tffs.json").read_text(), parse_constant=pytest.fail)
    assert tffs.CheckpointManager(FIXTURES / "tffs-v1").metrics(7) == {}


def test_best_sees_a_step_that_another_manager_replaced(tmp_path):
    saver, watcher = (tffs.CheckpointManager(tmp_path, monitor="loss") for _ in range(2))
    saver.save(1, None, metrics={"loss": math.nan})
    with pytest.raises(FileNotFoundError, match="'loss'"):
        watcher.best()
    saver.save(2, None, metrics={"loss": 2})
    assert watcher.best() == 2
    saver.save(3, None, metrics={"loss": 3})
    assert watcher.best() == 2
    saver.save(3, None, metrics={"loss": 1})
    assert watcher.best() == 3


def test_a_save_does_not_read_every_kept_manifest_again(objects):
    manager = saved(objects.url, range(20), keep_every=1, keep_best=1, monitor="loss")
    objects.log.clear()
    manager.save(20, None)
    assert objects.counts()["read"] <= 2


@pytest.mark.parametrize("metrics", [{"loss": 1}, {"los": math.nan}, None])
def test_nothing_is_pruned_while_no_step_has_the_monitored_metric(tmp_path, caplog, metrics):
    manager = tffs.CheckpointManager(tmp_path, keep=1, keep_best=1, monitor="los")
    for step in 1, 2, 3:
        manager.save(step, None, metrics=metrics)
    assert manager.steps() == [1, 2, 3] and caplog.text.count("has a number for 'los'") == 1
    manager.save(4, None, metrics={"los": 1})
    assert manager.steps() == [4]


@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("step", [510, 500])
def test_saving_below_the_highest_step_is_refused_until_a_rewind(tmp_path, step, wait):
    saved(tmp_path, [400, 500, 600])
    before = sorted(os.listdir(tmp_path))
    manager = tffs.CheckpointManager(tmp_path, keep=2)
    assert manager.restore(500) == (500, 500)
    with pytest.raises(FileExistsError, match=r"below step 600.*rewind"), manager:
        manager.save(step, "new", wait=wait)
    assert sorted(os.listdir(tmp_path)) == before
    manager.rewind(500)
    for later in 510, 520:
        manager.save(later, later)
    assert manager.steps() == [510, 520] and manager.restore() == (520, 520)


def test_a_run_goes_on_below_the_damaged_steps_that_it_skipped(tmp_path):
    saver = saved(tmp_path, [400, 500, 600])
    damaged = Path(saver.path(600))
    damaged.write_bytes(b"damaged")
    manager = tffs.CheckpointManager(tmp_path, keep=2)
    assert manager.restore(skip_damaged=True) == (500, 500)
    for step in 510, 520:
        manager.save(step, step)
    assert manager.steps() == [510, 520] and manager.restore() == (520, 520)
    assert damaged.exists()
    manager.save(610, 610)
    assert len(os.listdir(tmp_path)) == 4


def test_a_step_whose_data_is_gone_can_be_saved_again(tmp_path):
    os.remove(saved(tmp_path, [1, 2]).path(2))
    manager = tffs.CheckpointManager(tmp_path)
    assert manager.restore(skip_damaged=True) == (1, 1)
    manager.save(2, "again")
    assert manager.restore() == (2, "again")


@pytest.mark.parametrize("rules", [{}, {"keep_best": 1, "monitor": "loss"}])
def test_a_manifest_that_always_fails_holds_up_no_save_and_no_pruning(spy, make_fs, clock, rules):
    def fail(operation, path):
        if operation == "read" and path.endswith("step-1.tffs.json"):
            raise transient(path_error(OSError, path, "Internal error"))

    for step in 1, 2, 3:
        tffs.CheckpointManager(spy.url).save(step, None, metrics={"loss": step})
    fs = make_fs(retry_time=300, retry=RetryPolicy(sleep=clock.tick, clock=clock))
    spy.before, start = fail, clock()
    manager = tffs.CheckpointManager(spy.url, keep=1, fs=fs, **rules)
    manager.save(4, None, metrics={"loss": 0})
    assert manager.steps() == [1, 4] and clock() - start < 2


def test_a_step_is_not_pruned_on_metrics_that_could_not_be_read(spy, make_fs):
    failures = iter([True])

    def fail_once(operation, path):
        if operation == "read" and path.endswith("step-1.tffs.json") and next(failures, False):
            raise path_error(PermissionError, path)

    for step in 1, 2:
        tffs.CheckpointManager(spy.url).save(step, None, metrics={"loss": step})
    spy.before = fail_once
    manager = tffs.CheckpointManager(spy.url, keep_best=1, monitor="loss", fs=make_fs())
    manager.save(3, None, metrics={"loss": 3})
    assert manager.best() == 1


def test_following_many_steps_lists_them_once(objects, make_fs):
    saved(objects.url, range(30))
    objects.log.clear()
    assert list(tffs.CheckpointManager(objects.url, fs=make_fs()).follow(timeout=0)) == [*range(30)]
    assert objects.counts() == {"list": 2, "stat": 29}


def test_rewind_takes_the_save_in_flight_too(spy):
    manager = saved(spy.url, [1])
    manager.save(2, None, wait=False)
    manager.rewind(1)
    manager.wait()
    assert manager.steps() == [1]


def test_a_step_can_be_opened_by_its_path_and_deleted_even_if_damaged(tmp_path):
    manager = saved(tmp_path, [1, 2])
    assert tffs.load_checkpoint(manager.path(1)) == 1
    (tmp_path / "step-1.tffs.json").write_text("{")
    manager.delete(1)
    assert manager.steps() == [2] and len(os.listdir(tmp_path)) == 2
    for method in manager.path, manager.metrics, manager.delete:
        with pytest.raises(FileNotFoundError, match="No step 1"):
            method(1)


def test_follow_yields_each_step_once_and_ends_after_a_quiet_time(tmp_path, monkeypatch):
    now = [0.0]
    saver = tffs.CheckpointManager(tmp_path / "run", keep=2)
    events = {
        50: lambda: [saver.save(step, None) for step in (1, 2)],
        100: lambda: (saver.rewind(3), saver.save(4, None)),
    }

    def sleep(seconds):
        now[0] += seconds
        for moment in [moment for moment in events if moment <= now[0]]:
            events.pop(moment)()

    clock = SimpleNamespace(monotonic=lambda: now[0], sleep=sleep)
    monkeypatch.setattr(following, "time", clock)
    seen = []
    for step in tffs.CheckpointManager(tmp_path / "run").follow(timeout=60):
        seen.append(step)
        if step == 1:  # These prune step 2 before its turn.
            saver.save(3, None)
            saver.save(4, None)
    assert seen == [1, 3, 4, 4] and 160 <= now[0] <= 165


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda make: make(keep_every=0), ValueError, "keep_every must be 1 or more"),
        (lambda make: make(keep_best=1), ValueError, "needs monitor"),
        (lambda make: make(monitor=min), TypeError, "name of a metric"),
        (lambda make: make(mode="best"), ValueError, "'min' or 'max'"),
        (lambda make: make().best(), ValueError, "monitor="),
        (lambda make: make().rewind(None), TypeError, "step must be"),
        (lambda make: make().follow(timeout=-1), ValueError, "timeout"),
        (lambda make: make().save(1, 0, metrics=0.5), TypeError, "be a float"),
        (lambda make: make().save(1, 0, metrics={"a": "1"}), TypeError, "'a' to '1'"),
        (lambda make: make().save(1, 0, metrics={"a": numpy.ones(2)}), TypeError, "'a' to"),
        (lambda make: make().save(1, 0, metrics={"a" * (1 << 20): 1}), ValueError, "take over"),
    ],
)
def test_bad_arguments_are_refused_before_any_request(spy, call, error, cause):
    with pytest.raises(error, match=cause):
        call(lambda **rules: tffs.CheckpointManager(spy.url, **rules))
    assert not spy.requests
