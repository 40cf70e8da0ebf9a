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


def test_ranks_exchange_files_with_torchs_own_storage(bucket, make_fs, tmp_path, caplog):
    url, options = f"{bucket.url}/run", bucket.options()
    command = [sys.executable, dcp_job.__file__, tmp_path, url, json.dumps(options)]
    subprocess.run(command, check=True, timeout=110)
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "stock"))
    fs = make_fs(options=options)
    for path in tmp_path / "stock", url, tmp_path / "alone":
        assert "Left out" not in caplog.text
        assert_same(tffs.load_checkpoint(path, fs=fs), dcp_job.whole_state())
    assert "'model.row', 'plain', 'step'" in caplog.text and "lowest rank" in caplog.text
    (tmp_path / "alone/__3.metadata").unlink()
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
def test_each_layout_of_torchs_writer_is_read(tmp_path, caplog, options):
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
    assert "Left out" not in caplog.text


def test_the_reader_casts_and_fetches_only_what_is_asked_for(spy):
    state = {"wanted": torch.arange(1e5), "other": torch.ones(1 << 20)}
    dcp.save(state, storage_writer=StorageWriter(spy.url))
    loaded = {"wanted": torch.zeros(100_000, dtype=torch.float64)}
    dcp.load(loaded, storage_reader=StorageReader(spy.url))
    assert_same(loaded["wanted"], state["wanted"].double())
    assert fetched(spy) < state["other"].nbytes / 2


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
