"""Checkpoints of gloo ranks, on MinIO. ranks_job.py has the cases."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchao.optim import AdamW8bit
from torchao.optim.subclass_8bit import OptimState8bit
from torchao.quantization import Float8WeightOnlyConfig, quantize_

import tffs
from tests.support.examples import ROOT
from tests.support.tensors import assert_same


def run_job(job, bucket, folder):
    command = [sys.executable, "-m", "tests.interop.ranks_job", job, bucket.url, folder]
    environment = os.environ | bucket.server.environment
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=500)


def test_dtensors_are_saved_and_restored_on_any_mesh(bucket, tmp_path):
    run_job("cases", bucket, tmp_path)


def test_fsdp_is_killed_in_a_save_on_four_ranks_and_resumes_on_three(bucket, tmp_path):
    run_job("example", bucket, tmp_path)


def test_objects_resume_at_another_size_and_a_model_is_imported_and_exported(bucket, tmp_path):
    command = [sys.executable, "-m", "tests.interop.objects_job", bucket.url, tmp_path]
    environment = os.environ | bucket.server.environment
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=500)


def test_the_job_for_old_versions_passes_on_this_torch():
    command = [sys.executable, "-m", "tests.interop.any_torch_job"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=500)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("save", [torch.save, lambda s, path: dcp.save(s, checkpoint_id=path)])
def test_objects_take_what_torch_saved(tmp_path, save, steps):
    def build():
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(model.parameters(), lr=torch.rand(()))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def states(objects):
        return {name: each.state_dict() for name, each in objects.items()}

    saved, into = build(), build()
    for _ in range(steps):
        saved["model"](torch.rand(2, 4)).sum().backward()
        saved["optimizer"].step()
        saved["scheduler"].step()
    save(states(saved), tmp_path / "m")
    tffs.load_checkpoint(tmp_path / "m", into=into)
    assert_same(states(into), states(saved))


def test_a_fresh_optimizer_takes_quantized_state(tmp_path):
    def build():
        model = torch.nn.Linear(256, 32)
        return {"model": model, "optimizer": AdamW8bit(model.parameters())}

    with torch.compiler.set_stance("force_eager"):
        (saved := build())["model"](torch.rand(256)).sum().backward()
        saved["optimizer"].step()
        tffs.save_checkpoint(tmp_path / "m", saved)
        tffs.load_checkpoint(tmp_path / "m", into=(into := build()))
    old, new = (each["optimizer"].state[each["model"].weight]["exp_avg"] for each in (saved, into))
    assert_same(new.dequantize(), old.dequantize())


def test_torchaos_tensors_are_restored_through_their_inner_tensors(tmp_path):
    def build(seed, signed=True):
        torch.manual_seed(seed)
        quantize_(model := torch.nn.Linear(32, 32), Float8WeightOnlyConfig())
        (moment := OptimState8bit.zeros((2, 256), signed)).copy_(torch.rand(2, 256))
        return {"model": model.state_dict(), "moment": moment}

    def values(state):
        return [state["model"]["weight"].dequantize(), state["moment"].dequantize()]

    tffs.save_checkpoint(path := tmp_path / "m", saved := build(0))
    restored = tffs.load_checkpoint(path, into=(into := build(1)))
    assert restored["moment"] is into["moment"]
    assert_same(values(into), values(saved))
    assert_same(tffs.load_checkpoint(path)["moment"]["codes"], saved["moment"].codes)
    with pytest.raises(ValueError, match=r"state\['moment'\]: it is a OptimState8bit.*False.*True"):
        tffs.load_checkpoint(path, into=build(1, signed=False))
    torch.save(saved, tmp_path / "pickled")
    tffs.load_checkpoint(tmp_path / "pickled", into=(into := build(1)))
    assert_same(values(into), values(saved))
    with pytest.raises(ValueError, match="one with signed=True"):
        tffs.load_checkpoint(tmp_path / "pickled", into=build(1, signed=False))
    with pytest.raises(TypeError, match="use save_checkpoint"):
        tffs.save_tensors(tmp_path / "flat", saved["model"])


def test_into_fills_torch_tensors_of_any_layout(tmp_path):
    def state(scale):
        grid = torch.arange(12.0).reshape(3, 4) * scale
        return {
            "parameter": torch.nn.Parameter(grid),
            "transposed": grid.bfloat16().T,
            "conjugate": (grid * 1j).conj(),
            "scalar": grid.sum().long(),
            "flags": grid > 5,
        }

    tffs.save_checkpoint(tmp_path / "m", state(1))
    restored = tffs.load_checkpoint(tmp_path / "m", into=(into := state(0)))
    assert all(restored[name] is into[name] for name in into)
    assert_same(into, state(1))
    with pytest.raises(TypeError, match="meta tensor"):
        tffs.load_checkpoint(tmp_path / "m", into={"scalar": torch.empty((), device="meta")})


def test_a_module_that_is_a_dataclass_is_not_taken_for_its_fields(tmp_path):
    @dataclasses.dataclass(eq=False)
    class Net(torch.nn.Module):
        width: int

        def __post_init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(self.width, 1, bias=False)

    tffs.save_checkpoint(tmp_path / "m", {"net": Net(2)})
    assert list(tffs.load_checkpoint(tmp_path / "m")["net"]) == ["layer.weight"]
