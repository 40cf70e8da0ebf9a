"""Each tier's hits as a share of the optimum's, through a real FileSystem.

The targets are 88% on average and 60% on each trace. It counts bytes, so load does not disturb it.
"""

import argparse
import gzip
import lzma
import math
import random
import statistics
import struct
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import tffs
from tffs.cache.disk.entries import BLOCKS_PER_ENTRY
from tffs.cache.names import FileKey
from tffs.cache.simulator import accesses_of, replay
from tffs.cache.traces import Read

LEAST_MEAN, LEAST_EACH = 0.88, 0.60

# Small, to be quick. With its header, it wastes as much of the disk as a default block does.
BLOCK = 16 * 1024 - 256


class Workload(NamedTuple):
    reads: list[Read]
    blocks: int  # The cache's size.


def public_workloads(folder: Path, scale: float) -> Iterator[tuple[str, Workload]]:
    """Traces from Caffeine's simulator: those of the LIRS paper, and two of cache2k's."""
    for path in sorted(folder.glob("*.trace.[gx]z")):
        if path.suffix == ".gz":
            lines = gzip.decompress(path.read_bytes()).split()
            keys, blocks = [int(line) for line in lines if line.isdigit()], 1000
        else:
            with lzma.open(path) as packed:
                keys = [key for (key,) in struct.iter_unpack(">i", packed.read(4 * 150_000))]
            blocks = len(set(keys)) // 10
        # The keys are unrelated, so no two share an entry of the disk tier.
        places = {key: n * BLOCKS_PER_ENTRY for n, key in enumerate(dict.fromkeys(keys))}
        file = _file("keys", len(places) * BLOCKS_PER_ENTRY)
        reads = [Read(file, places[key] * BLOCK, BLOCK) for key in keys]
        yield path.name.partition(".")[0], Workload(reads, int(blocks * scale))


def generated_workloads(blocks: int, seed: int) -> Iterator[tuple[str, Workload]]:
    for name, generate in _GENERATORS.items():
        yield name, Workload(generate(blocks, random.Random(seed)), blocks)


def _epochs(
    ratio: float, count: int, blocks: int, rng: random.Random, name: str = ""
) -> list[Read]:
    shards = _shards(name, int(ratio * blocks), rng)
    return [shard for _ in range(count) for shard in rng.sample(shards, len(shards))]


