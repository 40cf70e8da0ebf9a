"""Trains on tar shards with several ranks, saves checkpoints, and resumes mid-epoch.

    torchrun --nproc-per-node 2 examples/train_distributed.py s3://my-bucket/run --stop-at 20
    torchrun --nproc-per-node 2 examples/train_distributed.py s3://my-bucket/run

The second run ends with the very weights that one unbroken run gives. Needs torch and torchdata.
Set TFFS_DISK_CACHE_DIR, and each machine fetches its shards only once.
"""

import argparse
import hashlib
import io
import tarfile

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported after init, it keeps the group alive, and exit can abort.
from torch.nn.parallel import DistributedDataParallel
from torchdata.stateful_dataloader import StatefulDataLoader

import tffs
from tffs.datasets import TarDataset

SHARDS = 8
SAMPLES_PER_SHARD = 128
FEATURES = 16
BATCH_SIZE = 32
EPOCHS = 3
STEPS_PER_CHECKPOINT = 10


def write_shards(directory):
    """Made-up data: points, each labelled with the side of a plane that it lies on."""
    for shard in range(SHARDS):
        path = f"{directory}/shard-{shard:03}.tar"
        if tffs.exists(path):
            continue
        points = np.random.default_rng(shard).standard_normal((SAMPLES_PER_SHARD, FEATURES), "f4")
        with tffs.open(path, "wb") as file, tarfile.open(fileobj=file, mode="w|") as archive:
            for index, point in enumerate(points):
                for extension, data in [
                    ("f32", point.tobytes()),
                    ("cls", b"%d" % (sum(point) > 0)),
                ]:
                    member = tarfile.TarInfo(f"{shard:03}-{index:04}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def collate(samples):
    points = np.stack([np.frombuffer(sample["f32"], "f4") for sample in samples])
    return torch.from_numpy(points), torch.tensor([int(sample["cls"]) for sample in samples])


def report(message):
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(directory, stop_at):
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        write_shards(f"{directory}/data")
    dist.barrier()

    dataset = TarDataset(
        f"{directory}/data/shard-{{000..{SHARDS - 1:03}}}.tar",
        shuffle=True,
        shuffle_buffer=100,
        samples_per_rank=SHARDS * SAMPLES_PER_SHARD // world_size,  # No rank runs out first.
    )
    loader = StatefulDataLoader(
        dataset, batch_size=BATCH_SIZE, num_workers=2, persistent_workers=True, collate_fn=collate
    )
    torch.manual_seed(0)
    model = torch.nn.Linear(FEATURES, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    checkpoints = tffs.CheckpointManager(f"{directory}/checkpoints", keep=2)

    step = first_epoch = 0
    if checkpoints.steps():
        step, state = checkpoints.restore()
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        loader.load_state_dict(state["loaders"][rank])
        first_epoch = state["epoch"]
        report(f"Resumed at step {step}")

    parallel = DistributedDataParallel(model)
    for epoch in range(first_epoch, EPOCHS):
        dataset.set_epoch(epoch)
        for points, labels in loader:
            loss = torch.nn.functional.cross_entropy(parallel(points), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % STEPS_PER_CHECKPOINT == 0:
                loaders = [None] * world_size
                dist.all_gather_object(loaders, loader.state_dict())
                if rank == 0:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    checkpoints.save(step, {**state, "loaders": loaders, "epoch": epoch})
                report(f"Saved step {step}, loss {loss.item():.3f}")
            if step == stop_at:
                report(f"Stopped at step {step}")
                return
    weights = hashlib.sha256(model.weight.detach().numpy().tobytes()).hexdigest()
    report(f"Finished at step {step} with weights {weights[:16]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", help="for the data and the checkpoints: a URL or a path")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="stop early, as if preempted")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    train(arguments.directory.removesuffix("/"), arguments.stop_at)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
