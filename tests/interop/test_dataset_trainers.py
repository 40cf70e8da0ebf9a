"""Under real loaders and trainers: each sample once an epoch, in a new order, or else an error."""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from tests.interop import trainers_job as job


@pytest.fixture
def runs(tmp_path):
    for first in range(0, job.SAMPLES, 6):
        (tmp_path / f"{first}.txt").write_text("".join(f"{first + n:02}\n" for n in range(6)))
    with warnings.catch_warnings():
        yield job.Runs(tmp_path, "test")


def check(ranks, advice):
    """A run that `advice` names is refused with that advice. Any other is right, and silent."""
    assert advice.keys() <= ranks[0].keys()
    for name in ranks[0]:
        for run in zip(*(results[name] for results in ranks), strict=True):
            epochs = [
                tuple(sample for seen, _ in run for sample in seen[epoch])
                for epoch in range(job.EPOCHS)
            ]
            said = "".join(text for _, text in run)
            is_whole = all(sorted(epoch) == list(range(job.SAMPLES)) for epoch in epochs)
            is_right = is_whole and len(set(epochs)) == job.EPOCHS
            if name in advice:
                assert "Refused: " in said and advice[name] in said, (name, said)
            else:
                assert (is_right, said) == (True, ""), name


@pytest.mark.parametrize("workers", [0, 2])
def test_under_a_stateful_loader(runs, workers):
    job.with_stateful_loader(runs, workers)
    advice = {"next": "Resume with set_epoch(1)", "same, ended": "Go on with set_epoch(1)"}
    check([runs.results], advice | ({"next, last batch": advice["next"]} if workers else {}))


def test_under_lightning(runs):
    job.with_lightning(runs)
    advice = {
        **dict.fromkeys(["plain", "plain, callback"], "use torchdata's StatefulDataLoader"),
        **dict.fromkeys(["stateful", "stateful, callback"], "give the dataset a __len__"),
        "estimated, midway": "estimated_stepping_batches",
    }
    check([runs.results], advice)


def test_under_accelerate_and_trainer_on_two_ranks(runs):
    command = [sys.executable, "-m", job.__name__, runs.folder]
    shared = {
        "WORLD_SIZE": "2",
        "LOCAL_WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    ranks = [
        subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    advice = {
        "split twice": "rank=0, world_size=1",
        "three shards": "Set samples_per_rank",
        "own seeds": "has seed=",
        "own files": "has files=",
        "dispatched, set on loader": "dispatch_batches=False",
        "dispatched, set on dataset": "set_epoch(1) on the prepared loader",
        "dispatched, set on nowhere": "dispatch_batches=False",
        "sharded, set on dataset": "set_epoch(1) on the prepared loader",
        "sharded, set on nowhere": "Call set_epoch(n) first",
        "skipped, unset": "Call set_epoch(n) on the prepared loader",
        "Trainer": "Give the dataset a __len__",
    }
    check([json.loads((runs.folder / f"{rank}.json").read_text()) for rank in "01"], advice)
