"""Saves and loads on every GPU of the machine, with NCCL: python -m tests.interop.gpu_job cuda

With "cpu", two gloo ranks run the same cases, which keeps them working where there is no GPU.
"""

import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.testing import assert_close

import tffs
from tffs.datasets import Loader


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def weights(device):
    torch.manual_seed(0)
    large = torch.randn(3000, 3001).to(device)  # More than the pinned buffers hold.
    return {
        "large": large,
        "gaps": large.T[::2],
        "half": torch.randn(9, 5).to(device, torch.bfloat16),
        "conjugate": torch.randn(4, dtype=torch.complex64).to(device).conj(),
        "mask": torch.tensor([True, False], device=device),
        "scalar": torch.tensor(7, device=device),
        "empty": torch.ones(0, 3, device=device),
    }


def every_layout_comes_back(path, device, world):
    state, path = weights(device), f"{path}-{world.rank()}"
    for save in tffs.save_tensors, tffs.save_checkpoint:
        save(path, state)
        assert_equal(tffs.load_tensors(path, framework="torch", device=device), state)
    into = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    tffs.load_checkpoint(path, into=into)
    assert_equal(into, state)


def a_group_loads_straight_to_its_devices(path, device, world):
    tffs.save_checkpoint(path, state := weights(device), group=world)
    assert_equal(tffs.load_tensors(path, framework="torch", device=device, group=world), state)


def a_save_has_the_work_queued_before_it_and_none_after(path, device, world):
    module, counter = torch.get_device_module(device), torch.zeros(1 << 23, device=device)
    with tffs.CheckpointManager(path, group=world) as manager:
        module.synchronize()
        with module.stream(module.Stream()):
            for step in 1, 2:
                for _ in range(50):
                    counter += 1
                manager.save(step, counter, wait=step == 1)
            counter += 1
    for step in 1, 2:
        assert manager.restore(step)[1].unique().tolist() == [50 * step]


def fsdp_trains_while_it_saves(path, device, world):
    def build(seed):
        torch.manual_seed(seed)
        mesh = init_device_mesh(device.type, (world.size(),))
        model = fully_shard(torch.nn.Linear(33, 17, device=device), mesh=mesh)
        return model, torch.optim.AdamW(model.parameters())

    def train(model, optimizer):
        model(torch.ones(2, 33, device=device)).pow(2).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model.weight.full_tensor()

    train(*(first := build(0)))
    with tffs.CheckpointManager(path, group=world) as manager:
        manager.save(1, get_state_dict(*first), wait=False)
        expected = train(*first)
        model, moments = manager.restore(into=get_state_dict(*(second := build(1))))[1]
    set_state_dict(*second, model_state_dict=model, optim_state_dict=moments)
    assert_equal(train(*second), expected)


def a_follower_is_patched_in_every_layout(path, device, world):
    mesh = init_device_mesh(device.type, (world.size(),))

    def build():
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(300, 170, device=device), mesh=mesh)
        return {**weights(device), "gaps": torch.ones(99, 99, device=device).T, "model": model}

    state, live = build(), build()
    with tffs.CheckpointManager(path, deltas=5, keep=1, group=world) as manager:
        for step in range(3):
            for tensor in state["large"], state["gaps"], state["model"].weight.detach().to_local():
                tensor[step::7, ::9] += 1
            state["conjugate"][0] += 1j
            manager.save(step, state, wait=step == 1)
        manager.restore(2, into=live, since=0)
        assert "delta" in manager.path(2)
    for each in state, live:
        each["model"] = each["model"].weight.full_tensor()
    assert_equal(live, state)


def a_loader_pins_its_batches_and_leaves_the_devices_generator(path, device, world):
    expected = torch.manual_seed(0) and torch.rand(3, device=device)
    torch.manual_seed(0)
    is_gpu = device.type == "cuda"
    options = {"transform": torch.tensor, "collate_fn": torch.stack, "pin_memory": is_gpu}
    for workers in 0, 1:
        loader = Loader(range(64), batch_size=4, num_workers=workers, **options)
        assert {batch.is_pinned() for batch in loader} == {is_gpu}
    assert_equal(torch.rand(3, device=device), expected)


def run(kind, rank, size, folder):
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device("cpu")
    torch.get_device_module(device).set_device(device)
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    for case in (
        every_layout_comes_back,
        a_group_loads_straight_to_its_devices,
        a_save_has_the_work_queued_before_it_and_none_after,
        fsdp_trains_while_it_saves,
        a_follower_is_patched_in_every_layout,
        a_loader_pins_its_batches_and_leaves_the_devices_generator,
    ):
        case(f"{folder}/{case.__name__}", device, dist.group.WORLD)
    dist.barrier()
    dist.destroy_process_group()


def main(kind):
    if not (size := torch.cuda.device_count() if kind == "cuda" else 2):
        sys.exit(f"torch {torch.__version__} sees no GPU")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    context = multiprocessing.get_context("spawn" if kind == "cuda" else "fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [context.Process(target=run, args=(kind, r, size, folder)) for r in range(size)]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(300)
                assert process.exitcode == 0
        finally:
            for process in ranks:
                process.kill()
    print(f"{size} ranks on {kind} work with torch {torch.__version__}")


if __name__ == "__main__":
    main(sys.argv[1])
