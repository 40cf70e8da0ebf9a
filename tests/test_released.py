"""What each release stored still opens."""

import shutil
from pathlib import Path

import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX, counting
from tests.support.tensors import assert_same

RELEASED = Path(__file__).parent / "fixtures" / "tffs-0.1.0"
MODEL = {f"layer{number}": MATRIX + number for number in range(3)}


@pytest.mark.parametrize("folder", ["sharded", "resharded"])
def test_shards_load_and_can_be_replaced(folder, tmp_path):
    model = shutil.copytree(RELEASED / folder, tmp_path / "model")
    assert_same(tffs.load_tensors(model), MODEL)
    with tffs.open_tensors(model) as tensors:
        assert tensors.metadata["a"] == "b"
        assert_same(tensors.slice("layer2")[3:5], MODEL["layer2"][3:5])
    tffs.save_tensors(model, {"new": MATRIX}, max_shard_size="1KB")
    assert_same(tffs.load_tensors(model), {"new": MATRIX})
    assert not set(tffs.listdir(model)) & {file.name for file in (RELEASED / folder).glob("*-of-*")}


def test_a_state_with_torch_tensors_and_clashing_names_loads():
    state = tffs.load_checkpoint(RELEASED / "state" / "torch.ckpt", framework="numpy")
    expected = {"tensor": MATRIX, "trained": MATRIX + 1, "frozen": MATRIX + 2}
    assert_same(state, {**expected, "a.b": counting("int8", 2), "a": {"b": counting("int8", 3)}})
