"""Local TFRecord files, CRCs checked: records of 1 KB, and (`-large`) of 110 KB."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.row import Row, Work
from benchmarks.targets import Within
from benchmarks.venue import Venue

# By the contender's suffix: how many records, and of what size.
FILES = {"": (50_000, 1000), "-large": (3000, 110_000), "-warm-up": (10, 10)}


def path_of(venue: Venue, kind: str) -> Path:
    return venue.scratch / f"records{kind}.tfrecord"


def records(kind: str) -> Iterator[bytes]:
    count, size = FILES[kind]
    generator = random.Random(kind)
    return (generator.randbytes(size) for _ in range(count))


def ends(payloads: Iterable[bytes]) -> list[bytes]:
    return [payload[-8:] for payload in payloads]


def prepare(venue: Venue) -> None:
    from tffs.datasets import TFRecordWriter

    for kind in FILES:
        with TFRecordWriter(path_of(venue, kind)) as writer:
            for record in records(kind):
                writer.write(record)


row = Row(
    title="Records of a local TFRecord file",
    prepare=prepare,
    check=lambda result, venue: result[1] == ends(records(result[0])),
    targets=[
        Within(1, ["tensorflow"]),
        Within(1, ["tensorflow-large"], subject="tffs-large"),
    ],
    uses_store=False,
)


def with_tffs(path: Path) -> Iterable[bytes]:
    from tffs.datasets import TFRecordDataset

    return TFRecordDataset(path)


def with_tensorflow(path: Path) -> Iterable[bytes]:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
    import tensorflow as tf

    return tf.data.TFRecordDataset(str(path)).as_numpy_iterator()


def set_up(read: Callable[[Path], Iterable[bytes]], kind: str, venue: Venue) -> Work:
    ends(read(path_of(venue, "-warm-up")))
    return lambda: (kind, ends(read(path_of(venue, kind))))


for suffix in ("", "-large"):
    row.contender(f"tffs{suffix}")(partial(set_up, with_tffs, suffix))
    row.contender(f"tensorflow{suffix}")(partial(set_up, with_tensorflow, suffix))
