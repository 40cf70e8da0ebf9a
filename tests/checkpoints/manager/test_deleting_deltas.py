"""Nothing that a listed step needs is deleted, and what none needs goes."""

import contextlib
import itertools
import random
import time

import pytest

import tffs
from tests.support.deltas import is_delta, save_steps, train, unneeded, weights
from tests.support.object_store import objects
from tests.support.ranks import on_ranks, rows
from tests.support.tensors import assert_same
from tffs.checkpoints.manager import step_saver
from tffs.checkpoints.manager.inventory import Inventory
from tffs.core import components_of

__all__ = ["objects"]


class Killed(BaseException):
    pass


def gc(url):
    core = components_of(None)
    inventory = Inventory(core, core.locate(url))
    inventory.remove(inventory.leftovers(time.time_ns())[0])


def assert_whole(url, *candidates):
    """Each listed step holds what one of the candidates has for it. Returns the steps' states."""
    reader = tffs.CheckpointManager(url)
    found = {step: reader.restore(step)[1] for step in reader.steps()}
    for step, state in found.items():
        options = (each[step] for each in candidates if step in each)
        assert_same(state, next(each for each in options if each["count"] == state["count"]))
    return found


@contextlib.contextmanager
def at_request(objects, number, action):
    """Calls `action` before that request, and yields a list that says whether it did."""
    requests, ran = itertools.count(), []

    def before(operation, path):
        if next(requests) == number:
            ran.append(action())

    objects.before = before
    try:
        yield ran
    finally:
        objects.before = lambda operation, path: None


def play(objects, seed, moves):
    rng, url, state = random.Random(seed), f"{objects.url}/{seed}", weights(rows=2)

    def restart():
        rules = {"keep": rng.choice([None, 1, 3]), "keep_every": rng.choice([None, 4])}
        return tffs.CheckpointManager(url, deltas=rng.choice([0, 2, 5, 5]), **rules)

    def die_from_now_on():
        def die(operation, path):
            if operation != "abort":
                raise Killed

        objects.before = die
        raise Killed

    saver, listed, deltas = restart(), {}, 0
    for move in range(moves):
        kind = rng.choice([*["save"] * 8, "again", "delete", "delete", "rewind", "gc"])
        top, new = max(listed, default=0), {}
        actor, some = rng.choice([saver, restart()]), rng.choice([*listed] or [None])
        moment = rng.randrange(12) if rng.random() < 0.25 else -1
        try:
            with at_request(objects, moment, die_from_now_on):
                if kind in ("save", "again") or some is None:
                    step = top + (kind != "again")
                    new = {step: train(state, move)}
                    saver.save(step, state, wait=rng.random() < 0.7)
                    saver.wait()
                elif kind == "gc":
                    gc(url)
                else:
                    getattr(actor, kind)(some)
        except Killed:
            saver, kind = restart(), "killed"
        before, listed = listed, assert_whole(url, new, listed)
        if kind == "killed":
            continue
        if new:
            assert listed[step]["count"] == state["count"]
            deltas += is_delta(saver, step)
            assert all(int(name.split(".")[0][5:]) >= step for name in unneeded(url))
        elif kind == "gc":
            assert listed.keys() == before.keys() and not unneeded(url)
    return deltas


def test_random_saves_kills_and_deletes_leave_every_listed_step_whole(objects):
    assert sum(play(objects, seed, 40) for seed in range(3)) > 10


@pytest.mark.slow
def test_many_more_of_them(objects):
    assert sum(play(objects, seed, 60) for seed in range(3, 60)) > 300


def test_deleting_steps_frees_just_what_the_rest_do_not_need(tmp_path):
    manager = tffs.CheckpointManager(tmp_path, deltas=3)
    saved = save_steps(manager, weights(rows=2), range(7))
    for remove, step in (manager.delete, 0), (manager.delete, 2), (manager.rewind, 3):
        remove(step)
        assert assert_whole(tmp_path, saved) and not unneeded(tmp_path)
    manager.delete(1), manager.delete(3)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("other", ["delete", "rewind", "gc"])
def test_another_process_may_delete_at_any_moment_of_a_save(objects, monkeypatch, other):
    def act():
        with monkeypatch.context() as patch:
            patch.setattr(step_saver, "_unfinished", {})
            if other == "gc":
                inventory = Inventory(core := components_of(None), core.locate(url))
                dead, _ = inventory.leftovers(time.time_ns())
                inventory.remove([each for each in dead if "step-3" not in each.location.path])
            else:
                getattr(tffs.CheckpointManager(url), other)(2 if other == "delete" else 0)

    for moment in itertools.count():
        url, state = f"{objects.url}/{moment}", weights(rows=2)
        saver = tffs.CheckpointManager(url, deltas=9, keep=3)
        saved = save_steps(saver, state, range(3))
        with at_request(objects, moment, act) as ran, contextlib.suppress(tffs.FileChangedError):
            saved[3] = train(state, 3)
            saver.save(3, state)
        assert 3 in assert_whole(url, saved) or other == "rewind"
        if not ran:
            break
    assert moment > 4


@pytest.mark.parametrize("other", ["delete", "gc"])
def test_a_saver_may_commit_and_prune_at_any_moment_of_a_delete(objects, other):
    for moment, count in itertools.product(range(9), [1, 3]):
        url, state = f"{objects.url}/{moment}-{count}", weights(rows=2)
        saver = tffs.CheckpointManager(url, deltas=9, keep=1)
        saved = save_steps(saver, state, range(count))

        def save(saver=saver, state=state, saved=saved):
            saved |= save_steps(saver, state, [5])

        with at_request(objects, moment, save) as ran, contextlib.suppress(FileNotFoundError):
            gc(url) if other == "gc" else tffs.CheckpointManager(url).delete(count - 1)
        assert 5 in assert_whole(url, saved) or not ran


def test_a_delta_whose_manifest_cannot_be_read_keeps_all_that_it_may_need(tmp_path):
    manager, state = tffs.CheckpointManager(tmp_path, deltas=2, keep=3), weights(rows=2)
    saved = save_steps(manager, state, range(3))
    text = (manifest := tmp_path / "step-2.tffs.json").read_text()
    manifest.write_text("{")
    saved |= save_steps(tffs.CheckpointManager(tmp_path, keep=1), state, [3, 4])
    gc(tmp_path)
    manifest.write_text(text)
    assert assert_whole(tmp_path, saved).keys() == {2, 4}


def test_ranks_save_whole_once_the_base_is_deleted(tmp_path):
    def save(group):
        state = weights(rows=4)
        manager = tffs.CheckpointManager(tmp_path, deltas=9, group=group)
        for step in range(4):
            saved = train(state, step)
            manager.save(step, state | {"big": rows(state["big"], group)})
            if step == 1:
                group.from_first(lambda: manager.rewind(0))
        return saved

    saved, manager = on_ranks(2, save)[0], tffs.CheckpointManager(tmp_path)
    assert [is_delta(manager, step) for step in manager.steps()] == [False, False, True]
    assert_same(manager.restore(), (3, saved))
    assert not unneeded(tmp_path)
