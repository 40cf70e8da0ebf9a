"""Small reads of an open file that is wholly cached: the client's own overhead."""

import random
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.row import Row, Work
from benchmarks.targets import AtMost, Within
from benchmarks.venue import Venue

NAME = "cached.bin"
FILE_BYTES = 64 * 2**20
READ_BYTES = 4096
READS = 200_000


def offsets() -> list[int]:
    return random.Random(0).choices(range(FILE_BYTES - READ_BYTES), k=READS)


def prepare(venue: Venue) -> None:
    fixtures.write_random_file(venue, NAME, FILE_BYTES)
    fixtures.put_file(venue, NAME)


def seek_and_read(file: Any) -> Work:
    while file.read(2**20):  # Fills the cache.
        pass
    positions = offsets()

    def work() -> Any:
        for position in positions:
            file.seek(position)
            file.read(READ_BYTES)
        return file

    return work


def check(file: Any, venue: Venue) -> bool:
    """Repeats the reads, since keeping the timed ones would time the allocator instead."""
    original = (venue.scratch / NAME).read_bytes()
    for position in offsets():
        file.seek(position)
        if file.read(READ_BYTES) != original[position : position + READ_BYTES]:
            return False
    return True


row = Row(
    title="Cached seek and 4 KiB read",
    prepare=prepare,
    check=check,
    targets=[Within(1, ["open"]), AtMost("requests", 0, "makes no request")],
    operations=READS,
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    return seek_and_read(clients.tffs_filesystem(venue).open(venue.url(NAME), "rb"))


@row.contender("open")
def with_builtin_open(venue: Venue) -> Work:
    return seek_and_read((venue.scratch / NAME).open("rb"))


@row.contender("open-unbuffered")
def with_builtin_open_unbuffered(venue: Venue) -> Work:
    return seek_and_read((venue.scratch / NAME).open("rb", buffering=0))


@row.contender("s3fs-tuned")
def with_s3fs_blockcache(venue: Venue) -> Work:
    # Its default cache holds one block, so it would go back to the store on most seeks.
    filesystem = clients.s3fs_filesystem(venue, default_cache_type="blockcache")
    return seek_and_read(filesystem.open(venue.path(NAME), block_size=8 * 2**20))
