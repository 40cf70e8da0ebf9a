import json
import tracemalloc
from collections import Counter, OrderedDict, deque

import numpy
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import tffs
from tests.support import checkpoint_contents as contents
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_same, random_array
from tffs.checkpoints.api import save as save_api
from tffs.checkpoints.frameworks import live_tensor

MIB = 1 << 20


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_reference_reader_opens_what_was_saved(bucket, make_fs, monkeypatch):
    monkeypatch.setattr(live_tensor, "_COPY_BYTES", 20)
    tensors = {name: view(MATRIX) for name, view in contents.VIEWS.items()}
    tensors |= {"odd": numpy.ones(3, "u1"), "é": MATRIX[::-2], "big": random_array("i8", 3 * MIB)}
    fs = make_fs(options=bucket.options())
    tffs.save_tensors(f"{bucket.url}/m", tensors | {"swapped": MATRIX.astype(">f4")}, fs=fs)
    data = bucket.get("m")
    assert_same(safetensors.numpy.load(data), tensors | {"swapped": MATRIX})
    length = int.from_bytes(data[:8], "little")
    assert length % 8 == 0
    assert list(json.loads(data[8 : 8 + length]))[-1] == "odd"


def test_saving_makes_no_second_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(live_tensor, "_COPY_BYTES", MIB)
    whole = numpy.ones((4096, 4096), "u1")
    tffs.save_tensors(tmp_path / "m", {})
    assert peak_of(lambda: tffs.save_tensors(tmp_path / "m", {"a": whole, "b": whole.T})) < 4 * MIB


def test_converting_holds_a_few_tensors(tmp_path, monkeypatch):
    monkeypatch.setattr(save_api, "_GROUP_BYTES", 2 * MIB)
    model = {f"{i}": numpy.full(MIB, i, "u1") for i in range(24)}
    numpy.savez(tmp_path / "a.npz", **model)
    lazy = tffs.open_tensors(tmp_path / "a.npz")
    assert peak_of(lambda: tffs.save_tensors(tmp_path / "b", lazy, max_shard_size="10MB")) < 8 * MIB
    assert_same(tffs.load_tensors(tmp_path / "b"), model)


def test_a_source_that_fails_midway_publishes_nothing(spy, tmp_path):
    tffs.save_tensors(f"{spy.url}/m", {"w": numpy.ones(MIB)})
    lazy = tffs.open_tensors(f"{spy.url}/m")
    spy.delete("m")
    with pytest.raises(tffs.FileChangedError):
        tffs.save_tensors(tmp_path / "m", lazy)
    assert not list(tmp_path.iterdir())


def test_progress_counts_every_byte_and_can_be_a_bar(tmp_path, capsys):
    saved, loaded = [], []
    tffs.save_tensors(tmp_path / "m", {"a": MATRIX, "b": MATRIX}, progress=saved.append)
    tffs.load_tensors(tmp_path / "m", progress=loaded.append)
    assert sum(saved) == sum(loaded) == 2 * MATRIX.nbytes
    assert not capsys.readouterr().err
    tffs.load_tensors(FIXTURES / "torch/state.pt", progress=True)
    assert "state.pt: 100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("tensors", "arguments", "error", "cause"),
    [
        ({"a": {"b": MATRIX}}, {}, TypeError, r"tensors\['a'\]: it is a dict"),
        ({"a": MATRIX.astype("c16")}, {}, TypeError, "no dtype for complex128"),
        ({"a": numpy.ma.array([1])}, {}, TypeError, "mask"),
        ({1: MATRIX}, {}, TypeError, "must be a str"),
        ({"__metadata__": MATRIX}, {}, ValueError, "keeps the name"),
        ([MATRIX], {}, TypeError, "must map names"),
        ({}, {"metadata": {"step": 1}}, TypeError, "'step' to 1"),
        ({}, {"max_shard_size": "big"}, ValueError, "max_shard_size"),
        ({}, {"max_shard_size": 0}, ValueError, "max_shard_size"),
    ],
)
def test_bad_tensors_are_refused_before_any_request(spy, tensors, arguments, error, cause):
    with pytest.raises(error, match=cause):
        tffs.save_tensors(f"{spy.url}/m", tensors, **arguments)
    assert not spy.requests


