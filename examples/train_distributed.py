"""Trains on tar shards, dies in the middle of an epoch, and resumes on fewer ranks.

    torchrun --nproc-per-node 4 examples/train_distributed.py s3://my-bucket/run --die-at 7
    torchrun --nproc-per-node 3 examples/train_distributed.py s3://my-bucket/run --die-at 12
    torchrun --nproc-per-node 2 examples/train_distributed.py s3://my-bucket/run

The last run writes samples.log, with a line for each sample that the final weights were trained on.
Each sample is there once for each epoch. Needs torch.

With --cache DIR each rank has a disk cache of its own, as if on its own machine. A rank keeps its
share of the data, so the epochs after the first fetch nothing.
"""

import argparse
import io
import os
import signal

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after init, it keeps the group alive, and exit can abort.
from torch.nn.parallel import DistributedDataParallel

import tffs
from tffs.datasets import IndexedDataset, Loader, TarWriter

SAMPLES = 1000
FEATURES = 16
BATCH_SIZE = 16
EPOCHS = 2
STEPS_PER_CHECKPOINT = 5


def write_shards(directory):
    """Made-up data: points, each labelled with the side of a plane that it lies on."""
    points = np.random.default_rng(0).standard_normal((SAMPLES, FEATURES), "f4")
    with TarWriter(f"{directory}/{{:03}}.tar", max_size="256KiB") as writer:
        for index, point in enumerate(points):
            writer.write({"__key__": f"{index:04}", "npy": point, "cls": int(point.sum() > 0)})


def decode(sample):
    return sample["__key__"], np.load(io.BytesIO(sample["npy"])), int(sample["cls"])


def report(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(directory, die_at, stop_at):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    checkpoints = tffs.CheckpointManager(f"{directory}/checkpoints", keep=2, group=dist.group.WORLD)
    if rank == 0 and not checkpoints.steps():
        write_shards(f"{directory}/data")
    dist.barrier()

    loader = Loader(
        IndexedDataset(f"{directory}/data/*.tar", index_dir=f"{directory}/index"),
        batch_size=BATCH_SIZE,
        shuffle=True,
        num_workers=2,
        transform=decode,
        collate_fn=torch.utils.data.default_collate,
    )
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    # The log is saved with the weights, so the steps that a kill undoes leave it too.
    step, first_epoch, log = 0, 0, []
    try:
        step, state = checkpoints.restore()
    except FileNotFoundError:
        pass
    else:
        for name, part in parts.items():
            part.load_state_dict(state[name])
        first_epoch = state["epoch"]
        log = [line for lines in state["log"].values[rank::world_size] for line in lines]
        report(f"Resumed at step {step} on {world_size} ranks")

    parallel = DistributedDataParallel(model)
    for epoch in range(first_epoch, EPOCHS):
        loader.set_epoch(epoch)
        before = loader.stats()["bytes_served_store"]
        for keys, points, labels in loader:
            loss = torch.nn.functional.cross_entropy(parallel(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            log += [f"epoch {epoch} step {step:03} ranks {world_size} key {key}\n" for key in keys]
            if step % STEPS_PER_CHECKPOINT == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                checkpoints.save(step, {**state, "epoch": epoch, "log": tffs.PerRank(log)})
                report(f"Saved step {step}, loss {loss.item():.3f}")
            if step == die_at and rank == world_size - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            if step == stop_at:
                report(f"Stopped at step {step}")
                return
        fetched = torch.tensor(loader.stats()["bytes_served_store"] - before)
        dist.all_reduce(fetched)
        report(f"Epoch {epoch} took {fetched.item()} bytes from the store")

    logs = [None] * world_size
    dist.all_gather_object(logs, log)
    if rank == 0:
        with tffs.open(f"{directory}/samples.log", "w") as file:
            file.writelines(sorted(line for lines in logs for line in lines))
    report(f"Finished at step {step}. The samples are in {directory}/samples.log")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="for the data and the checkpoints: a URL or a path")
    parser.add_argument("--die-at", type=int, metavar="STEP", help="kill a rank after this step")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="stop early, with no error")
    parser.add_argument("--cache", metavar="DIR", help="a local folder for the ranks' disk caches")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    if arguments.cache:
        tffs.configure(disk_cache_dir=f"{arguments.cache}/{dist.get_rank()}")
    train(arguments.directory.removesuffix("/"), arguments.die_at, arguments.stop_at)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
