"""Writing one large object: through a file object, or (`-whole`) from one buffer in one call."""

import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import crc32c  # noqa: F401 (tffs imports it for its first large write, and imports are not timed)

from benchmarks import clients, fixtures
from benchmarks.floor import PART_BYTES, Floor, split
from benchmarks.link import THIN_BYTES
from benchmarks.row import Row, Work
from benchmarks.targets import Faster, Within, hedging_costs, on_other_links, on_thin_link
from benchmarks.venue import Venue

NAME = "written.bin"
FILE_BYTES = 512 * 2**20
PIECE_BYTES = 4 * 2**20
THREADS = 32
TFFS_PARTS = 24  # As many as it sends at once, until it finds the link wider.
FILE_PEERS = ["s3fs", "smart_open", "pyarrow", "obstore", "s3torchconnector"]
WHOLE_PEERS = ["s3fs-whole", "boto3-whole", "obstore-whole"]


def prepare(venue: Venue) -> None:
    size = THIN_BYTES if venue.link_name == "thin" else FILE_BYTES
    fixtures.write_random_file(venue, NAME, size)


def payload(venue: Venue) -> bytes:
    return (venue.scratch / NAME).read_bytes()


def write_pieces(venue: Venue, open_file: Callable[[], Any], kind: type = bytes) -> Work:
    with (venue.scratch / NAME).open("rb") as source:
        pieces = list(map(kind, iter(lambda: source.read(PIECE_BYTES), b"")))

    def work() -> None:
        with open_file() as file:
            for piece in pieces:
                file.write(piece)

    return work


def check(result: object, venue: Venue) -> bool:
    """Reads the object back, and deletes it so that the next contender cannot pass on it."""
    store = clients.obstore_store(venue.direct())
    key = venue.key(NAME)
    try:
        with ThreadPoolExecutor(8) as pool:
            pieces = pool.map(
                lambda part: store.get_range(key, start=part[0], length=part[1]),
                split(store.head(key)["size"]),
            )
            return fixtures.equals_file(pieces, venue, NAME)
    finally:
        store.delete(key)


row = Row(
    title="Writing 512 MiB",
    prepare=prepare,
    check=check,
    targets=[
        Faster(4, ["s3fs"]),
        Within(1.1, FILE_PEERS),
        Within(1.1, FILE_PEERS + WHOLE_PEERS, subject="tffs-whole"),
        *hedging_costs(0.02, "bytes_up"),
    ],
    link_targets=on_other_links(FILE_PEERS, rough=1.2, tls=1.1, direction="bytes_up")
    | {"wide": [Within(1.25, ["obstore"])], "thin": on_thin_link("boto3-whole", "bytes_up")},
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue)
    return write_pieces(venue, lambda: filesystem.open(venue.url(NAME), "wb"))


@row.contender("tffs-views")
def with_tffs_views(venue: Venue) -> Work:
    """As `torch.save` writes. Unlike `bytes`, a view may change, and so has to be copied."""
    filesystem = clients.tffs_filesystem(venue)
    return write_pieces(venue, lambda: filesystem.open(venue.url(NAME), "wb"), memoryview)


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)
    return write_pieces(venue, lambda: filesystem.open(venue.path(NAME), "wb"))


@row.contender("smart_open")
def with_smart_open(venue: Venue) -> Work:
    open_object = clients.smart_open_opener(venue)
    return write_pieces(venue, lambda: open_object(NAME, "wb"))


@row.contender("pyarrow")
def with_pyarrow(venue: Venue) -> Work:
    filesystem = clients.pyarrow_filesystem(venue)
    return write_pieces(venue, lambda: filesystem.open_output_stream(venue.path(NAME)))


@row.contender("obstore")
def with_obstore(venue: Venue) -> Work:
    from obstore import open_writer

    store = clients.obstore_store(venue)
    key, threads = venue.key(NAME), clients.tuned(venue, THREADS)
    return write_pieces(
        venue, lambda: open_writer(store, key, buffer_size=PART_BYTES, max_concurrency=threads)
    )


@row.contender("s3torchconnector")
def with_s3torchconnector(venue: Venue) -> Work:
    client = clients.s3torchconnector_client(venue)
    return write_pieces(venue, lambda: client.put_object(venue.bucket, venue.key(NAME)))


@row.contender("tffs-whole")
def with_tffs_whole(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue)
    data = payload(venue)
    return lambda: filesystem.write_bytes(venue.url(NAME), data)


@row.contender("s3fs-whole")
def with_s3fs_whole(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue, max_concurrency=THREADS)
    data = payload(venue)
    return lambda: filesystem.pipe_file(venue.path(NAME), data, chunksize=PART_BYTES)


@row.contender("boto3-whole")
def with_boto3_whole(venue: Venue) -> Work:
    from boto3.s3.transfer import TransferConfig

    client = clients.boto3_client(venue)
    config = TransferConfig(max_concurrency=THREADS, multipart_chunksize=PART_BYTES)
    config.max_in_memory_upload_chunks = THREADS  # Or ten parts in flight would be the limit.
    source = io.BytesIO(payload(venue))
    return lambda: client.upload_fileobj(source, venue.bucket, venue.key(NAME), Config=config)


@row.contender("obstore-whole")
def with_obstore_whole(venue: Venue) -> Work:
    store = clients.obstore_store(venue)
    data = payload(venue)
    return lambda: store.put(venue.key(NAME), data, chunk_size=PART_BYTES, max_concurrency=THREADS)


@row.contender("floor-whole")
def with_bare_threads(venue: Venue) -> Work:
    floor = Floor(venue, THREADS)
    data = memoryview(payload(venue))
    return lambda: floor.upload(NAME, data)


@row.contender("floor")
def with_bare_sockets(venue: Venue) -> Work:
    from benchmarks.upload_floor import prepared_upload

    return prepared_upload(venue, NAME, memoryview(payload(venue)), TFFS_PARTS)