def _model_beside_a_scan(blocks: int, rng: random.Random) -> list[Read]:
    model = _whole("model", blocks // 2)
    return [read for n in range(8) for read in (model, *_shards(f"{n}-", 2 * blocks, rng))]


def _parquet(blocks: int, rng: random.Random) -> list[Read]:
    """Each query reads the footer, two columns that all use, and one other, of every file."""
    files, reads = [_file(str(n), 24) for n in range(blocks // 5)], []
    for _ in range(8):
        columns = 23, 0, 1, rng.randrange(2, 23), rng.randrange(2, 23)
        for file in rng.sample(files, len(files)):
            reads += [Read(file, column * BLOCK, BLOCK) for column in columns]
    return reads


def _zipf_models(blocks: int, rng: random.Random) -> list[Read]:
    models = [_whole(str(n), rng.randint(blocks // 20, blocks // 6)) for n in range(40)]
    return rng.choices(models, [1 / rank for rank in range(1, 41)], k=200)


_GENERATORS: dict[str, Callable[[int, random.Random], list[Read]]] = {
    "epochs over 1.2x": lambda blocks, rng: _epochs(1.2, 6, blocks, rng),
    "epochs over 2x": lambda blocks, rng: _epochs(2, 6, blocks, rng),
    "epochs over 5x": lambda blocks, rng: _epochs(5, 4, blocks, rng),
    "one order over 2x": lambda blocks, rng: _shards("", 2 * blocks, rng) * 6,
    "model beside a scan": _model_beside_a_scan,
    "Parquet": _parquet,
    "zipf models": _zipf_models,
    "new datasets": lambda blocks, rng: [
        read for name in "abcd" for read in _epochs(0.8, 5, blocks, rng, name)
    ],
}


def _shards(prefix: str, blocks: int, rng: random.Random) -> list[Read]:
    return [_whole(f"{prefix}{n}", rng.randint(1, 19)) for n in range(blocks // 10)]


def _file(name: str, blocks: int) -> FileKey:
    return FileKey(("", name), "", blocks * BLOCK)


def _whole(name: str, blocks: int) -> Read:
    return Read(_file(name, blocks), 0, blocks * BLOCK)


def tier_shares(workload: Workload) -> dict[str, float]:
    tiers = "memory", "disk"
    return _shares(workload, {tier: _fetched_through(tier, workload) for tier in tiers})


def simulated_shares(workload: Workload) -> dict[str, float]:
    policies = {"simulated": "tffs", "LRU": "LRU"}
    return _shares(workload, {name: _replayed(each, workload) for name, each in policies.items()})


def _shares(workload: Workload, fetched: dict[str, int]) -> dict[str, float]:
    total = sum(read.length for read in workload.reads)
    best = total - _replayed("optimum", workload)
    return {name: (total - count) / best for name, count in fetched.items()}


def _replayed(policy: str, workload: Workload) -> int:
    return replay(accesses_of(workload.reads, BLOCK), workload.blocks * BLOCK, policy).bytes_fetched


def _fetched_through(tier: str, workload: Workload) -> int:
    """The store is a folder of sparse files. A whole file is streamed, with read-ahead."""
    reads, capacity = workload.reads, workload.blocks * BLOCK
    with (
        tempfile.TemporaryDirectory() as folder,
        tffs.FileSystem(
            block_size=BLOCK,
            memory_cache_size=capacity if tier == "memory" else 0,
            disk_cache_dir=f"{folder}/tier" if tier == "disk" else None,
            disk_cache_size=capacity,
            stat_ttl=math.inf,
            hedge=False,
            options={"file": {"cache": True}},
        ) as fs,
    ):
        for file in {read.file for read in reads}:
            with open(f"{folder}/{file.name[1]}", "wb") as sparse:
                sparse.truncate(file.size)
        for file, offset, length, *_ in reads:
            if length < file.size:
                fs.read_bytes(f"{folder}/{file.name[1]}", offset, length)
                continue
            with fs.open(f"{folder}/{file.name[1]}", "rb") as stream:
                while stream.read(BLOCK):
                    pass
        return fs.metrics()["bytes_fetched"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.admission", description=__doc__)
    parser.add_argument("traces", nargs="?", type=Path, help="a folder of *.trace.gz and .xz")
    parser.add_argument("--scale", type=float, default=1, help="a factor for every cache's size")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    workloads = dict(generated_workloads(int(1000 * arguments.scale), arguments.seed))
    if arguments.traces:
        if not (public := dict(public_workloads(arguments.traces, arguments.scale))):
            parser.error(f"{arguments.traces} has no traces")
        workloads |= public
    rows = []
    for name, workload in workloads.items():
        rows.append(shares := tier_shares(workload) | simulated_shares(workload))
        if len(rows) == 1:
            print(f"{'':20}", *(f"{column:>10}" for column in shares))
        _print_row(name, shares)
    means = {column: statistics.mean(row[column] for row in rows) for column in rows[0]}
    worst = {column: min(row[column] for row in rows) for column in rows[0]}
    _print_row("mean", means)
    _print_row("worst", worst)
    if any(means[tier] < LEAST_MEAN or worst[tier] < LEAST_EACH for tier in ("memory", "disk")):
        sys.exit("A target is missed.")


def _print_row(name: str, shares: dict[str, float]) -> None:
    print(f"{name:20}", *(f"{share:>10.1%}" for share in shares.values()), flush=True)


if __name__ == "__main__":
    main()
