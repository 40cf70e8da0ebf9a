import cProfile
import enum
import os
import pstats
import sys
from argparse import Namespace
from dataclasses import dataclass

import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_same, fetched, random_array
from tffs.checkpoints.restore import fill
from tffs.checkpoints.save import state_file

BIG = random_array("f4", (1000, 1000))
STATE = {
    "model": {"a.w": MATRIX, "a.b": MATRIX[0] + 1, "ab.w": MATRIX + 2},
    "optimizer": {0: [BIG, "text"]},
    "step": 3,
}


@pytest.fixture
def path(spy):
    tffs.save_checkpoint(f"{spy.url}/m", STATE)
    return f"{spy.url}/m"


def zeros():
    return {name: numpy.zeros_like(value) for name, value in STATE["model"].items()}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["model", "step"], {"model": STATE["model"], "step": 3}),
        (["model.a"], {"model": {"a.w": MATRIX, "a.b": MATRIX[0] + 1}}),
        (["model.a.w", "model"], {"model": STATE["model"]}),
        (["optimizer.0.1"], {"optimizer": {0: [None, "text"]}}),
        ([], {}),
    ],
)
def test_keys_leave_the_rest_unread(spy, path, keys, expected):
    assert_same(tffs.load_checkpoint(path, keys=keys), expected)
    assert fetched(spy) < BIG.nbytes / 10


def test_twice_the_keys_take_twice_the_work(tmp_path):
    def calls(count):
        model = {f"layers.{index}.w": numpy.zeros(1) for index in range(count)}
        tffs.save_checkpoint(tmp_path / "m", into := {"model": model})
        with cProfile.Profile() as profile:
            tffs.load_checkpoint(tmp_path / "m", keys=[f"model.{n}" for n in model], into=into)
        return pstats.Stats(profile).total_calls

    assert calls(400) < 2.2 * calls(200)


def test_an_unknown_key_is_named(path):
    with pytest.raises(KeyError, match=r"No 'modle'.*Similar names: 'model'"):
        tffs.load_checkpoint(path, keys=["modle"])
    with pytest.raises(KeyError, match=r"No 'step\.x'"):
        tffs.load_checkpoint(path, keys=["step", "step.x"])
    with pytest.raises(TypeError, match="not the single name"):
        tffs.load_checkpoint(path, keys="model")


def test_into_fills_any_memory_layout_in_place(path, monkeypatch, caplog):
    monkeypatch.setattr(fill, "_GROUP_BYTES", 1)
    model = zeros() | {"a.w": numpy.zeros(MATRIX.shape, ">f4")}
    into = {"model": model, "optimizer": {0: [numpy.zeros_like(BIG).T]}, "step": 0}
    state = tffs.load_checkpoint(path, into=into)
    assert state["step"] == 3 and state["optimizer"][0][1] == "text" and not caplog.messages
    assert state["optimizer"][0][0] is into["optimizer"][0][0]
    assert (into["optimizer"][0][0] == BIG).all()
    for name, value in model.items():
        assert state["model"][name] is value and (value == STATE["model"][name]).all()


def test_what_into_has_no_place_for_is_returned(path, caplog):
    assert_same(tffs.load_checkpoint(path, into={"model": zeros()}), STATE)
    into = {"model": zeros(), "other": numpy.zeros(1)}
    assert_same(tffs.load_checkpoint(path, into=into, keys=["model"]), {"model": STATE["model"]})
    assert not caplog.messages


@pytest.mark.parametrize(
    ("more", "error", "cause"),
    [
        ({"x": numpy.zeros(1)}, KeyError, r"state\['x'\].* has nothing there"),
        ({"step": numpy.zeros(1)}, KeyError, "has a int there"),
        ({"optimizer": {0: [BIG[1:].copy()]}}, ValueError, r"\[999, 1000\], and .* \[1000, 1000\]"),
        ({"optimizer": {0: [BIG.astype("i4")]}}, ValueError, "it is int32 .* and float32"),
        ({"optimizer": {0: [numpy.broadcast_to(BIG, BIG.shape)]}}, TypeError, "read-only"),
        ({"step": enum.Enum("Step", "one").one}, ValueError, "as a Step"),
        ({"step": Namespace(state_dict=dict)}, ValueError, "as a Namespace"),
        ({"x": type("Module", (), {"state_dict": dict})()}, TypeError, "Pass its state_dict"),
    ],
)
def test_a_misfit_is_named_before_any_tensor_changes(path, more, error, cause):
    into = {"model": zeros(), **more}
    with pytest.raises(error, match=cause):
        tffs.load_checkpoint(path, into=into)
    assert_same(into["model"], zeros())


def test_ties_need_not_match(tmp_path):
    tffs.save_checkpoint(tmp_path / "m", [MATRIX, MATRIX, MATRIX.copy()])
    first, second = numpy.zeros_like(MATRIX), numpy.zeros_like(MATRIX)
    assert_same(tffs.load_checkpoint(tmp_path / "m", into=[first, second, second]), [MATRIX] * 3)


def test_classes_come_back_through_into(tmp_path):
    @dataclass
    class Run:
        weights: numpy.ndarray
        args: Namespace
        own: tffs.PerRank

    def run(value):
        return Run(MATRIX * value, Namespace(w=MATRIX * value), tffs.PerRank([MATRIX * value]))

    tffs.save_checkpoint(tmp_path / "m", run(1))
    state = tffs.load_checkpoint(tmp_path / "m", into=(into := run(0)))
    assert type(state) is Run and state.own.value[0] is into.own.value[0]
    assert_same([into.weights, into.args.w, into.own.value[0]], [MATRIX] * 3)
    assert_same(tffs.load_checkpoint(tmp_path / "m", keys=["args"])["args"].w, MATRIX)


@pytest.mark.parametrize(
    ("name", "key"),
    [("sharded-bin", -1), ("tf-sharded/ckpt", -1), ("dcp", 0), ("torch/state.pt", "state_dict")],
)
def test_other_formats_take_keys_and_into(name, key):
    whole = tffs.load_checkpoint(FIXTURES / name, framework="numpy")
    key = key if key in whole else list(whole)[key]
    part = tffs.load_checkpoint(FIXTURES / name, keys=[key], framework="numpy")
    assert_same(dict(part), {key: whole[key]})
    for value in part[key].values() if isinstance(part[key], dict) else [part[key]]:
        value[...] = 0
    tffs.load_checkpoint(FIXTURES / name, keys=[key], into=part, framework="numpy")
    assert_same(dict(part), {key: whole[key]})


if sys.platform == "linux":

    @pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
    def test_a_forked_worker_holds_none_of_a_background_saves_copy():
        (memory := state_file.HostMemory().take(BIG.nbytes))[...] = 1
        if not (child := os.fork()):
            os._exit(int(memory.any()))
        assert os.waitpid(child, 0)[1] == 0 and memory.all()


def test_background_saves_copy_into_the_same_memory(spy, monkeypatch):
    sizes, allocate = [], state_file.allocate
    monkeypatch.setattr(state_file, "allocate", lambda size: sizes.append(size) or allocate(size))
    with tffs.CheckpointManager(spy.url) as manager:
        for step, count in enumerate([1000, 1000, 10, 2000]):
            manager.save(step, [numpy.full(count, step), MATRIX.T], wait=False)
    assert len(sizes) == 2
    for step, count in enumerate([1000, 1000, 10, 2000]):
        assert_same(manager.restore(step)[1], [numpy.full(count, step), MATRIX.T])
