"""What a Loader's ranks fetch when each has a disk cache of its own. They take turns, so only the
bytes mean anything."""

import shutil
import statistics
import time
from functools import partial

from benchmarks import clients
from benchmarks.row import Row, SelfTimed, Work
from benchmarks.rows._loaders import BATCH_SIZE, IMAGES
from benchmarks.targets import AtLeast, AtMost
from benchmarks.venue import Venue

SAMPLES = IMAGES.shards * IMAGES.per_shard
SIZE = SAMPLES * (IMAGES.sample_bytes + 592)  # With a tar header and its padding.


def prepare(venue: Venue) -> None:
    from tffs.datasets import IndexedDataset, TarWriter

    fs = clients.tffs_filesystem(venue.direct())
    for shard in range(IMAGES.shards):
        with TarWriter(venue.url(f"tar/{shard:02}-{{}}.tar"), fs=fs) as tar:
            for number, payload in enumerate(IMAGES.samples(shard)):
                tar.write({"__key__": f"{shard}-{number}", "data": payload})
    IndexedDataset(venue.url("tar/*.tar"), index_dir=venue.url("index"), fs=fs)


def contender(machines: int, earlier_epochs: int, venue: Venue) -> Work:
    from tffs.datasets import IndexedDataset, Loader

    shutil.rmtree(folder := venue.scratch / "disks", ignore_errors=True)
    # With no memory tier, which would hold a share of so small a dataset.
    settings = {"disk_cache_size": int(1.2 * SIZE / machines), "memory_cache_size": 0}
    loaders = []
    for rank in range(machines):
        fs = clients.tffs_filesystem(venue, disk_cache_dir=folder / str(rank), **settings)
        dataset = IndexedDataset(venue.url("tar/*.tar"), index_dir=venue.url("index"), fs=fs)
        share = {"rank": rank, "world_size": machines}
        loaders.append(Loader(dataset, batch_size=BATCH_SIZE, shuffle=True, **share))

    def epoch() -> SelfTimed:
        start = time.perf_counter()
        batches = [[each["__key__"] for each in batch] for loader in loaders for batch in loader]
        full = [batch for batch in batches if len(batch) == BATCH_SIZE]
        classes = statistics.mean(len({key.split("-")[0] for key in batch}) for batch in full)
        keys = {key for batch in batches for key in batch}
        return SelfTimed(time.perf_counter() - start, len(keys), {"classes": classes})

    for _ in range(earlier_epochs):
        epoch()
    return epoch


row = Row(
    title="Epochs of 6,400 samples of 110 kB, on machines whose disks together hold 1.2x that",
    prepare=prepare,
    check=lambda samples, venue: samples == SAMPLES,
    targets=[
        target
        for name in ("tffs-8", "tffs-2")
        for target in [
            AtMost("bytes_down", 1.15 * SIZE, "fetches at most 1.15x the data", f"{name}-first"),
            AtMost("bytes_down", 0.05 * SIZE, "fetches at most 0.05x the data", f"{name}-second"),
            AtLeast("classes", 35, "has at least 35 classes in a batch of 64", f"{name}-second"),
        ]
    ],
    repeats=1,
    contenders={
        f"tffs-{machines}-{name}": partial(contender, machines, earlier)
        for machines in (8, 2)
        for earlier, name in enumerate(["first", "second"])
    },
)
