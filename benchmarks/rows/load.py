"""A cold load of GPT-2's weights. Peers with no tensor loader only have to deliver the bytes."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.fixtures import GPT2
from benchmarks.floor import PART_BYTES, Floor, split
from benchmarks.row import Row, Work
from benchmarks.targets import (
    FAST_TLS_PAYS,
    AtMost,
    Faster,
    Within,
    hedging_costs,
    on_other_links,
    on_thin_link,
)
from benchmarks.venue import Venue

THREADS = 32
PEERS = ["obstore", "pyarrow", "s3torchconnector", "runai", "runai-tuned", "boto3", "s3fs-tuned"]


def check(result: Any, venue: Venue) -> bool:
    """Takes a dict of tensors, or a list of the file's pieces."""
    if isinstance(result, list):
        return fixtures.equals_file(result, venue, GPT2)

    import numpy
    from safetensors.numpy import load_file

    expected = load_file(venue.scratch / GPT2)
    loaded = {name: numpy.asarray(tensor) for name, tensor in result.items()}
    return loaded.keys() == expected.keys() and all(
        loaded[name].dtype == tensor.dtype and numpy.array_equal(loaded[name], tensor)
        for name, tensor in expected.items()
    )


def file_size(venue: Venue) -> int:
    return (venue.scratch / GPT2).stat().st_size


row = Row(
    title="Cold load of GPT-2's safetensors (548 MB)",
    prepare=fixtures.put_gpt2,
    check=check,
    targets=[
        Faster(5, ["s3fs"]),
        Within(1.1, ["floor"]),
        *hedging_costs(0.02),
        Within(1, ["obstore"]),
        AtMost(
            "peak_memory",
            lambda venue: file_size(venue) + 128 * 2**20,
            "peak memory at most the tensors + 128 MiB",
        ),
    ],
    link_targets=on_other_links(PEERS, rough=1.5)
    | {"wide": [Within(1.1, ["obstore"])], "thin": on_thin_link("boto3")}
    | {"busy": [Within(1, PEERS), Within(1.2, ["tffs@tls"]), FAST_TLS_PAYS]},
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    import tffs

    filesystem = clients.tffs_filesystem(venue)
    tffs.load_tensors(venue.url(clients.WARM_UP), fs=filesystem)  # Imports NumPy and the format.
    return lambda: tffs.load_tensors(venue.url(GPT2), fs=filesystem)


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)

    def work() -> list[bytes]:
        with filesystem.open(venue.path(GPT2)) as file:
            return [file.read()]

    return work


@row.contender("s3fs-tuned")
def with_s3fs_ranges(venue: Venue) -> Work:
    filesystem = clients.s3fs_filesystem(venue)
    path = venue.path(GPT2)

    def work() -> Any:
        parts = split(filesystem.size(path))
        starts = [offset for offset, _ in parts]
        ends = [offset + length for offset, length in parts]
        return filesystem.cat_ranges([path] * len(parts), starts, ends, batch_size=THREADS)

    return work


@row.contender("boto3")
def with_boto3(venue: Venue) -> Work:
    import io

    from boto3.s3.transfer import TransferConfig

    client = clients.boto3_client(venue)
    config = TransferConfig(
        max_concurrency=THREADS, multipart_chunksize=PART_BYTES, io_chunksize=2**20
    )

    def work() -> list[memoryview]:
        buffer = io.BytesIO()
        client.download_fileobj(venue.bucket, venue.key(GPT2), buffer, Config=config)
        return [buffer.getbuffer()]

    return work


@row.contender("smart_open")
def with_smart_open(venue: Venue) -> Work:
    open_object = clients.smart_open_opener(venue)

    def work() -> list[bytes]:
        with open_object(GPT2, "rb") as file:
            return [file.read()]

    return work


@row.contender("pyarrow")
def with_pyarrow(venue: Venue) -> Work:
    filesystem = clients.pyarrow_filesystem(venue)
    pool = ThreadPoolExecutor(THREADS)

    def work() -> list[bytes]:
        with filesystem.open_input_file(venue.path(GPT2)) as file:
            return list(pool.map(lambda part: file.read_at(part[1], part[0]), split(file.size())))

    return work


@row.contender("obstore")
def with_obstore(venue: Venue) -> Work:
    store = clients.obstore_store(venue)
    key = venue.key(GPT2)
    threads = clients.tuned(venue, THREADS)
    pool = ThreadPoolExecutor(threads)
    part_bytes = min(PART_BYTES, -(-file_size(venue) // threads))  # A part for each thread.

    def fetch(part: tuple[int, int]) -> Any:
        return store.get_range(key, start=part[0], length=part[1])

    return lambda: list(pool.map(fetch, split(store.head(key)["size"], part_bytes)))


@row.contender("s3torchconnector")
def with_s3torchconnector(venue: Venue) -> Work:
    import numpy
    from s3torchconnector import S3ReaderConstructor

    client = clients.s3torchconnector_client(venue)
    # The default reader keeps a second copy of the file; this one fills the caller's buffer.
    unbuffered = S3ReaderConstructor.range_based(buffer_size=0)

    def work() -> list[memoryview]:
        reader = client.get_object(venue.bucket, venue.key(GPT2), reader_constructor=unbuffered)
        buffer = numpy.empty(reader.seek(0, 2), "uint8").data
        reader.seek(0)
        reader.readinto(buffer)
        return [buffer]

    return work


@row.contender("runai")
def with_runai(venue: Venue) -> Work:
    streamer = clients.runai_streamer(venue)

    def work() -> dict[str, Any]:
        streamer.stream_file(venue.url(GPT2))
        return dict(streamer.get_tensors())

    return work


@row.contender("runai-tuned")
def with_runai_per_core(venue: Venue) -> Work:
    # On a machine with few cores, its default concurrency can be too high.
    os.environ["RUNAI_STREAMER_OBJ_CONCURRENCY"] = str(os.cpu_count())
    return with_runai(venue)


@row.contender("floor")
def with_bare_threads(venue: Venue) -> Work:
    floor = Floor(venue, THREADS)
    url = floor.sign(GPT2)
    ranges = [(url, *part) for part in split(file_size(venue))]
    return lambda: floor.receive(ranges)
