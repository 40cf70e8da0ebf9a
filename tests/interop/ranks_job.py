"""Runs gloo ranks for test_ranks.py: python -m tests.interop.ranks_job cases|example URL FOLDER

They are forked from this process, so that torch is imported once.
"""

import contextlib
import datetime
import multiprocessing
import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchao.optim.subclass_8bit import OptimState8bit

import tffs
import tffs.cli
from tests.support.buckets import free_port
from tests.support.tensors import assert_same

WHOLE = {
    "grid": torch.arange(35.0).reshape(7, 5),
    "few": torch.arange(3, dtype=torch.bfloat16).reshape(1, 3),
    "none": torch.zeros(0, 2),
}


def launch(size, work):
    """The ranks' exit statuses. One that hangs has None."""
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(size))

    def run(rank):
        os.environ["RANK"] = str(rank)
        work()

    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=run, args=(rank,), daemon=True) for rank in range(size)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
    return [process.exitcode for process in ranks]


def sharded(mesh, placements, scale=1):
    return {
        name: distribute_tensor(whole * scale, mesh, placements, src_data_rank=None)
        for name, whole in WHOLE.items()
    }


def gathered(state):
    return {name: each.full_tensor() for name, each in state.items()}


def any_placements_restore_into_any_others(url, world, line, square):
    layouts = [(line, [Shard(0)]), (line, [Shard(1)]), (line, [Replicate()])]
    layouts += [(square, each) for each in ([Shard(0), Shard(1)], [Shard(0), Shard(0)])]
    layouts += [(square, [Replicate(), Shard(0)]), (square["tp"], [Shard(1)])]
    for saved, restored in zip(layouts, layouts[3:] + layouts[:3], strict=True):
        tffs.save_checkpoint(url, sharded(*saved), group=world)
        assert_same(tffs.load_checkpoint(url), WHOLE)
        tffs.load_checkpoint(url, into=(into := sharded(*restored, 0)), group=world)
        for name, each in sharded(*restored).items():
            assert into[name].to_local().equal(each.to_local())
    assert_same(tffs.load_tensors(url, framework="torch", group=world), WHOLE)


