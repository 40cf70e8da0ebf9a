"""A DataLoader with two workers over tar shards of image-sized samples."""

import io
import random
import tarfile
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from benchmarks import fixtures
from benchmarks.row import Row, Work
from benchmarks.rows import _epochs
from benchmarks.targets import Within
from benchmarks.venue import Venue

NAMES = [f"shards/{index:02}.tar" for index in range(12)]
SAMPLES_PER_SHARD = 300
IMAGE_BYTES = 110_000


def images(name: str) -> Iterator[bytes]:
    generator = random.Random(name)
    return (generator.randbytes(IMAGE_BYTES) for _ in range(SAMPLES_PER_SHARD))


def prepare(venue: Venue) -> None:
    for name in NAMES:
        shard = io.BytesIO()
        with tarfile.open(fileobj=shard, mode="w", format=tarfile.GNU_FORMAT) as archive:
            for index, image in enumerate(images(name)):
                for extension, data in [("cls", b"7"), ("jpg", image)]:
                    member = tarfile.TarInfo(f"{index:04}.{extension}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))
        fixtures.put_objects(venue, {name: shard.getvalue()})


def check(result: list[int], venue: Venue) -> bool:
    return result == sorted(_epochs.checksums(image for name in NAMES for image in images(name)))


row = Row(
    title="An epoch over 12 tar shards of 33 MB, with two workers",
    prepare=prepare,
    check=check,
    targets=[Within(1, ["s3torchconnector"]), *_epochs.NO_REQUEST_LATER],
)


def tffs_dataset(venue: Venue, filesystem: Any) -> Any:
    from tffs.datasets import TarDataset

    return TarDataset(venue.url("shards/*.tar"), fs=filesystem)


_epochs.add_tffs(row, tffs_dataset, itemgetter("jpg"))


def connector_epoch(venue: Venue, unpack: Callable[[Any], Iterator[bytes]]) -> Work:
    from s3torchconnector import S3ClientConfig, S3IterableDataset
    from torch.utils.data import IterableDataset

    shards = S3IterableDataset.from_objects(
        [venue.url(name) for name in NAMES],
        region=venue.region,
        endpoint=venue.endpoint,
        s3client_config=S3ClientConfig(force_path_style=True),
        enable_sharding=True,
    )

    class Images(IterableDataset):
        def __iter__(self) -> Iterator[bytes]:
            return (image for shard in shards for image in unpack(shard))

    return _epochs.epoch(Images(), bytes)


@row.contender("s3torchconnector")
def with_s3torchconnector(venue: Venue) -> Work:
    def unpack(shard: Any) -> Iterator[bytes]:
        with tarfile.open(fileobj=shard, mode="r:") as archive:
            for member in archive:
                data = archive.extractfile(member).read()
                if member.name.endswith(".jpg"):
                    yield data

    return connector_epoch(venue, unpack)


@row.contender("s3torchconnector-our-parser")
def with_s3torchconnector_and_our_parser(venue: Venue) -> Work:
    """Shows how much of the difference is the transfer, and how much is `tarfile`."""
    from tffs.datasets.formats.tar import read_samples

    def unpack(shard: Any) -> Iterator[bytes]:
        chunks = iter(lambda: shard.read(256 * 2**10), b"")
        return map(itemgetter("jpg"), read_samples(chunks))

    return connector_epoch(venue, unpack)
