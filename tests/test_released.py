"""What each release stored still opens."""

import argparse
import json
import shutil
from collections import defaultdict
from itertools import chain
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX, counting, stored_state
from tests.support.listings import readers_of
from tests.support.tensors import assert_same
from tffs.cache.traces import load_trace
from tffs.datasets import IndexedDataset, LineDataset, Loader

FIRST, SECOND = (Path(__file__).parent / "fixtures" / f"tffs-{each}" for each in ("0.1.0", "0.2.0"))
MODEL = {f"layer{number}": MATRIX + number for number in range(3)}


@pytest.mark.parametrize("folder", [FIRST / "sharded", FIRST / "resharded", SECOND / "sharded"])
def test_shards_load_and_can_be_replaced(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    assert_same(tffs.load_tensors(model), MODEL)
    with tffs.open_tensors(model) as tensors:
        assert tensors.metadata["a"] == "b"
        assert_same(tensors.slice("layer2")[3:5], MODEL["layer2"][3:5])
    tffs.save_tensors(model, {"new": MATRIX}, max_shard_size="1KB")
    assert_same(tffs.load_tensors(model), {"new": MATRIX})
    assert not set(tffs.listdir(model)) & {file.name for file in folder.glob("*-of-*")}


def test_a_state_with_torch_tensors_and_clashing_names_loads():
    state = tffs.load_checkpoint(FIRST / "state" / "torch.ckpt", framework="numpy")
    expected = {"tensor": MATRIX, "trained": MATRIX + 1, "frozen": MATRIX + 2}
    assert_same(state, {**expected, "a.b": counting("int8", 2), "a": {"b": counting("int8", 3)}})


def test_saved_state_2_gives_every_kind_of_value():
    state = tffs.load_checkpoint(SECOND / "state" / "plain.ckpt")
    assert_same(state.pop("per_rank").value, MATRIX + 2)
    assert state.pop("set") == {1, "a"} and state["defaultdict"].default_factory is list
    added = {
        "frozenset": frozenset({(1, 2)}),
        "defaultdict": defaultdict(list, a=[1]),
        "namespace": argparse.Namespace(rate=0.5),
        "namedtuple": (MATRIX + 1, 3),
        "dataclass": {"rate": 0.25},
        "enum": "train",
        "paths": [Path("a/b"), PurePosixPath("/c"), PureWindowsPath("D:/e")],
    }
    assert_same(state, {**stored_state(), **added})
    assert not tffs.verify(SECOND / "state" / "plain.ckpt").unchecked


def test_manifest_2_gives_its_steps_and_metrics_and_can_be_pruned(tmp_path):
    folder = shutil.copytree(SECOND / "manager", tmp_path / "run")
    manager = tffs.CheckpointManager(folder, keep=1, keep_best=1, monitor="loss")
    losses = [manager.metrics(step)["loss"] for step in manager.steps()]
    assert repr(losses) == "[0.5, 0.25, inf, nan]"
    step, state = manager.restore()
    assert (step, state["w"].tolist()) == (3, [3, 3])
    manager.save(4, state, metrics={"loss": 1})
    assert manager.steps() == [1, 4] and len(tffs.listdir(folder)) == 4


def test_index_of_ranks_1_loads_whole_and_in_slices():
    manager = tffs.CheckpointManager(SECOND / "ranks" / "run")
    assert (manager.steps(), manager.metrics(7)) == ([7], {"loss": 0.5})
    for path in SECOND / "ranks" / "last.ckpt", manager.path(7):
        state = tffs.load_checkpoint(path)
        assert list(state.pop("rank").values) == [0, 1, 2]
        assert_same(state, {"rows": MATRIX, "copy": MATRIX + 1})
        with tffs.open_tensors(path) as tensors:
            assert_same(tensors.slice("rows")[5:16], MATRIX[5:16])


def test_loader_state_1_resumes_with_the_same_batches():
    saved = json.loads((SECOND / "datasets" / "loader.json").read_text())
    dataset = IndexedDataset(f"{SECOND}/datasets/*.txt")
    loader = Loader(dataset, batch_size=4, shuffle=True, seed=7, rank=1, world_size=2)
    loader.load_state_dict(saved["state"])
    assert list(loader) == saved["rest"]
    fresh = Loader(dataset, batch_size=4, shuffle=True, seed=7, rank=1, world_size=2)
    fresh.set_epoch(saved["state"]["epoch"] + 1)
    assert list(loader) == list(fresh)


def test_stream_state_1_resumes_with_the_same_samples():
    saved = json.loads((SECOND / "datasets" / "stream.json").read_text())
    stream = LineDataset(f"{SECOND}/datasets/*.txt", shuffle=True, seed=7, shuffle_buffer=5)
    stream.load_state_dict(saved["state"])
    assert list(stream) == saved["rest"]


def test_states_resume_in_their_own_order_where_files_are_found_by_other_rules(tmp_path):
    cases = json.loads((SECOND / "datasets" / "listings.json").read_text())
    for name, make in readers_of(tmp_path).items():
        (first := make()).load_state_dict(cases[name]["state"])
        (second := make()).load_state_dict(first.state_dict())
        assert list(first) == list(second) == cases[name]["rest"], name
        if "next_epoch" in cases[name]:
            # The next epoch has the same samples, and a shuffled one has them in the new order.
            found, expected = list(first), cases[name]["next_epoch"]
            if cases[name]["state"]["shuffle"]:
                found, expected = (sorted(map(str, chain(*each))) for each in (found, expected))
            assert found == expected, name


def test_trace_1_gives_its_reads():
    reads = load_trace(SECOND / "trace" / "reads.jsonl")
    assert [(read.offset, read.length) for read in reads] == [(10, 20), (0, 5), (90, 10)]
