"""What `into=` refuses to leave out or overwrite, and what it returns as new tensors."""

import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_same

OPTIMIZER = {"state": {0: {"mean": MATRIX + 7}, 1: {"mean": MATRIX + 8}}, "param_groups": [{}]}


def zeros():
    return numpy.zeros_like(MATRIX)


@pytest.mark.parametrize(
    ("nest", "left"),
    [
        (lambda layers: {"model": {f"l{i}.w": w for i, w in enumerate(layers)}}, r"\['l1.w'\]"),
        (lambda layers: dict(zip(["embed", "head"], layers, strict=False)), r"\['head'\]"),
        (lambda layers: {f"layer{i}": {"w": w} for i, w in enumerate(layers)}, r"\['layer1'\]"),
        (lambda layers: [{"w": w} for w in layers], r"state\[1\]"),
        (lambda layers: {"p": dict(zip("ab", ({"w": w} for w in layers), strict=False))}, "'b'"),
    ],
)
def test_a_model_with_fewer_layers_is_an_error_unless_not_strict(tmp_path, nest, left):
    tffs.CheckpointManager(tmp_path).save(1, saved := nest([MATRIX, MATRIX + 1]))
    restore, into = tffs.CheckpointManager(tmp_path).restore, nest([first := zeros()])
    with pytest.raises(KeyError, match=f"{left}.*strict=False"):
        restore(into=into)
    assert not first.any()
    assert_same(restore(into=into, strict=False)[1], saved)
    assert_same(first, MATRIX)


def test_a_tensor_that_only_into_has_stays_as_it_is_if_not_strict(tmp_path):
    tffs.save_checkpoint(tmp_path / "m", {"w": MATRIX})
    into = {"w": zeros(), "head": zeros()}
    with pytest.raises(KeyError, match=r"\['head'\].*strict=False"):
        tffs.load_checkpoint(tmp_path / "m", into=into)
    assert_same(tffs.load_checkpoint(tmp_path / "m", into=into, strict=False), {"w": MATRIX})
    assert_same(into, {"w": MATRIX, "head": zeros()})


@pytest.mark.parametrize(
    "optimizer",
    [
        {},
        {"optimizer": None},
        {"optimizer": {"state": {}, "param_groups": [{}]}},
        {"optimizer": {"state": {0: {"mean": zeros()}}, "param_groups": [{}]}},
    ],
)
def test_other_parts_an_optimizers_state_and_further_names_need_no_place(
    tmp_path, caplog, optimizer
):
    model = {"embed": MATRIX, "head": MATRIX, "extra": b"x" * 5000}
    state = {
        "app": {"model": model, "optimizer": OPTIMIZER},
        "rng": MATRIX + 1,
        "ema": [MATRIX + 2],
    }
    tffs.save_checkpoint(tmp_path / "m", state)
    into = {"app": {"model": {"embed": zeros()}, **optimizer}}
    assert_same(tffs.load_checkpoint(tmp_path / "m", into=into), state)
    assert not caplog.messages


def test_a_layer_that_no_stage_has_is_an_error_on_all(tmp_path):
    tffs.save_checkpoint(tmp_path / "m", {"model": {n: MATRIX.copy() for n in "abc"}})

    def restore(group):
        into = {"model": {"ab"[group.rank]: zeros()}}
        with pytest.raises(KeyError, match=r"for state\['model'\]\['c'\] of"):
            tffs.load_checkpoint(tmp_path / "m", into=into, group=group)

    on_ranks(2, restore)


@pytest.mark.parametrize(
    "view", [lambda w: w, lambda w: w.T, lambda w: w[::-1, 1], lambda w: w.view("u1")[1:]]
)
def test_tensors_that_share_memory_must_have_been_saved_alike(tmp_path, view):
    into = [memory := numpy.zeros(MATRIX.shape, MATRIX.dtype), view(memory)]
    tffs.save_checkpoint(tmp_path / "m", [MATRIX, view(MATRIX + 1).copy()])
    with pytest.raises(ValueError, match=r"state\[0\], state\[1\]: they share memory"):
        tffs.load_checkpoint(tmp_path / "m", into=into, strict=False)
    assert not memory.any()
    tffs.save_checkpoint(tmp_path / "m", [MATRIX, view(MATRIX).copy()])
    tffs.load_checkpoint(tmp_path / "m", into=into)
    assert_same(memory, MATRIX)


def test_columns_of_one_array_share_no_element(tmp_path):
    tffs.save_checkpoint(tmp_path / "m", list(MATRIX.T))
    tffs.load_checkpoint(tmp_path / "m", into=list((memory := zeros()).T))
    assert_same(memory, MATRIX)


@pytest.mark.parametrize("names", [("embed", "head"), ("head", "embed")])
def test_a_tied_tensor_needs_only_one_of_its_names_saved(tmp_path, names):
    tffs.save_tensors(tmp_path / "m", {"embed": MATRIX})
    into = dict.fromkeys(names, zeros())
    with pytest.raises(KeyError, match=r"\['other'\].*strict=False"):
        tffs.load_checkpoint(tmp_path / "m", into=into | {"other": zeros()})
    assert not into["head"].any()
    tffs.load_checkpoint(tmp_path / "m", into=into)
    assert_same(into["head"], MATRIX)
