"""Checkpoints of gloo ranks, on MinIO. ranks_job.py has the cases."""

import dataclasses
import os
import subprocess
import sys

import pytest
import torch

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

    with pytest.raises(TypeError, match=r"Cannot save state\['net'\]"):
        tffs.save_checkpoint(tmp_path / "m", {"net": Net(2)})
