"""Scattered small reads of a large file: one by one, and (`-ranges`) all asked for at once."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.floor import Floor
from benchmarks.row import Row, Work
from benchmarks.targets import Faster, Within
from benchmarks.venue import Venue

READS = 40
READ_BYTES = 4096
SPAN_BYTES = 548_000_000
OFFSETS = random.Random(0).sample(range(SPAN_BYTES), READS)
ENDS = [offset + READ_BYTES for offset in OFFSETS]


def seek_and_read(open_file: Callable[[], Any]) -> Work:
    def work() -> list[bytes]:
        file = open_file()
        pieces = []
        for offset in OFFSETS:
            file.seek(offset)
            pieces.append(file.read(READ_BYTES))
        file.close()
        return pieces

    return work


def check(pieces: list[Any], venue: Venue) -> bool:
    expected: list[bytes] = seek_and_read(lambda: (venue.scratch / GPT2).open("rb"))()
    return list(map(bytes, pieces)) == expected


row = Row(
    title="40 random 4 KiB reads, cold",
    prepare=fixtures.put_gpt2,
    check=check,
    targets=[
        Within(1.2, ["pyarrow"]),
        Faster(8, ["pyarrow"], subject="tffs-ranges"),
        Within(1.2, ["obstore-ranges"], subject="tffs-ranges"),
    ],
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue)
    return seek_and_read(lambda: filesystem.open(venue.url(GPT2), "rb"))


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)
    return seek_and_read(lambda: filesystem.open(venue.path(GPT2)))


@row.contender("s3fs-tuned")
def with_s3fs_uncached(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue, default_cache_type="none")
    return seek_and_read(lambda: filesystem.open(venue.path(GPT2)))


@row.contender("smart_open")
def with_smart_open(venue: Venue) -> Work:
    open_object = clients.smart_open_opener(
        venue, defer_seek=True, buffer_size=READ_BYTES, range_chunk_size=READ_BYTES
    )
    return seek_and_read(lambda: open_object(GPT2, "rb"))


@row.contender("boto3")
def with_boto3(venue: Venue) -> Work:
    client = clients.boto3_client(venue)

    def fetch(start: int, end: int) -> Any:
        span = f"bytes={start}-{end - 1}"
        reply = client.get_object(Bucket=venue.bucket, Key=venue.key(GPT2), Range=span)
        return reply["Body"].read()

    return lambda: list(map(fetch, OFFSETS, ENDS))


@row.contender("obstore")
def with_obstore(venue: Venue) -> Work:
    store = clients.obstore_store(venue)
    key = venue.key(GPT2)
    return lambda: [store.get_range(key, start=offset, length=READ_BYTES) for offset in OFFSETS]


@row.contender("pyarrow")
def with_pyarrow(venue: Venue) -> Work:
    filesystem = clients.pyarrow_filesystem(venue)
    return seek_and_read(lambda: filesystem.open_input_file(venue.path(GPT2)))


@row.contender("s3torchconnector")
def with_s3torchconnector(venue: Venue) -> Work:
    from s3torchconnector import S3ReaderConstructor

    client = clients.s3torchconnector_client(venue)
    unbuffered = S3ReaderConstructor.range_based(buffer_size=0)
    return seek_and_read(
        lambda: client.get_object(venue.bucket, venue.key(GPT2), reader_constructor=unbuffered)
    )


@row.contender("tffs-ranges")
def with_tffs_ranges(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue)
    ranges = [(offset, READ_BYTES) for offset in OFFSETS]
    return lambda: filesystem.read_ranges(venue.url(GPT2), ranges)


@row.contender("s3fs-ranges")
def with_s3fs_ranges(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)
    return lambda: filesystem.cat_ranges([venue.path(GPT2)] * READS, OFFSETS, ENDS)


@row.contender("obstore-ranges")
def with_obstore_ranges(venue: Venue) -> Work:
    store = clients.obstore_store(venue)
    key = venue.key(GPT2)
    pool = ThreadPoolExecutor(READS)  # Its own get_ranges keeps only ten requests in flight.
    return lambda: list(
        pool.map(lambda offset: store.get_range(key, start=offset, length=READ_BYTES), OFFSETS)
    )


@row.contender("floor-ranges")
def with_bare_threads(venue: Venue) -> Work:
    floor = Floor(venue, READS)
    url = floor.sign(GPT2)
    return lambda: floor.receive([(url, offset, READ_BYTES) for offset in OFFSETS])
