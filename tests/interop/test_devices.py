"""The way to and from an accelerator, with stand-ins for one. gpu_job.py is for real ones."""

import subprocess
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import tffs
from tests.support.examples import ROOT
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_same
from tffs.checkpoints.frameworks import destination
from tffs.checkpoints.frameworks.device_copy import DeviceCopier, host_bytes
from tffs.checkpoints.restore import fill
from tffs.checkpoints.save import state_file


def test_the_job_for_gpus_passes_on_the_cpu():
    command = [sys.executable, "-m", "tests.interop.gpu_job", "cpu"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=500)


@pytest.mark.parametrize("device", ["cuda:99", "no-such-device"])
def test_a_device_that_is_not_there_is_an_error(spy, device):
    with pytest.raises(RuntimeError, match="is not available"):
        tffs.load_tensors(f"{spy.url}/m", framework="torch", device=device)
    assert not spy.requests


def test_tensors_move_to_the_device_group_by_group(tmp_path, monkeypatch):
    monkeypatch.setattr(destination, "_GROUP_BYTES", 100)
    state = {f"t{i}": torch.ones(i, 10) for i in range(6)}
    tffs.save_checkpoint(tmp_path / "m", state)
    tffs.save_tensors(tmp_path / "flat", state)
    for name in "m", "flat":
        loaded = tffs.load_checkpoint(tmp_path / name, device="meta")
        assert {key: (value.is_meta, value.shape) for key, value in loaded.items()} == {
            key: (True, value.shape) for key, value in state.items()
        }


class FakeCuda:
    """torch, with a "device" in host memory whose copies happen only when they are waited for."""

    type = "cuda"
    uint8 = torch.uint8

    def __init__(self):
        self.cuda = self
        self.pinned = 0
        self.queue = []
        queue = self.queue

        class DeviceTensor(torch.Tensor):
            def copy_(self, source, non_blocking=False):
                queue.append((self.as_subclass(torch.Tensor), source))

        self.tensor_type = DeviceTensor

    def empty(self, shape, *, dtype, device, pin_memory=False):
        self.pinned += pin_memory
        tensor = torch.zeros(shape, dtype=dtype)
        return tensor.as_subclass(self.tensor_type) if device is self else tensor

    def current_stream(self, device):
        return self

    def record_event(self):
        target, source = self.queue.pop()
        return type("Event", (), {"synchronize": lambda event: target.copy_(source)})()


def test_a_pinned_buffer_is_not_reused_before_its_copy_is_done():
    cuda = FakeCuda()
    staging = DeviceCopier(cuda, cuda, buffer_bytes=16)
    tensors = [torch.rand(5, 7).T, torch.rand(()).bfloat16(), torch.arange(9)]
    moved = [staging.move(tensor) for tensor in tensors]
    staging.finish()
    assert_same([tensor.as_subclass(torch.Tensor) for tensor in moved], tensors)
    assert cuda.pinned == 2


def test_a_part_is_handed_over_once_it_has_arrived_and_the_next_is_on_its_way():
    queued, started = [], []

    class Pinned(torch.Tensor):
        def copy_(self, source, non_blocking=False):
            queued.append((self.as_subclass(torch.Tensor), source.as_subclass(torch.Tensor)))

    class OnCuda(torch.Tensor):
        device = torch.device("cuda")

    def record_event():
        started.append(copy := queued.pop())
        return SimpleNamespace(synchronize=lambda: copy[0].copy_(copy[1]))

    fake = SimpleNamespace(
        uint8=torch.uint8,
        empty=lambda size, *, dtype, device, pin_memory: (
            torch.zeros(size, dtype=dtype).as_subclass(Pinned) if pin_memory else None
        ),
        cuda=SimpleNamespace(current_stream=lambda _: SimpleNamespace(record_event=record_event)),
    )
    parts = [torch.full((2,), n, dtype=torch.uint8).as_subclass(OnCuda) for n in (1, 2, 3)]
    seen = [(part.tolist(), len(started)) for part in host_bytes(fake, parts)]
    assert seen == [([1, 1], 2), ([2, 2], 3), ([3, 3], 3)]


class OffHost(torch.Tensor):
    is_cpu = False
    copied = 0

    def cpu(self):
        OffHost.copied += self.nbytes
        return self.as_subclass(torch.Tensor).clone()


@pytest.mark.parametrize("how", ["save_checkpoint", "save_tensors", "wait", "background"])
def test_a_save_copies_each_tensor_to_the_host_once(tmp_path, monkeypatch, how):
    monkeypatch.setattr(OffHost, "copied", 0)
    plain = {"a": torch.rand(100, 10), "b": torch.rand(50, 10).T}
    state = {name: tensor.as_subclass(OffHost) for name, tensor in plain.items()}
    if how.startswith("save"):
        getattr(tffs, how)(path := tmp_path / "m", state)
    else:
        with tffs.CheckpointManager(tmp_path) as manager:
            manager.save(1, state, wait=how == "wait")
        path = manager.path(1)
    assert OffHost.copied == 6000
    assert_same(tffs.load_tensors(path, framework="torch"), plain)


def test_a_state_that_the_host_has_no_room_for_is_saved_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(state_file, "memory_per_rank", lambda: 4000)
    monkeypatch.setattr(state_file.HostMemory, "take", None)
    tffs.save_checkpoint(tmp_path / "m", (saved := torch.rand(1000)).as_subclass(OffHost))
    assert_same(tffs.load_checkpoint(tmp_path / "m"), saved)


def test_a_group_that_loads_to_devices_holds_little_on_the_host(spy, monkeypatch):
    state = {f"t{index}": torch.rand(1000).bfloat16() for index in range(100)}
    tffs.save_tensors(path := f"{spy.url}/m", state)
    device, empty, allocate, held, totals = object(), torch.empty, fill.allocate, {}, []

    def empty_on_device(*shape, device=None, **options):
        return empty(*shape, **options).as_subclass(OffHost if device else torch.Tensor)

    def counting(size):
        memory = allocate(size)
        held[id(memory)] = size
        weakref.finalize(memory, held.pop, id(memory))
        totals.append(sum(held.copy().values()))
        return memory

    monkeypatch.setattr(destination, "_checked_device", lambda _: device)
    monkeypatch.setattr(torch, "empty", empty_on_device)
    monkeypatch.setattr(fill, "allocate", counting)
    monkeypatch.setattr(fill, "_GROUP_BYTES", 4000)
    load = partial(tffs.load_tensors, path, framework="torch", device="gpu")
    for loaded in on_ranks(2, lambda group: load(group=group)):
        assert {type(tensor) for tensor in loaded.values()} == {OffHost}
        assert_same({name: tensor.cpu() for name, tensor in loaded.items()}, state)
    assert max(totals) <= 2 * 4 * 4000
