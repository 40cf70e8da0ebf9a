"""Followers of a trainer's deltas, with torch."""

import os
import subprocess
import sys

import pytest
import torch

import tffs
from tests.support.examples import ROOT


def test_early_late_and_restarted_followers_end_with_the_trainers_weights(bucket):
    ended = subprocess.run(
        [sys.executable, ROOT / "examples" / "publish_weights.py", f"{bucket.url}/run"],
        env={**os.environ, **bucket.server.environment},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr[-5000:]
    digests = [line.split("digest ")[1][:16] for line in ended.stdout.splitlines()]
    assert len(digests) == 4 and len(set(digests)) == 1
    keys = bucket.keys()
    steps = sorted(int(key.split(".")[0].removeprefix("run/step-")) for key in keys)
    assert steps == sorted([*range(85, 101), 99, 100])


@pytest.mark.parametrize("since", [None, 0])
def test_a_model_that_was_made_under_inference_mode_is_filled_outside_it(tmp_path, since):
    model, manager = torch.nn.Linear(64, 64), tffs.CheckpointManager(tmp_path, deltas=1)
    with torch.inference_mode():
        live = torch.nn.Linear(64, 64)
        live.weight = torch.nn.Parameter(model.weight.T.contiguous().T)  # Filled through torch.
    for step in range(2):
        model.weight.data[step] += 1
        manager.save(step, model)
    manager.restore(into=live, since=since)
    torch.testing.assert_close(live.state_dict(), model.state_dict(), rtol=0, atol=0)
