"""What the rows of a DataLoader's epoch share."""

import shutil
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks import clients
from benchmarks.row import Row, Work
from benchmarks.targets import AtMost
from benchmarks.venue import Venue

BATCH_SIZE = 64

NO_REQUEST_LATER = [
    AtMost("requests", 0, "makes no request, from the disk tier", subject="tffs-second"),
    AtMost("requests", 0, "makes no request, from memory", subject="tffs-second-memory"),
]


def checksums(payloads: Iterable[bytes]) -> list[int]:
    return [zlib.crc32(payload) for payload in payloads]


def epoch(dataset: Any, payload: Callable[[Any], bytes], workers: int = 2) -> Work:
    """One pass, the start of the workers included. Only checksums leave the workers."""
    from torch.utils.data import DataLoader

    loader = DataLoader(
        dataset,
        batch_size=BATCH_SIZE,
        num_workers=workers,
        collate_fn=lambda batch: checksums(map(payload, batch)),
        multiprocessing_context="fork" if workers else None,
    )
    return lambda: sorted(checksum for batch in loader for checksum in batch)


def add_tffs(row: Row, make: Callable[[Venue, Any], Any], payload: Callable[[Any], bytes]) -> None:
    """Adds the first epoch, and the second from each tier. `make(venue, fs)` is the dataset."""

    @row.contender("tffs")
    def first(venue: Venue) -> Work:
        directory = venue.scratch / "epoch-cache"
        shutil.rmtree(directory, ignore_errors=True)
        filesystem = clients.tffs_filesystem(venue, disk_cache_dir=directory)
        return epoch(make(venue, filesystem), payload)

    @row.contender("tffs-second")
    def second(venue: Venue) -> Work:
        work = first(venue)
        work()
        return work

    @row.contender("tffs-second-memory")
    def second_with_no_workers(venue: Venue) -> Work:
        work = epoch(make(venue, clients.tffs_filesystem(venue)), payload, workers=0)
        work()
        return work
