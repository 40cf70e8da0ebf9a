"""Many ranks on whichever torch is installed: python -m tests.interop.any_torch_job

It needs nothing but torch and tffs, so that CI can run it on the oldest supported torch too.
"""

import multiprocessing
import os
import sys
import tempfile
from unittest import TestCase, mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.testing import assert_close

import tffs
from tffs.integrations.dcp import StorageReader, StorageWriter

SIZE = 4
raises = TestCase().assertRaisesRegex


def new_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7))


def trained(model, rate=0.1):
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
    torch.manual_seed(dist.get_rank())
    model(torch.randn(4, 5)).pow(3).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def whole(model):
    state = model.state_dict().items()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state}


def ddp_with_batch_norm(path, world):
    model = torch.nn.parallel.DistributedDataParallel(new_model(0))
    state = {"model": model.module.state_dict(), "optimizer": trained(model).state_dict()}
    with tffs.CheckpointManager(path, group=world) as manager:
        manager.save(1, state, wait=False)
    other = new_model(1)
    optimizer = torch.optim.AdamW(other.parameters())
    into = {"model": other.state_dict(), "optimizer": optimizer.state_dict()}
    optimizer.load_state_dict(manager.restore(into=into)[1]["optimizer"])
    assert_close(other.state_dict(), state["model"])
    assert_close(optimizer.state_dict()["state"], state["optimizer"]["state"])
    with raises(ValueError, "running_mean.*differing='first'"):
        tffs.load_checkpoint(manager.path(1))
    dist.broadcast(model.module[1].running_mean, 0)
    first = tffs.load_checkpoint(manager.path(1), differing="first")["model"]
    assert_close(first["1.running_mean"], model.module[1].running_mean)


def pipeline_stages_get_their_own_optimizers(path, world):
    def stage(rate):
        model = torch.nn.Sequential()
        model.add_module(f"layer{dist.get_rank()}", torch.nn.Linear(5, 2))
        return model, trained(model, rate)

    saved, restored = stage(0.1 * (1 + dist.get_rank())), stage(9.0)
    tffs.save_checkpoint(path, get_state_dict(*saved), group=world)
    weights, moments = tffs.load_checkpoint(path, into=get_state_dict(*restored), group=world)
    set_state_dict(*restored, model_state_dict=weights, optim_state_dict=moments)
    assert restored[1].param_groups[0]["lr"] == saved[1].param_groups[0]["lr"]
    assert_close(restored[1].state_dict()["state"], saved[1].state_dict()["state"])


def fsdp_restores_on_another_mesh(path, world):
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(new_model(0), mesh=square)
    other = fully_shard(new_model(1), mesh=init_device_mesh("cpu", (SIZE,)))
    tffs.save_checkpoint(path, model.state_dict(), group=world)
    tffs.load_checkpoint(path, into=other.state_dict(), group=world)
    assert_close(whole(other), whole(model))
    assert_close(tffs.load_tensors(path, framework="torch", group=world), whole(model))


def dcp_takes_our_storage(path, world):
    mesh = init_device_mesh("cpu", (SIZE,))
    other = fully_shard(new_model(2), mesh=mesh)
    for seed in 0, 1:
        model = fully_shard(new_model(seed), mesh=mesh)
        dcp.save(model.state_dict(), storage_writer=StorageWriter(path))
    dcp.load(other.state_dict(), storage_reader=StorageReader(path))
    assert_close(whole(other), whole(model))
    assert_close(tffs.load_tensors(path, framework="torch"), whole(model))


def what_is_not_supported_is_named(path, world):
    spec = ChunkShardingSpec(0, [f"rank:{rank}/cpu" for rank in range(SIZE)])
    state = {"w": sharded_tensor.ones(spec, (8, 2))}
    with raises(TypeError, r"state\['w'\]: it is a ShardedTensor.*fully_shard"):
        tffs.save_checkpoint(path, state, group=world)
    tffs.save_checkpoint(path, {"w": torch.ones(8, 2)}, group=world)
    with raises(TypeError, r"state\['w'\]: it is a ShardedTensor"):
        tffs.load_checkpoint(path, into=state, group=world)
    with mock.patch("torch.__version__", "2.5.1+cu121"), raises(ImportError, "2.6 or later"):
        tffs.CheckpointManager(path, group=world)
    with (
        mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0"),
        raises(ConnectionError, "set GLOO_SOCKET_IFNAME"),
    ):
        tffs.CheckpointManager(path, group=world)


def ranks_connect_only_to_rank_0_and_with_no_collective(path, world):
    with mock.patch.object(dist, "ProcessGroupGloo", wraps=dist.ProcessGroupGloo) as gloo:
        before = world._get_sequence_number_for_group()
        tffs.CheckpointManager(path, group=world).save(1, torch.ones(2))
    assert world._get_sequence_number_for_group() == before
    assert [call.args[2] for call in gloo.call_args_list] == [2] * (1 if world.rank() else SIZE - 1)


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=SIZE)
    for case in (
        ddp_with_batch_norm,
        pipeline_stages_get_their_own_optimizers,
        fsdp_restores_on_another_mesh,
        dcp_takes_our_storage,
        what_is_not_supported_is_named,
        ranks_connect_only_to_rank_0_and_with_no_collective,
    ):
        case(f"{folder}/{case.__name__}", dist.group.WORLD)
    dist.barrier()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # Its slow imports are made once, before the fork.
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=run, args=(r, folder), daemon=True) for r in range(SIZE)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(200)
            assert process.exitcode == 0
    print(f"Many ranks work with torch {torch.__version__}")


if __name__ == "__main__":
    main()
