"""torch.distributed.checkpoint: its folders in our readers, and our storage in its calls."""

import json
import os
import subprocess
import sys

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict, set_optimizer_state_dict
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.optim.subclass_8bit import OptimState8bit

import tffs
from tests.interop import dcp_job
from tests.support.tensors import assert_same, fetched
from tffs.integrations.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def make_state(scale=1):
    return {
        "model": {
            "big": torch.arange(20_000.0).reshape(100, 200) * scale,
            "transposed": (torch.arange(6).reshape(2, 3) * scale).T,
            "half": torch.ones(3, dtype=torch.bfloat16) * scale,
            "scalar": torch.tensor(2.0) * scale,
            "empty": torch.zeros(0, 2),
        },
        "groups": [{"lr": 0.5 * scale, "betas": (0.9, scale)}, {"params": [0, scale]}],
        "pair": (torch.ones(2) * scale, numpy.arange(3) * scale),
    }


def test_ranks_exchange_files_with_torchs_own_storage(bucket, make_fs, tmp_path):
    url, options = f"{bucket.url}/run", bucket.options()
    command = [sys.executable, "-m", dcp_job.__name__, tmp_path, url, json.dumps(options)]
    subprocess.run(command, check=True, timeout=110)
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    fs = make_fs(options=options)
    for path in tmp_path / "stock", url, tmp_path / "alone":
        assert_same(tffs.load_checkpoint(path, fs=fs), dcp_job.whole_state())
    for load in tffs.load_checkpoint, tffs.load_tensors:
        with pytest.raises((ValueError, tffs.UnsupportedError), match=r"mean.*differing="):
            load(tmp_path / "stages")
    assert_same(
        tffs.load_checkpoint(tmp_path / "stages", differing="first"), dcp_job.stage_state(0)
    )
    assert list(tffs.load_tensors(tmp_path / "stages", keys=["same"])) == ["same"]
    with pytest.raises(tffs.CorruptFileError, match="different saves"):
        tffs.load_checkpoint(tmp_path / "mixed")
    dcp.save(
        {"w": torch.ones(2)},
        storage_writer=StorageWriter(tmp_path / "mixed"),
        use_collectives=False,
    )
    assert_same(tffs.load_checkpoint(tmp_path / "mixed"), {"w": torch.ones(2)})
    parts = tffs.load_tensors(tmp_path / "low-bit")
    assert (
        parts["moment.codes"][::2, 0].tolist()
        == parts["moment.scale"][:, 0].tolist()
        == [1, 2, 3, 4]
    )
    (tmp_path / "alone/__3.metadata").unlink()
    with pytest.raises(tffs.CorruptFileError, match=r"left out __3\.metadata"):
        tffs.load_checkpoint(tmp_path / "alone")
    with pytest.raises(tffs.UnsupportedError, match="some of its chunks"):
        tffs.load_tensors(tmp_path / "alone", keys=["model.grid"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"single_file_per_rank": False},
        {"_extensions": [ZStandard()]},
        {"serialization_format": SerializationFormat.SAFETENSORS},
    ],
    ids=["usual", "many files", "compressed", "safetensors"],
)
def test_each_layout_of_torchs_writer_is_read(tmp_path, options):
    state, loaded = make_state(), make_state(0)
    if "serialization_format" in options:  # It takes no gaps.
        state["model"]["transposed"] = state["model"]["transposed"].contiguous()
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, sync_files=False, **options))
    assert_same(tffs.load_checkpoint(tmp_path), state)
    with tffs.open_tensors(tmp_path, framework="torch") as tensors:
        assert set(tensors) == {"pair.0", "pair.1", *(f"model.{name}" for name in state["model"])}
        assert_same(tensors.slice("model.big")[3::7, 5], state["model"]["big"][3::7, 5])
    dcp.load(loaded, storage_reader=StorageReader(tmp_path))
    assert_same(loaded, state)


def test_the_reader_casts_and_fetches_only_what_is_asked_for(spy):
    state = {"wanted": torch.arange(1e5), "other": torch.ones(1 << 20)}
    dcp.save(state, storage_writer=StorageWriter(spy.url))
    loaded = {"wanted": torch.zeros(100_000, dtype=torch.float64)}
    dcp.load(loaded, storage_reader=StorageReader(spy.url))
    assert_same(loaded["wanted"], state["wanted"].double())
    assert fetched(spy) < state["other"].nbytes / 2


def test_the_reader_refuses_a_cast_that_overflows(tmp_path):
    dcp.save({"w": torch.tensor([1, 70_000.0])}, storage_writer=StorageWriter(tmp_path))
    loaded = {"w": torch.zeros(2, dtype=torch.float16)}
    with pytest.raises(dcp.CheckpointException, match=r"'w'.*float16.*70000"):
        dcp.load(loaded, storage_reader=StorageReader(tmp_path))
    assert not loaded["w"].any()


