"""Four gloo ranks save on a 2-D mesh and load on a 1-D one: python dcp_job.py FOLDER URL OPTIONS"""

import json
import multiprocessing
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh
from torchao.optim.subclass_8bit import OptimState8bit

import tffs
from tests.support.tensors import assert_same
from tffs.integrations.dcp import StorageReader, StorageWriter

RANKS = 4


def whole_state():
    return {
        "model": {
            "grid": torch.arange(35.0).reshape(7, 5),
            "row": torch.arange(3, dtype=torch.bfloat16).reshape(1, 3),
        },
        "plain": torch.arange(4),
        "step": 7,
    }


def sharded(state, mesh, grid, row):
    for name, placements in ("grid", grid), ("row", row):
        state["model"][name] = distribute_tensor(state["model"][name], mesh, placements)
    return state


def run(rank, folder, url, options):
    meeting = os.path.abspath(f"{folder}/meeting")
    dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
    fs = tffs.FileSystem(options=json.loads(options))
    square, line = init_device_mesh("cpu", (2, 2)), init_device_mesh("cpu", (RANKS,))
    state = sharded(whole_state(), square, [Shard(0), Shard(1)], [Shard(0), Replicate()])
    dcp.save(state, checkpoint_id=f"{folder}/stock")
    dcp.save(state, storage_writer=StorageWriter(f"{folder}/ours"))
    dcp.save(state, storage_writer=StorageWriter(f"{folder}/alone"), use_collectives=False)
    dcp.async_save(state, storage_writer=StorageWriter(url, fs=fs)).result()
    for reader in (
        dcp.FileSystemReader(f"{folder}/ours"),
        StorageReader(f"{folder}/stock"),
        StorageReader(url, fs=fs),
    ):
        zeros = {name: value * 0 for name, value in whole_state()["model"].items()}
        loaded = {"model": zeros, "plain": torch.zeros(4, dtype=torch.int64), "step": 0}
        dcp.load(sharded(loaded, line, [Shard(1)], [Shard(1)]), storage_reader=reader)
        loaded["model"] = {name: value.full_tensor() for name, value in loaded["model"].items()}
        torch.testing.assert_close(loaded, whole_state(), rtol=0, atol=0)
    save_stages(rank, folder)
    save_low_bit_state(line, folder)
    dist.barrier()


def stage_state(rank):
    """What differs between ranks, under the same keys."""
    return {"lr": 0.1 * rank, "mean": torch.full((5000,), rank % 2), "same": torch.ones(5000)}


def save_stages(rank, folder):
    path, group = f"{folder}/stages", dist.group.WORLD
    dcp.save(stage_state(rank), checkpoint_id=path, use_collectives=False)
    assert_same(tffs.load_checkpoint(path, group=group), stage_state(rank))
    assert_same(tffs.load_checkpoint(path, into=stage_state(9), group=group), stage_state(rank))
    assert_same(
        tffs.load_tensors(path, framework="torch", group=group)["mean"], stage_state(rank)["mean"]
    )
    path = f"{folder}/mixed"
    dcp.save({"w": torch.zeros(1)}, storage_writer=StorageWriter(path), use_collectives=False)
    old = tffs.read_bytes(f"{path}/__{rank}.metadata")
    dcp.save({"w": torch.ones(1)}, storage_writer=StorageWriter(path), use_collectives=False)
    dcp.load(loaded := {"w": torch.zeros(1)}, storage_reader=StorageReader(path))
    assert loaded["w"] == 1
    dist.barrier()
    if rank == 2:  # As if it had died in the second save.
        tffs.write_bytes(f"{path}/__{rank}.metadata", old)


def save_low_bit_state(mesh, folder):
    def state(value):
        local = OptimState8bit.zeros((2, 256))
        local.codes.fill_(value), local.scale.fill_(value)
        return {"moment": DTensor.from_local(local, mesh, [Shard(0)], run_check=False)}

    path, own = f"{folder}/low-bit", mesh.get_rank() + 1
    dcp.save(state(own), storage_writer=StorageWriter(path))
    dcp.load(first := state(0), storage_reader=StorageReader(path))
    tffs.load_checkpoint(path, into=(second := state(0)), group=dist.group.WORLD)
    for each in first, second:
        local = each["moment"].to_local()
        assert (local.codes == own).all() and (local.scale == own).all()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    context = multiprocessing.get_context("fork")  # torch is imported only once.
    ranks = [
        context.Process(target=run, args=(rank, *sys.argv[1:]), daemon=True)
        for rank in range(RANKS)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(90)
    sys.exit(any(process.exitcode != 0 for process in ranks))
