"""A made-up index of 100 million samples, over 40 sparse files of one class each.

A sample is a line of zeros, and its length tells its class.
"""

import os
import shutil
import statistics
import tempfile
import time
from itertools import islice
from typing import Any
from unittest.mock import patch

from benchmarks.row import Row, SelfTimed, Work
from benchmarks.targets import AtLeast, AtMost
from benchmarks.venue import Venue

SHARDS, PER_SHARD, SAMPLE_BYTES = 40, 2_500_000, 110_000


def open_dataset(venue: Venue) -> Any:
    from tffs.datasets import IndexedDataset

    return IndexedDataset(f"{venue.scratch}/*.txt", index_dir=venue.scratch / "index")


def prepare(venue: Venue) -> None:
    import numpy

    from tffs.datasets.formats.sample_index import SPAN, FileSummary

    def scan(files: Any, shard: int, progress: Any, wide: None) -> tuple[FileSummary, Any]:
        spans = numpy.empty(PER_SHARD, SPAN)
        spans["size"] = size = SAMPLE_BYTES + shard
        spans["offset"] = numpy.arange(PER_SHARD) * size
        return FileSummary("lines", "ranges", [PER_SHARD], [], []), spans

    for shard in range(SHARDS):
        (path := venue.scratch / f"{shard:02}.txt").touch()
        os.truncate(path, PER_SHARD * (SAMPLE_BYTES + shard))
    with (
        patch("tffs.datasets.index.store.scan", scan),
        patch("tempfile.tempdir", str(venue.scratch)),
    ):
        open_dataset(venue)


row = Row(
    title="Opening an index of 100 million samples, and one of 8 ranks' first 20 batches",
    prepare=prepare,
    check=lambda result, venue: result,
    targets=[
        AtMost("memory_growth", 2e9, "takes under 2 GB", subject="tffs-open"),
        AtMost("first_batch_seconds", 10, "plans an epoch within 10 s"),
        AtLeast("classes", 28, "has at least 28 classes in a batch of 64"),
    ],
    uses_store=False,
    repeats=3,
)


@row.contender("tffs-open")
def first_on_its_machine(venue: Venue) -> Work:
    """Unpacks the index into the file that the machine's other processes will map."""
    import tffs.datasets  # noqa: F401

    tempfile.tempdir = str(venue.scratch)
    for unpacked in venue.scratch.glob("tffs-index-*"):
        shutil.rmtree(unpacked)
    return lambda: len(open_dataset(venue)) == SHARDS * PER_SHARD


@row.contender("tffs")
def first_batches(venue: Venue) -> Work:
    from tffs.datasets import Loader

    tempfile.tempdir = str(venue.scratch)
    loader = Loader(
        open_dataset(venue), batch_size=64, shuffle=True, transform=len, rank=3, world_size=8
    )

    def work() -> SelfTimed:
        start = time.perf_counter()
        batches = [next(iterator := iter(loader))]
        figures = {"first_batch_seconds": time.perf_counter() - start}
        batches += islice(iterator, 19)
        figures["classes"] = statistics.mean(len(set(batch)) for batch in batches)
        return SelfTimed(time.perf_counter() - start, sum(map(len, batches)) == 20 * 64, figures)

    return work