def test_torchaos_subclasses_are_saved_and_restored(tmp_path):
    def make(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.LayerNorm(256))
        moment = OptimState8bit.zeros((256, 256))
        moment.copy_(torch.randn(256, 256))
        convert_to_float8_training(
            model, config=Float8LinearConfig(enable_fsdp_float8_all_gather=True)
        )
        return {"model": model.state_dict(), "moment": moment}

    def plain(state):
        model = state["model"]
        return model["0.weight"]._tensor.detach(), model["0.bias"], state["moment"].codes

    dcp.save(state := make(0), storage_writer=StorageWriter(tmp_path))
    dcp.load(first := make(1), storage_reader=StorageReader(tmp_path))
    tffs.load_checkpoint(tmp_path, into=(second := make(1)))
    flat = tffs.load_tensors(tmp_path, framework="torch")
    names = "model.0.weight._tensor", "model.0.bias", "moment.codes"
    for loaded in plain(first), plain(second), tuple(flat[name] for name in names):
        assert_same(loaded, plain(state))
    assert not tffs.verify(tmp_path).unchecked


def test_an_optimizer_with_no_state_is_restored(tmp_path):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    dcp.save({"optim": get_state_dict(model, optimizer)[1]}, checkpoint_id=tmp_path)
    for into in None, {"optim": get_state_dict(model, optimizer)[1]}:
        optimizer.param_groups[0]["lr"] = 0.1
        set_optimizer_state_dict(
            model, optimizer, tffs.load_checkpoint(tmp_path, into=into)["optim"]
        )
        assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_plain_optimizer_and_a_schedule_get_their_int_keys_back(tmp_path):
    def build():
        model = torch.nn.ParameterList([torch.ones(2)])  # Its parameter is named "0".
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    model, optimizer, schedule = build()
    model[0].sum().backward()
    optimizer.step()
    state = {"plain": optimizer.state_dict(), "schedule": schedule.state_dict()}
    dcp.save(state | {"named": get_state_dict(model, optimizer)[1]}, checkpoint_id=tmp_path)
    for into in None, {"plain": build()[1].state_dict()}:
        loaded = tffs.load_checkpoint(tmp_path, into=into)
        assert_same(loaded["plain"]["state"], state["plain"]["state"])
        assert list(loaded["named"]["state"]) == ["0"]
        assert loaded["schedule"]["milestones"] == {3: 1}


def test_what_the_hugging_face_writer_saves_loads_unless_it_is_one_ranks(tmp_path):
    state = {"w": torch.ones(2, 3)}
    for name, is_part in ("whole", False), ("parts", True):
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / name), save_distributed=is_part)
        dcp.save(state, storage_writer=writer)
    assert_same(tffs.load_tensors(tmp_path / "whole", framework="torch"), state)
    with pytest.raises(tffs.UnsupportedError, match="consolidate"):
        tffs.load_tensors(tmp_path / "parts")


def test_autograd_sees_that_a_load_changed_a_weight(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    dcp.save({"w": weight}, storage_writer=StorageWriter(tmp_path))
    loss = (weight * weight).sum()
    dcp.load({"w": weight}, storage_reader=StorageReader(tmp_path))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("failing", [".distcp", ".metadata"])
def test_a_failed_save_leaves_the_old_checkpoint_and_the_next_leaves_no_litter(spy, failing):
    def deny(operation, path):
        if operation == "write" and path.endswith(failing):
            raise PermissionError(13, "Denied", path)

    dcp.save(make_state(1), storage_writer=StorageWriter(spy.url))
    spy.before = deny
    with pytest.raises(dcp.CheckpointException, match="Denied"):
        dcp.save(make_state(2), storage_writer=StorageWriter(spy.url))
    spy.before = lambda operation, path: None
    assert_same(tffs.load_checkpoint(spy.url), make_state(1))
    dcp.save(make_state(3), storage_writer=StorageWriter("unused"), checkpoint_id=spy.url)
    assert_same(tffs.load_checkpoint(spy.url), make_state(3))
    assert len(tffs.listdir(spy.url)) == 2


def test_into_takes_an_optimizers_integer_keys(tmp_path):
    def trained(gradient):
        optimizer = torch.optim.Adam([weight := torch.nn.Parameter(torch.ones(2))])
        weight.grad = torch.full((2,), gradient)
        optimizer.step()
        return optimizer

    saved, other = trained(1.0).state_dict(), trained(2.0)
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    restored = tffs.load_checkpoint(tmp_path, into={"optimizer": other.state_dict()})
    other.load_state_dict(restored["optimizer"])
    assert_same(other.state_dict()["state"], saved["state"])
