"""A local file in the kernel's cache: in 8 MiB reads, and (`-whole`) in one."""

from collections.abc import Callable
from typing import Any

from benchmarks import fixtures
from benchmarks.row import Row, Work
from benchmarks.scanning import scan
from benchmarks.targets import Within
from benchmarks.venue import Venue

NAME = "local.bin"
WARM_UP = "local-warm-up.bin"
FILE_BYTES = 512 * 2**20
PIECE_BYTES = 8 * 2**20
WHOLE = -1


def prepare(venue: Venue) -> None:
    fixtures.write_random_file(venue, NAME, FILE_BYTES)
    fixtures.write_random_file(venue, WARM_UP, 64)


def read_with(open_file: Callable[..., Any], venue: Venue, piece_bytes: int) -> Work:
    with open_file(venue.scratch / WARM_UP, "rb") as file:
        file.read()
    return scan(lambda: open_file(venue.scratch / NAME, "rb"), piece_bytes)


row = Row(
    title="Large reads of a local 512 MiB file",
    prepare=prepare,
    check=lambda result, venue: result.is_right(venue, NAME),
    targets=[Within(1.2, ["open"]), Within(1.2, ["open-whole"], subject="tffs-whole")],
    uses_store=False,
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    import tffs

    return read_with(tffs.open, venue, PIECE_BYTES)


@row.contender("open")
def with_builtin_open(venue: Venue) -> Work:
    return read_with(open, venue, PIECE_BYTES)


@row.contender("tffs-whole")
def with_tffs_whole(venue: Venue) -> Work:
    import tffs

    return read_with(tffs.open, venue, WHOLE)


@row.contender("open-whole")
def with_builtin_open_whole(venue: Venue) -> Work:
    return read_with(open, venue, WHOLE)
