"""`restore(since=)`."""

import copy
import itertools

import numpy
import pytest

import tffs
from tests.support.deltas import save_steps, train, weights
from tests.support.ranks import on_ranks, rows
from tests.support.tensors import assert_same, fetched


@pytest.fixture
def run(spy, make_fs):
    """A follower's manager, and what steps 0 to 5 hold. Steps 0 and 4 are whole."""
    saved = save_steps(tffs.CheckpointManager(spy.url, deltas=3), weights(), range(6))
    spy.reads.clear()
    return tffs.CheckpointManager(spy.url, fs=make_fs()), saved


def bytes_of_data(spy, step):
    return sum(
        size for path, _, size in spy.reads if f"step-{step}." in path and "json" not in path
    )


@pytest.mark.parametrize(("held", "step"), [(0, 1), (2, 3), (1, 3), (3, 3), (4, 5)])
def test_only_the_later_patches_are_fetched_and_applied_in_place(spy, run, held, step):
    manager, saved = run
    live = copy.deepcopy(saved[held])
    live["big"] = numpy.asfortranarray(live["big"]) if held == 2 else live["big"]
    spy.requests.clear()
    assert manager.restore(step, into=live, since=held)[1]["big"] is live["big"]
    assert_same(live, saved[step])
    opened = {int(path.split("step-")[1][0]) for _, path in spy.requests}
    assert opened == {*range(held + 1, step), step}


def test_a_whole_step_costs_only_the_tensors_that_changed(spy, make_fs):
    state = {"base": numpy.ones(1 << 18), "adapter": numpy.zeros(9)}
    live, manager = copy.deepcopy(state), tffs.CheckpointManager(spy.url, deltas=1, fs=make_fs())
    for step in range(3):
        state["adapter"] += 1
        manager.save(step, state)
    spy.reads.clear()
    manager.restore(2, into=live, since=1)
    assert_same(live, state)
    assert (
        manager.path(2).endswith("safetensors") and bytes_of_data(spy, 2) < state["base"].nbytes / 4
    )


def test_the_result_is_right_whatever_the_tensors_hold(run):
    manager, saved = run
    for truly, said, step in [(0, 2, 3), (2, 0, 3), (3, 3, 1), (2, 2, 5), (3, 99, 5), (5, 5, 4)]:
        live = copy.deepcopy(saved[truly])
        manager.restore(step, into=live, since=said)
        assert_same(live, saved[step])
    live = copy.deepcopy(saved[2])
    live["frozen"][-1, -1] += 1
    manager.restore(3, into=live, since=2)
    assert_same(live, saved[3])


@pytest.mark.parametrize("held", [1, 3])
def test_a_failure_at_any_request_leaves_the_old_weights(spy, make_fs, run, held):
    saved = run[1]
    for moment in itertools.count():
        live, requests = copy.deepcopy(saved[held]), itertools.count()

        def deny(operation, path, requests=requests, moment=moment):
            if next(requests) >= moment:
                raise PermissionError(13, "Denied", path)

        spy.before = deny
        try:
            tffs.CheckpointManager(spy.url, fs=make_fs()).restore(held + 2, into=live, since=held)
            break
        except PermissionError:
            assert_same(live, saved[held])
    spy.before = lambda operation, path: None
    assert moment > 2
    assert_same(live, saved[held + 2])


def test_a_damaged_patch_or_a_cast_that_overflows_leaves_the_old_weights(spy, run):
    manager, saved = run
    path, live = manager.path(2), copy.deepcopy(saved[1])
    data = bytearray(tffs.read_bytes(path))
    data[-2000] ^= 1
    tffs.write_bytes(path, data)
    with pytest.raises(tffs.CorruptFileError, match="'big' fails"):
        manager.restore(2, into=live, since=1)
    assert_same(live, saved[1])
    narrow = copy.deepcopy(saved[4]) | {"frozen": numpy.zeros((110, 100), "int8")}
    with pytest.raises(ValueError, match="Cannot cast"):
        manager.restore(5, into=narrow, since=4, cast=True)
    assert_same(narrow["big"], saved[4]["big"])


def test_tensors_that_overlap_are_patched_once(tmp_path):
    def views(flat):
        return {"flat": flat, "half": flat[:5000]}

    manager, flat = tffs.CheckpointManager(tmp_path, deltas=1), numpy.zeros(10_000)
    manager.save(0, views(flat))
    live = flat.copy()
    flat[7] = 1
    manager.save(1, views(flat))
    manager.restore(1, into=views(live), since=0)
    assert_same(live, flat)


@pytest.mark.parametrize("size", [None, 2])
def test_a_tied_tensor_that_was_saved_twice_is_patched_or_refused(spy, make_fs, size):
    def save(group):
        state, manager = weights(rows=100), tffs.CheckpointManager(spy.url, deltas=2, group=group)
        for step in range(3):
            yield (embed := train(state, step)["big"])
            untied = {"embed": embed, "head": -embed if step == 2 else embed.copy()}
            manager.save(step, {k: rows(v, group) if group else v for k, v in untied.items()})

    saved = on_ranks(size, lambda group: list(save(group)))[0] if size else list(save(None))
    live = dict.fromkeys(["embed", "head"], saved[0])
    manager = tffs.CheckpointManager(spy.url, fs=make_fs())
    spy.reads.clear()
    manager.restore(1, into=live, since=0)
    assert not bytes_of_data(spy, 0)
    with pytest.raises(ValueError, match="they share memory"):
        manager.restore(2, into=live, since=1)
    assert_same(live["head"], saved[1])


def test_the_other_name_of_a_tied_tensor_is_not_fetched(spy, make_fs):
    state, saver = weights(rows=100), tffs.CheckpointManager(spy.url, deltas=1)
    state["head"] = state["big"]
    saved = save_steps(saver, state, range(2))
    del saved[0]["head"]
    spy.reads.clear()
    _, got = tffs.CheckpointManager(spy.url, fs=make_fs()).restore(1, into=saved[0], since=0)
    assert_same(got, saved[1])
    assert not bytes_of_data(spy, 0) and not numpy.shares_memory(got["head"], got["big"])


@pytest.mark.parametrize("size", [1, 2, 4])
def test_followers_that_hold_whole_shards_of_the_savers_fetch_only_patches(spy, make_fs, size):
    def save(group):
        state, manager = weights(rows=400), tffs.CheckpointManager(spy.url, deltas=2, group=group)
        for step in range(3):
            yield train(state, step)
            manager.save(step, state | {"big": rows(state["big"], group)})

    def follow(group):
        live = copy.deepcopy(saved[0]) | {"big": rows(saved[0]["big"], group)}
        manager = tffs.CheckpointManager(spy.url, group=group, fs=make_fs())
        manager.restore(2, into=live, since=0)
        return live["big"].local

    saved = on_ranks(4, lambda group: list(save(group)))[0]
    spy.reads.clear()
    assert_same(numpy.vstack(on_ranks(size, follow)), saved[2]["big"])
    assert fetched(spy) and not bytes_of_data(spy, 0)


def test_it_needs_tensors_to_fill(tmp_path):
    with pytest.raises(ValueError, match="since= needs into="):
        tffs.CheckpointManager(tmp_path).restore(since=1)
