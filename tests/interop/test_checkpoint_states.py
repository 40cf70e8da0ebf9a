"""States with torch's own values and JAX's arrays."""

import sys

import jax
import jax.numpy as jnp
import numpy
import pytest
import torch

import tffs
from tests.support.tensors import assert_same

TORCH_VALUES = [torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), {torch.int8: 1}]


def test_torchs_values_come_back_or_are_plain_without_it(tmp_path, monkeypatch):
    tffs.save_checkpoint(tmp_path / "m", TORCH_VALUES)
    assert_same(tffs.load_checkpoint(tmp_path / "m"), TORCH_VALUES)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert_same(tffs.load_checkpoint(tmp_path / "m"), ["bfloat16", "cuda:1", (2, 3), {"int8": 1}])


def test_jax_arrays_come_back_or_are_numpys_without_it(tmp_path, monkeypatch):
    state = {
        name: jnp.arange(6).reshape(2, 3).astype(name).T
        for name in ("float32", "bfloat16", "float8_e4m3fn", "int32", "bool")
    }
    state |= {"scalar": jnp.float32(2), "empty": jnp.zeros((0, 2)), "tied": state["float32"]}
    with tffs.CheckpointManager(tmp_path) as manager:
        manager.save(1, state, wait=False)
    loaded = manager.restore()[1]
    assert_same(loaded, state)
    assert loaded["tied"] is loaded["float32"]
    monkeypatch.setitem(sys.modules, "jax", None)
    assert_same(manager.restore()[1], {name: numpy.asarray(each) for name, each in state.items()})


def test_any_file_loads_for_jax_and_nothing_is_narrowed(tmp_path):
    wide = numpy.array([1 << 40])
    tffs.save_tensors(tmp_path / "m", {"a": torch.ones(2, 2), "b": jnp.ones(1), "wide": wide})
    expected = {"a": jnp.ones((2, 2)), "b": jnp.ones(1), "wide": wide}
    assert_same(tffs.load_tensors(tmp_path / "m", framework="jax"), expected)
    with tffs.open_tensors(tmp_path / "m", framework="jax") as tensors:
        assert_same(tensors.slice("a")[:, 1], jnp.ones(2))
    with pytest.raises(ValueError, match="default_device"):
        tffs.load_tensors(tmp_path / "m", framework="jax", device="cpu")


def test_a_jax_key_says_how_to_save_it(tmp_path):
    with pytest.raises(TypeError, match=r"state\['rng'\].*key_data"):
        tffs.save_checkpoint(tmp_path / "m", {"rng": jax.random.key(0)})
