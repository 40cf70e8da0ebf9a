"""GPT-2's file from start to end, through a file object, in small reads."""

from types import SimpleNamespace

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.floor import Floor, split
from benchmarks.row import Row, Work
from benchmarks.scanning import scan
from benchmarks.targets import AtMost, Faster, Within, hedging_costs, on_other_links, on_thin_link
from benchmarks.venue import Venue

PIECE_BYTES = 256 * 2**10
WITHIN_BUDGET = AtMost("memory_growth", 512 * 2**20, "memory growth within its budget")

row = Row(
    title="GPT-2's file in 256 KiB reads",
    prepare=fixtures.put_gpt2,
    check=lambda result, venue: result.is_right(venue, GPT2),
    targets=[
        Faster(5, ["s3fs"]),
        Within(1, ["s3torchconnector"]),
        WITHIN_BUDGET,
        *hedging_costs(0.02),
    ],
    link_targets=on_other_links(["s3torchconnector", "obstore", "s3fs-tuned"], rough=1.5)
    | {"wide": [Within(1.25, ["s3torchconnector"]), WITHIN_BUDGET], "thin": on_thin_link("boto3")},
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue)
    return scan(lambda: filesystem.open(venue.url(GPT2), "rb"), PIECE_BYTES)


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)
    return scan(lambda: filesystem.open(venue.path(GPT2)), PIECE_BYTES)


@row.contender("s3fs-tuned")
def with_s3fs_adaptive(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue, default_cache_type="adaptive")
    return scan(lambda: filesystem.open(venue.path(GPT2)), PIECE_BYTES)


@row.contender("smart_open")
def with_smart_open(venue: Venue) -> Work:
    open_object = clients.smart_open_opener(venue, buffer_size=2**20)
    return scan(lambda: open_object(GPT2, "rb"), PIECE_BYTES)


@row.contender("boto3")
def with_boto3(venue: Venue) -> Work:
    client = clients.boto3_client(venue)
    key = venue.key(GPT2)
    return scan(lambda: client.get_object(Bucket=venue.bucket, Key=key)["Body"], PIECE_BYTES)


@row.contender("obstore")
def with_obstore(venue: Venue) -> Work:
    from obstore import open_reader

    store = clients.obstore_store(venue)
    return scan(lambda: open_reader(store, venue.key(GPT2), buffer_size=64 * 2**20), PIECE_BYTES)


@row.contender("pyarrow")
def with_pyarrow(venue: Venue) -> Work:
    filesystem = clients.pyarrow_filesystem(venue)
    path = venue.path(GPT2)
    return scan(lambda: filesystem.open_input_stream(path, buffer_size=64 * 2**20), PIECE_BYTES)


@row.contender("s3torchconnector")
def with_s3torchconnector(venue: Venue) -> Work:
    client = clients.s3torchconnector_client(venue)
    return scan(lambda: client.get_object(venue.bucket, venue.key(GPT2)), PIECE_BYTES)


@row.contender("floor")
def with_bare_threads(venue: Venue) -> Work:
    """Keeps what it has read in memory, as tffs does."""
    floor = Floor(venue, threads=16)
    url = floor.sign(GPT2)
    ranges = [(url, *part) for part in split((venue.scratch / GPT2).stat().st_size)]

    def open_file() -> SimpleNamespace:
        pieces = (
            bytes(part[start : start + PIECE_BYTES])
            for part in floor.stream(ranges)
            for start in range(0, len(part), PIECE_BYTES)
        )
        return SimpleNamespace(read=lambda size: next(pieces, b""), close=pieces.close)

    return scan(open_file, PIECE_BYTES)


@row.contender("floor-sockets")
def with_bare_sockets(venue: Venue) -> Work:
    from benchmarks.stream_floor import prepared_stream

    stream = prepared_stream(venue, GPT2, PIECE_BYTES)

    def open_file() -> SimpleNamespace:
        pieces = stream()
        return SimpleNamespace(read=lambda size: next(pieces, b""), close=pieces.close)

    return scan(open_file, PIECE_BYTES)