def fsdp_with_tensor_parallelism(url, world, line, square):
    def new_model(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(5, 12), torch.nn.Linear(12, 7))

    model = parallelize_module(
        new_model(0), square["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
    )
    state = get_model_state_dict(fully_shard(model, mesh=square["dp"]))
    assert "Strided" in type(state["0.weight"].placements[0]).__name__
    tffs.save_checkpoint(url, state, group=world)
    expected = dict(new_model(0).state_dict())
    assert_same(dict(tffs.load_checkpoint(url)), expected)
    other = fully_shard(new_model(1), mesh=line)
    tffs.load_checkpoint(url, into=dict(other.named_parameters()), group=world)
    assert_same(gathered(other.state_dict()), expected)


def what_has_no_plain_shards_is_refused(url, world, line, square):
    state = sharded(line, [Shard(0)])
    with pytest.raises(TypeError, match=r"group=torch\.distributed\.group\.WORLD"):
        tffs.save_checkpoint(url, state)
    with pytest.raises(TypeError, match="no final values"):
        tffs.save_checkpoint(url, DTensor.from_local(torch.ones(2), line, [Partial()]), group=world)
    local = torch.ones(1 + (dist.get_rank() == 2))
    uneven = DTensor.from_local(local, line, [Shard(0)], shape=(5,), stride=(1,))
    with pytest.raises(TypeError, match=r"local shape is \[1\], but its placements give \[2\]"):
        tffs.save_checkpoint(url, uneven, group=world)
    own = f"{url}/{square['dp'].get_local_rank()}"
    with pytest.raises(ValueError, match="Pass a group that covers its mesh"):
        tffs.save_checkpoint(own, state, group=square["tp"].get_group())
    tffs.save_checkpoint(own, sharded(square["tp"], [Shard(0)]), group=square["tp"].get_group())
    assert_same(tffs.load_checkpoint(own), WHOLE)


def replicas_that_differ_are_all_kept(url, world, line, square):
    scale = 1 + square["dp"].get_local_rank()
    for layout in (square["tp"], [Shard(0)]), (square, [Replicate(), Shard(1)]):
        tffs.save_checkpoint(url, state := sharded(*layout, scale), group=world)
        tffs.load_checkpoint(url, into=(into := sharded(*layout, 0)), group=world)
        assert all(into[name].to_local().equal(state[name].to_local()) for name in state)
        assert_same(tffs.load_checkpoint(url, differing="first"), WHOLE)


def eight_bit_optimizer_state_is_restored(url, world, line, square):
    def state(seed, mesh, rows):
        torch.manual_seed(seed + mesh.get_local_rank())
        count = len(torch.arange(rows).chunk(mesh.size())[mesh.get_local_rank()])
        local = OptimState8bit.zeros((count, 256))
        local.copy_(torch.randn(count, 256))
        return DTensor.from_local(local, mesh, [Shard(0)], shape=(rows, 256), stride=(256, 1))

    for mesh, rows in (line, 8), (line, 7), (square["tp"], 3):
        tffs.save_checkpoint(url, {"moment": (saved := state(0, mesh, rows))}, group=world)
        into = {"moment": state(9, mesh, rows)}
        assert tffs.load_checkpoint(url, into=into, group=world)["moment"] is into["moment"]
        assert into["moment"].to_local().dequantize().equal(saved.to_local().dequantize())
    with pytest.raises(ValueError, match="shard it as it was saved"):
        tffs.load_checkpoint(url, into={"moment": state(9, square["dp"], 4)}, group=world)


def training_goes_on_beside_background_saves(url, world, line, square):
    managers = [tffs.CheckpointManager(f"{url}/{name}", keep=1, group=world) for name in "ab"]
    state = {"model": sharded(line, [Shard(0)]), "rng": tffs.PerRank(torch.tensor(dist.get_rank()))}
    for step in range(1, 4):
        for manager in managers:
            manager.save(step, state, wait=False)
        for _ in range(10):
            dist.all_reduce(total := torch.ones(3))
            assert total.tolist() == [4, 4, 4]
        state["model"]["grid"] += 1
    for manager in managers:
        step, restored = manager.restore()
        assert manager.steps() == [step] == [3] and restored["rng"].value == dist.get_rank()
        assert_same(restored["model"]["grid"], WHOLE["grid"] + 2)


def the_others_raise_if_a_rank_is_killed(url, world, line, square):
    def die(count):
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    manager = tffs.CheckpointManager(url, keep=1, group=world)
    manager.save(1, sharded(line, [Shard(0)]))
    manager.save(2, sharded(line, [Shard(0)], 2), wait=False, progress=die)
    with pytest.raises(ConnectionError, match="Lost rank"):
        manager.wait()
    assert_same(tffs.CheckpointManager(url).restore(), (1, WHOLE))


def run_cases(url):
    # Far longer than `launch` waits, so that no case passes by timing out.
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=30))
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for case in (
        any_placements_restore_into_any_others,
        fsdp_with_tensor_parallelism,
        what_has_no_plain_shards_is_refused,
        replicas_that_differ_are_all_kept,
        eight_bit_optimizer_state_is_restored,
        training_goes_on_beside_background_saves,
        the_others_raise_if_a_rank_is_killed,
    ):
        case(f"{url}/{case.__name__}", dist.group.WORLD, line, square)
    os._exit(0)


def run_example(url, folder):
    from transformers import LlamaForCausalLM

    from examples import train_fsdp

    def run(size, *arguments):
        sys.argv = ["train_fsdp.py", url, *arguments]
        with open(f"{folder}/{size}.log", "w+") as log, contextlib.redirect_stdout(log):
            statuses = launch(size, train_fsdp.main)
            log.seek(0)
            return statuses, log.read().splitlines()

    statuses, first = run(4, "--die-at", "6")
    assert statuses == [1, 1, 1, -signal.SIGKILL], statuses
    assert first[2].startswith("Saving step 6") and len({line[-16:] for line in first}) == len(
        first
    )
    statuses, second = run(3)
    assert statuses == [0, 0, 0], statuses
    assert second[0] == first[1].replace("Saving", "Restored") and "step 4" in second[0], second

    assert tffs.cli.main(["cp", "-r", f"{url}/export", f"{folder}/model"]) == 0
    model, found = LlamaForCausalLM.from_pretrained(f"{folder}/model", output_loading_info=True)
    assert not any(found.values()), found
    manager = tffs.CheckpointManager(f"{url}/checkpoints")
    assert_same(dict(model.state_dict()), dict(manager.restore(keys=["model"])[1]["model"]))
    assert {name[:6] for name in tffs.listdir(f"{url}/checkpoints")} == {"step-6", "step-8"}


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    job, url, folder = sys.argv[1:]
    if job == "cases":
        statuses = launch(4, lambda: run_cases(url))
        assert statuses == [0, 0, -signal.SIGKILL, 0], statuses
    else:
        run_example(url, folder)
