"""Python's own types come back as they were, and a user's as plain data or from a template."""

import enum
import re
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import assert_same
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.restore.user_classes import restore_classes
from tffs.checkpoints.state.walk import walk

Moments = namedtuple("Moments", "count mean")
Phase = enum.Enum("Phase", {"TRAIN": "train", "TEST": "test"})
Level = enum.IntEnum("Level", "LOW HIGH")


@dataclass(frozen=True, slots=True)
class Config:
    phase: Phase
    moments: Moments
    seen: set = field(default_factory=set)


def round_trip(tmp_path, state):
    tffs.save_checkpoint(tmp_path / "m", state)
    return tffs.load_checkpoint(tmp_path / "m")


@pytest.mark.parametrize(
    "value",
    [
        {1, "a", (2, None), frozenset({b"x"})},
        frozenset(),
        defaultdict(list, a=[1]),
        {Path("a/b"): PurePosixPath("/c"), frozenset({1}): PureWindowsPath("c:/d")},
        Namespace(lr=0.1, out=Path("runs"), inner=Namespace(**{"a-b": ()})),
    ],
)
def test_pythons_own_types_come_back(tmp_path, value):
    loaded = round_trip(tmp_path, value)
    assert type(loaded) is type(value) and loaded == value
    assert getattr(loaded, "default_factory", None) is getattr(value, "default_factory", None)


def test_equal_sets_are_written_alike():
    assert list({0, 8}) != list({8, 0})
    assert walk({0, 8}, state_json.encode) == walk({8, 0}, state_json.encode)


def test_a_users_classes_come_back_as_plain_data(tmp_path):
    config = Config(Phase.TEST, Moments(Level.HIGH, MATRIX), {Level.LOW})
    loaded = round_trip(tmp_path, {Phase.TRAIN: config, "d": defaultdict(lambda: 1, a=2)})
    plain = {"phase": "test", "moments": (2, MATRIX), "seen": {1}}
    assert_same(loaded, {"train": plain, "d": {"a": 2}})
    assert list(tffs.load_tensors(tmp_path / "m")) == ["train.moments.mean"]


def test_an_attribute_that_is_not_a_field_is_saved_or_refused(tmp_path):
    @dataclass
    class Run:
        step: int

        def __post_init__(self):
            self.ema = MATRIX * self.step

    assert_same(round_trip(tmp_path, [Run(5)]), [{"step": 5, "ema": MATRIX * 5}])
    [run] = tffs.load_checkpoint(tmp_path / "m", into=[Run(0)])
    assert_same(vars(run), {"step": 5, "ema": MATRIX * 5})
    run.best = 0.5
    tffs.save_checkpoint(tmp_path / "m", run)
    assert tffs.load_checkpoint(tmp_path / "m", into=Run(0)).best == 0.5
    moments = type("Subclass", (Moments,), {})(1, 2)
    for value in run, moments:
        value.log = print
        with pytest.raises(TypeError, match=r"Cannot save state\[0\]\['log'\]"):
            round_trip(tmp_path, [value])


def test_namedtuples_are_matched_by_their_fields(tmp_path):
    swapped, path = namedtuple("Moments", "mean count"), tmp_path / "m"
    saved = Moments(Moments(3, MATRIX), MATRIX + 1)
    tffs.save_checkpoint(path, {"o": [saved], "own": tffs.PerRank(Moments(1, 2))})
    into = {"o": [swapped(MATRIX * 0, swapped(MATRIX * 0, 0))], "own": tffs.PerRank(swapped(0, 0))}
    loaded = tffs.load_checkpoint(path, into=into)
    assert_same(loaded["o"], [swapped(MATRIX + 1, swapped(MATRIX, 3))])
    assert loaded["o"][0].mean is into["o"][0].mean and loaded["own"].value == swapped(2, 1)
    chosen = tffs.load_checkpoint(path, keys=["o.0.count.mean"])
    assert_same(chosen, {"o": [((None, MATRIX), None)]})
    chosen = tffs.load_checkpoint(path, keys=["o.0.mean"], into=into)
    assert_same(chosen, {"o": [swapped(MATRIX + 1, None)]})
    with pytest.raises(ValueError, match=r"has the fields \['count', 'mean'\]"):
        tffs.load_checkpoint(path, into={"o": [namedtuple("Other", "count sum")(0, 0)]})


def test_a_namedtuple_and_a_plain_tuple_are_matched_by_position(tmp_path):
    tffs.save_checkpoint(path := tmp_path / "m", [Moments(3, MATRIX), (4, MATRIX + 1)])
    into = [(0, MATRIX * 0), Moments(0, MATRIX * 0)]
    assert_same(tffs.load_checkpoint(path, into=into), [(3, MATRIX), Moments(4, MATRIX + 1)])
    assert_same([into[0][1], into[1].mean], [MATRIX, MATRIX + 1])
    assert_same(tffs.load_checkpoint(path, keys=["0.1"]), [(None, MATRIX), None])


def test_keys_that_would_merge_are_refused(tmp_path):
    with pytest.raises(ValueError, match=r"state\[0\]: an enum's value"):
        round_trip(tmp_path, [{Phase.TEST: 1, "test": 2}])


def test_a_dataclass_that_holds_itself_is_refused(tmp_path):
    config = Config(Phase.TEST, [])
    config.moments.append(config)
    with pytest.raises(ValueError, match="holds itself"):
        round_trip(tmp_path, config)


def test_a_template_gives_the_classes_back_and_stays_as_it_was(tmp_path):
    def make(phase, level, *more):
        model = OrderedDict(level=level)
        model._metadata = {"": 1}
        return {
            "configs": [Config(phase, Moments(level, 0.5), {level}), *more],
            "counts": defaultdict(numpy.float32, {phase: 3}),
            "args": Namespace(phase=phase),
            "model": model,
        }

    state, template = make(Phase.TEST, Level.HIGH, "more"), make(Phase.TRAIN, Level.LOW)
    rebuilt = restore_classes(template, round_trip(tmp_path, state))
    assert_same(rebuilt, state)
    assert rebuilt["counts"].default_factory is numpy.float32
    assert template == make(Phase.TRAIN, Level.LOW)


@pytest.mark.parametrize(
    ("template", "loaded", "cause"),
    [
        (Phase.TEST, "tune", "Phase: the checkpoint has 'tune'"),
        (Moments(0, 0), (1, 2, 3), "Moments: the checkpoint has (1, 2, 3)"),
        (Config(0, 0), {"phase": 1}, "Config: the checkpoint has the fields ['phase'], not"),
        (Config(0, 0), dict.fromkeys(["phase", "moments", "seen", "old"]), "Config"),
    ],
)
def test_data_that_does_not_fit_the_template_names_its_place(template, loaded, cause):
    with pytest.raises(ValueError, match=re.escape(f"state['a'][0] as a {cause}")):
        restore_classes({"a": [template]}, {"a": [loaded]})


def test_a_missing_jax_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(ModuleNotFoundError, match="needs JAX"):
        tffs.load_tensors("absent", framework="jax")
