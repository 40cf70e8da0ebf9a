"""The index of a state that many ranks saved. docs/stored-formats.md defines it."""

import json
from typing import Any, NamedTuple

from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.sharding import Splits, shard_count
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.arrays import Shape, are_counts, checked_shape
from tffs.formats.errors import Damaged, Refused

VERSION = 1
MAX_SIZE = shard_index.MAX_SIZE
MAGIC = f'{{"{checksums.HEADER_KEY}":'.encode()
FILE_KEY = "tffs.file"

# Cuts into two or more, whose product is at most the number of ranks.
_MOST_SPLITS = 32


class ShardedTensor(NamedTuple):
    dtype: str
    shape: Shape
    splits: Splits
    writers: tuple[int, ...]
    """The rank that wrote each shard."""


class RankIndex(NamedTuple):
    folder: str
    """The name of the folder, beside the index, that holds the ranks' files."""
    world_size: int
    tensors: dict[str, ShardedTensor]
    metadata: dict[str, str]


def file_name(folder: str, rank: int) -> str:
    return f"{folder}/rank-{rank:05d}.safetensors"


def build(index: RankIndex) -> bytes:
    lists: dict[tuple[int, ...], int] = {}  # Most tensors have the same writers.
    tensors = {
        name: each._asdict() | {"writers": lists.setdefault(each.writers, len(lists))}
        for name, each in index.tensors.items()
    }
    document = {checksums.HEADER_KEY: checksums.UNSEALED, "version": VERSION, **index._asdict()}
    document |= {"tensors": tensors, "writers": list(lists)}
    data = json.dumps(document, separators=(",", ":")).encode()
    if len(data) > MAX_SIZE:
        raise ValueError(f"The index would take {len(data)} bytes, over the limit of {MAX_SIZE}")
    return checksums.seal(data)


def parse(data: bytes) -> RankIndex:
    document = parse_object(data, "The index")
    checksums.check_seal(data, document.get(checksums.HEADER_KEY), "The index")
    if type(version := document.get("version")) is int and version > VERSION:
        raise Refused(f"The index is in format version {version}, which needs a newer tffs")
    match document:
        case {
            "version": 1,
            "folder": str(folder),
            "world_size": int(size),
            "tensors": dict(tensors),
            "metadata": dict(metadata),
            "writers": list(lists),
        } if (
            shard_index.stays_inside(folder)
            and all(isinstance(value, str) for value in metadata.values())
            and all(isinstance(ranks, list) and are_counts(ranks) for ranks in lists)
        ):
            writers = list(map(tuple, lists))
            parsed = {name: _sharded(name, fields, writers) for name, fields in tensors.items()}
            return RankIndex(folder, size, parsed, metadata)
    raise Damaged("The index does not describe the files of ranks")


def _sharded(name: str, fields: Any, writers: list[tuple[int, ...]]) -> ShardedTensor:
    what = f"tensor {name!r:.200}"
    match fields:
        case {
            "dtype": str(dtype),
            "shape": sizes,
            "splits": list(cuts),
            "writers": int(at),
        } if (
            dtype in CODES
            and 0 <= at < len(writers)
            and len(cuts) <= _MOST_SPLITS
            and all(isinstance(cut, list) and len(cut) == 2 and are_counts(cut) for cut in cuts)
        ):
            shape, splits = checked_shape(sizes, what), tuple(map(tuple, cuts))
            if all(axis < len(shape) and count for axis, count in splits) and (
                shard_count(splits) == len(writers[at])
            ):
                return ShardedTensor(dtype, shape, splits, writers[at])
    raise Damaged(f"The index does not describe the shards of {what}")
