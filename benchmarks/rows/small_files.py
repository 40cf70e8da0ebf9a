"""Many small files whose names are known, read in parallel and returned in order."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import clients, fixtures
from benchmarks.clients import CONNECTIONS
from benchmarks.floor import Floor
from benchmarks.link import THIN_BYTES
from benchmarks.row import Row, Work
from benchmarks.targets import AtMost, Faster, Within, hedging_costs, on_other_links, on_thin_link
from benchmarks.venue import Venue

FILE_BYTES = 32 * 2**10
PEERS = ["obstore", "obstore-async", "s3torchconnector", "pyarrow"]
NAMES = [f"small/{index:04}.bin" for index in range(2000)]


def content(name: str) -> bytes:
    return random.Random(name).randbytes(FILE_BYTES)


def names(venue: Venue) -> list[str]:
    return NAMES[: THIN_BYTES // FILE_BYTES] if venue.link_name == "thin" else NAMES


def on_threads(venue: Venue, read: Callable[[str], Any]) -> Work:
    pool = ThreadPoolExecutor(clients.tuned(venue, CONNECTIONS))
    return lambda: list(pool.map(read, names(venue)))


row = Row(
    title="2,000 files of 32 KiB",
    prepare=lambda venue: fixtures.put_objects(venue, {name: content(name) for name in NAMES}),
    check=lambda files, venue: list(map(bytes, files)) == list(map(content, names(venue))),
    targets=[
        Faster(4, ["s3fs"]),
        Within(1, PEERS),
        AtMost("requests", len(NAMES), "one request a file", subject="tffs@unhedged"),
        *hedging_costs(0.02),
    ],
    link_targets=on_other_links(PEERS, rough=1.5, tls=1.1)
    | {"wide": [Within(1, ["obstore", "obstore-async"])], "thin": on_thin_link("boto3")},
)


@row.contender("tffs")
def with_tffs(venue: Venue) -> Work:
    filesystem = clients.tffs_filesystem(venue)
    return lambda: list(filesystem.read_many([venue.url(name) for name in names(venue)]))


def s3fs_cat(venue: Venue, filesystem: Any) -> Work:
    def work() -> list[bytes]:
        paths = [venue.path(name) for name in NAMES]
        files = filesystem.cat(paths, batch_size=CONNECTIONS)
        return [files[path] for path in paths]

    return work


@row.contender("s3fs")
def with_s3fs(venue: Venue) -> Work:
    return s3fs_cat(venue, clients.s3fs_filesystem(venue))


@row.contender("s3fs-tuned")
def with_s3fs_unsplit(venue: Venue) -> Work:
    # With no parallel parts to plan, it need not ask for each file's size first.
    return s3fs_cat(venue, clients.s3fs_filesystem(venue, max_concurrency=1))


@row.contender("boto3")
def with_boto3(venue: Venue) -> Work:
    client = clients.boto3_client(venue)
    return on_threads(
        venue,
        lambda name: client.get_object(Bucket=venue.bucket, Key=venue.key(name))["Body"].read(),
    )


@row.contender("smart_open")
def with_smart_open(venue: Venue) -> Work:
    open_object = clients.smart_open_opener(venue)

    def read(name: str) -> Any:
        with open_object(name, "rb") as file:
            return file.read()

    return on_threads(venue, read)


@row.contender("obstore")
def with_obstore(venue: Venue) -> Work:
    store = clients.obstore_store(venue)
    return on_threads(venue, lambda name: store.get(venue.key(name)).bytes())


@row.contender("obstore-async")
def with_obstore_async(venue: Venue) -> Work:
    import asyncio

    store = clients.obstore_store(venue)

    async def read(connections: asyncio.Semaphore, name: str) -> Any:
        async with connections:
            reply = await store.get_async(venue.key(name))
            return await reply.bytes_async()

    async def read_all() -> list[Any]:
        connections = asyncio.Semaphore(clients.tuned(venue, CONNECTIONS))  # One for each loop.
        return await asyncio.gather(*(read(connections, name) for name in NAMES))

    return lambda: asyncio.run(read_all())


@row.contender("pyarrow")
def with_pyarrow(venue: Venue) -> Work:
    filesystem = clients.pyarrow_filesystem(venue)

    def read(name: str) -> Any:
        with filesystem.open_input_file(venue.path(name)) as file:
            return file.read_buffer()

    return on_threads(venue, read)


@row.contender("s3torchconnector")
def with_s3torchconnector(venue: Venue) -> Work:
    client = clients.s3torchconnector_client(venue)
    return on_threads(venue, lambda name: client.get_object(venue.bucket, venue.key(name)).read())


@row.contender("floor")
def with_bare_threads(venue: Venue) -> Work:
    floor = Floor(venue, CONNECTIONS)
    ranges = [(floor.sign(name), 0, FILE_BYTES) for name in NAMES]
    return lambda: floor.receive(ranges)


@row.contender("floor-polled")
def with_bare_polling(venue: Venue) -> Work:
    from benchmarks import polling_floor

    return lambda: polling_floor.read_all(venue, names(venue), FILE_BYTES, CONNECTIONS)


@row.contender("floor-polled-gil")
def with_bare_polling_under_the_gil(venue: Venue) -> Work:
    from benchmarks.polling_floor import read_all

    return lambda: read_all(venue, names(venue), FILE_BYTES, CONNECTIONS, keeps_gil=True)
