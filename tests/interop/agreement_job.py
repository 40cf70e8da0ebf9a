"""Two gloo ranks whose loaders agree, or do not. Prints what each case raised on each rank."""

import json
import sys
from itertools import islice

import torch.distributed as dist
import torch.multiprocessing

from tffs.datasets import FileDataset, IndexedDataset, Loader


def cases(folder, rank):
    def loader(pattern="*.txt", **options):
        return Loader(IndexedDataset(f"{folder}/{pattern}"), batch_size=2, **options)

    def state_on_one_rank():
        list(islice(first := loader(shuffle=True), 2))
        resumed = loader(shuffle=True)
        if rank == 0:
            resumed.load_state_dict(first.state_dict())
        list(resumed)

    def evaluation_on_one_rank():
        for _ in range(2):
            if rank == 0:
                list(loader("0.txt", shuffle=True, seed=5))
            for pattern in ["*.txt", "1.txt"][: 2 - rank]:
                list(loader(pattern, shuffle=pattern == "*.txt"))

    def look_on_one_rank():
        shared = loader(shuffle=True)
        if rank == 0:
            next(iter(shared))
        shared.set_epoch(3)
        list(shared)

    def two_batches(ranks):
        shared = loader(shuffle=True)
        if rank in ranks:
            list(islice(shared, 2))
        list(shared)

    share = {"shuffle": True, "seed": rank, "rank": rank, "world_size": 2}
    return {
        "seed": lambda: list(loader(shuffle=True, seed=42 + rank)),
        "seed, with the rank given": lambda: list(loader(**share)),
        "files": lambda: list(loader(f"[0-{rank}].txt")),
        "shares of whole files": lambda: FileDataset(f"{folder}/*.txt", **share),
        "state": state_on_one_rank,
        "evaluation": evaluation_on_one_rank,
        "two batches on one rank": lambda: two_batches([0]),
        "two batches on both": lambda: two_batches([0, 1]),
        "look": look_on_one_rank,
        "unused seed": lambda: list(loader(seed=rank)),
        "seeds in turn": lambda: [list(loader(shuffle=True, seed=seed)) for seed in range(2)],
        "own data": lambda: list(loader(f"{rank}.txt", **{**share, "rank": 0, "world_size": 1})),
    }


def run(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    errors = {}
    for name, case in cases(folder, rank).items():
        try:
            case()
        except ValueError as error:
            errors[name] = str(error)
    dist.all_gather_object(both := [None, None], errors)
    if rank == 0:
        print(json.dumps(both[0] | both[1]), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), 2, start_method="fork")