def test_state_round_trips_and_tied_tensors_are_stored_once(tmp_path):
    state = contents.stored_state()
    tffs.save_checkpoint(tmp_path / "m", state)
    loaded = tffs.load_checkpoint(tmp_path / "m")
    assert_same(loaded, state)
    assert loaded["model"]["tied"] is loaded["model"]["weight"]
    assert_same(tffs.load_tensors(tmp_path / "m")["model.tied"], MATRIX)
    with safetensors.safe_open(tmp_path / "m", "np") as file:
        assert set(file.keys()) == {"rng", "fortran", "model.weight", "model.half", "blob"}


def test_empty_tensors_are_tied_only_if_they_were(tmp_path):
    first, second = numpy.zeros(0), numpy.zeros(0)
    tffs.save_checkpoint(tmp_path / "m", [first, second, first])
    loaded = tffs.load_checkpoint(tmp_path / "m")
    assert loaded[0] is loaded[2] and loaded[0] is not loaded[1]


def test_only_what_came_from_torch_is_marked_as_its_format(tmp_path):
    for source, metadata, expected in [
        ("sharded-bin", None, {"format": "pt"}),
        ("sharded-bin", {"format": "mine"}, {"format": "mine"}),
        ("numpy/fortran.npy", None, {}),
    ]:
        tffs.save_tensors(tmp_path / "m", tffs.open_tensors(FIXTURES / source), metadata=metadata)
        assert tffs.open_tensors(tmp_path / "m").metadata == expected


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text()
KEYS = st.integers() | st.sampled_from(["", "a", "a.a", "tensor", "__metadata__", "\ud800", None])
ARRAYS = st.sampled_from([MATRIX, MATRIX.T, MATRIX[:2], MATRIX.view("i4"), numpy.array(1)])


def containers(values):
    mappings = st.dictionaries(KEYS | st.tuples(KEYS), values, max_size=4)
    lists = st.lists(values, max_size=4)
    return lists | lists.map(tuple) | mappings | mappings.map(OrderedDict) | mappings.map(Counter)


@given(state=st.recursive(SCALARS | ARRAYS, containers, max_leaves=12))
def test_any_state_round_trips(spy, state):
    tffs.save_checkpoint(f"{spy.url}/m", state)
    assert_same(tffs.load_checkpoint(f"{spy.url}/m"), state)


@pytest.mark.parametrize(
    "value",
    [object(), {object()}, deque(), type("L", (list,), {})(), numpy.array(["a"]), {object(): 1}],
)
def test_another_type_names_its_place_before_anything_is_written(spy, value):
    with pytest.raises(TypeError, match=r"state\['optimizer'\]\[1\]: "):
        tffs.save_checkpoint(f"{spy.url}/m", {"optimizer": [MATRIX, value]})
    assert not spy.requests


def test_the_deepest_state_that_saves_also_loads(spy):
    state = MATRIX
    for _ in range(100):
        state = {"a": state}
    tffs.save_checkpoint(f"{spy.url}/m", state)
    assert_same(tffs.load_checkpoint(f"{spy.url}/m"), state)
    with pytest.raises(ValueError, match="holds itself, or is over 100 deep"):
        tffs.save_checkpoint(f"{spy.url}/m", [state])


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"version": 3}, tffs.UnsupportedError, "needs a newer tffs"),
        ({"state": {"tensor": "x", "as": "numpy"}}, tffs.CorruptFileError, "not in the file"),
        ({"state": {"pickle": ""}}, tffs.CorruptFileError, "unknown kind"),
        ({"state": {"torch": "hub", "value": ""}}, tffs.CorruptFileError, "unknown kind"),
        ({"state": {"set": [[]]}}, tffs.CorruptFileError, "unhashable"),
        ({"state": {"dict": [[], 1]}}, tffs.CorruptFileError, "unhashable"),
        ({"state": json.loads("[" * 200 + "]" * 200)}, tffs.CorruptFileError, "nested over"),
    ],
)
def test_a_bad_tree_is_named(spy, change, error, cause):
    text = json.dumps({"version": 1, "state": None, "aliases": {}} | change)
    path = spy.put("m", safetensors.numpy.save({}, {"tffs.state": text}))
    with pytest.raises(error, match=cause) as caught:
        tffs.load_checkpoint(path)
    assert caught.value.filename == path
