"""Many large files, each opened, read in order for a while, and left open."""

from collections.abc import Callable
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.row import Row, Work
from benchmarks.targets import AtMost
from benchmarks.venue import Venue

FILES = 300
NAME = "open-files/{}"
FILE_BYTES = 16 * 2**20
PIECE_BYTES = 256 * 2**10
PIECES = 4


def prepare(venue: Venue) -> None:
    fixtures.write_random_file(venue, "open-file.bin", FILE_BYTES)
    data = (venue.scratch / "open-file.bin").read_bytes()
    fixtures.put_objects(venue, {NAME.format(number): data for number in range(FILES)})


def keep_open(open_file: Callable[[str], Any], venue: Venue) -> Work:
    with (venue.scratch / "open-file.bin").open("rb") as original:
        expected = [original.read(PIECE_BYTES) for _ in range(PIECES)]

    def work() -> bool:
        files, is_right = [], True
        for number in range(FILES):
            files.append(open_file(NAME.format(number)))
            is_right &= all(files[-1].read(PIECE_BYTES) == piece for piece in expected)
        return is_right

    return work


row = Row(
    title="300 files of 16 MiB open at once, 1 MiB read from each",
    prepare=prepare,
    check=lambda result, venue: result,
    targets=[AtMost("peak_memory", 256 * 2**20, "stays within 256 MiB on a 128 MiB budget")],
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue, memory_cache_size="128MiB")
    return keep_open(lambda name: filesystem.open(venue.url(name), "rb"), venue)


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)
    return keep_open(lambda name: filesystem.open(venue.path(name)), venue)
