"""Lightning runs on two ranks that are killed or denied in a save, and resume elsewhere.

Each rank is a forked child with empty folders of its own, whose paths are the same on every rank.
`python -m tests.interop.lightning_job FOLDER` needs an empty `my-bucket`.
"""

import itertools
import os
import re
import sys
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import tffs
from tests.support import faults
from tests.support.buckets import free_port
from tests.support.hostile import HostileProxy
from tests.support.waiting import Child
from tffs.datasets import IndexedDataset, Loader
from tffs.integrations.lightning import Checkpoints

BUCKET, SAMPLES = "s3://my-bucket", list(range(12))
SCORES = [3.0, 1.0, 2.0]
STRATEGIES = {
    "ddp": lambda: "ddp",
    "sharded": ModelParallelStrategy,
    "gathered": partial(ModelParallelStrategy, save_distributed_checkpoint=False),
}


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.seen = torch.nn.Linear(1, 4), []

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        self.seen += [(self.current_epoch, int(line)) for line in batch]
        return self.layer(torch.tensor([[float(line)] for line in batch])).square().mean()

    def on_train_epoch_end(self):
        self.log("score", SCORES[self.current_epoch])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def start(ranks, work, *arguments):
    def run(rank):
        os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
        os.mkdir("tmp")
        tempfile.tempdir = "/proc/self/cwd/tmp"
        os.environ.update(NODE_RANK=str(rank), LOCAL_RANK="0", MACHINES=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, XDG_CACHE_HOME=os.getcwd())
        tffs.configure()
        result = work(*arguments)
        assert not [*Path("tmp").rglob("*.ckpt"), *Path().glob("s3:")]
        return result

    port = str(free_port())
    return [Child(partial(run, rank), seconds=400) for rank in range(ranks)]


def on_machines(ranks, work, *arguments):
    return [child.result() for child in start(ranks, work, *arguments)]


def fit(strategy, run, checkpoint=None, batch_size=2, **options):
    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=int(os.environ["MACHINES"]),
        devices=1,
        strategy=STRATEGIES[strategy](),
        callbacks=[run],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": len(SCORES), **options},
    )
    dataset = IndexedDataset(f"{BUCKET}/data.txt")
    loader = Loader(dataset, batch_size=batch_size, shuffle=True)
    trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
    return model.seen


def train(strategy, name, endpoint=None):
    """Returns the best model, and what the run's folder holds."""
    tffs.configure(options={"s3": {"endpoint_url": endpoint}} if endpoint else {})
    run = Checkpoints(f"{BUCKET}/{name}", monitor="score", save_last=True)
    fit(strategy, run, run.latest())
    assert run.best_model_path == f"{BUCKET}/{name}/epoch=1-step=6.ckpt"
    tffs.invalidate()
    best = tffs.load_tensors(run.best_model_path, keys=["state_dict.layer.weight"])
    names = [each.replace("-v1", "") for each in tffs.listdir(f"{BUCKET}/{name}")]
    return best["state_dict.layer.weight"].tolist(), names


def is_write(request):
    return request.method in ("PUT", "POST", "DELETE")


def killed_in_an_upload(proxy):
    def hold(exchange):
        arrived.set()
        exchange.hang()

    arrived = threading.Event()
    proxy.script(hold, on=lambda request: is_write(request) and "step%3D6" in request.target)
    ranks = start(2, train, "ddp", "killed", proxy.endpoint)
    assert arrived.wait(300)
    for rank in ranks:
        rank.kill()
    resumed, whole = on_machines(2, lambda: (train("ddp", "killed"), train("ddp", "whole")))[0]
    assert resumed == whole and whole[1] == ["epoch=1-step=6.ckpt", "last.ckpt", "latest.json"]


def denied_at_any_write(proxy):
    """In the run `cut-STRATEGY-N`, every write after the first N is denied."""

    def is_denied(request):
        run = is_write(request) and re.search(
            rb"cut-\w+-(\d+)/", request.target.encode() + request.body
        )
        if run:
            writes[run[0]] += 1
        return run and writes[run[0]] > int(run[1])

    def work(strategy, stride):
        whole = train(strategy, f"{strategy}-whole")
        for cut in itertools.count(0, stride):
            try:
                train(strategy, f"cut-{strategy}-{cut}", proxy.endpoint)
            except OSError as error:
                assert "AccessDenied" in str(error) or "Another rank" in str(error)
            else:
                return cut
            best, names = train(strategy, f"cut-{strategy}-{cut}")
            # Only a cut between a save and the removal that follows it leaves the older one.
            assert best == whole[0] and 0 <= len(names) - len(whole[1]) <= 1, (cut, names)

    writes = Counter()
    proxy.script(faults.refuse(403, "AccessDenied"), on=is_denied, times=None)
    for cuts in on_machines(2, lambda: [work("sharded", 7), work("gathered", 7)]):
        assert min(cuts) > 7


def resumed_at_another_size():
    def work(strategy, **options):
        folder = f"resized-{strategy}-{os.environ['NODE_RANK']}"  # Rank 0's is the one that counts.
        run = Checkpoints(f"{BUCKET}/{folder}", every_n_train_steps=1)
        return fit(strategy, run, run.latest(), **options)

    def both(**options):
        return [work(strategy, **options) for strategy in ("ddp", "sharded")]

    results = on_machines(2, partial(both, max_steps=4)) + on_machines(
        1, partial(both, batch_size=5)
    )
    for seen in zip(*results, strict=True):
        assert sorted(itertools.chain(*seen)) == list(itertools.product(range(3), SAMPLES))


def refused_without_the_callback():
    def work():
        tffs.register_fsspec("s3")
        with pytest.raises(ValueError, match=r"local folder.*lightning\.Checkpoints"):
            fit("sharded", ModelCheckpoint(f"{BUCKET}/refused"))

    on_machines(1, work)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # Imports much, which every child would do again.
    tffs.write_bytes(f"{BUCKET}/data.txt", "\n".join(map(str, SAMPLES)).encode())
    with HostileProxy({"endpoint_url": os.environ["AWS_ENDPOINT_URL"], "verify": None}) as proxy:
        refused_without_the_callback()
        resumed_at_another_size()
        killed_in_an_upload(proxy)
        denied_at_any_write(proxy)
