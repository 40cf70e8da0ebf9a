"""The index of a state that many ranks saved. docs/stored-formats.md defines it."""

import contextlib
import json
import re
from typing import Any, NamedTuple

from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.sharding import Splits, shard_count
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.arrays import Shape, are_counts, checked_shape
from tffs.formats.errors import Damaged, Refused

VERSION = 3
MAX_SIZE = shard_index.MAX_SIZE
MAGIC = f'{{"{checksums.HEADER_KEY}":'.encode()
FILE_KEY = "tffs.file"

# An index names its folder within this many bytes.
HEAD_SIZE = 16 << 10
_HEAD = re.compile(re.escape(MAGIC) + rb'"\w+","version":\d+,"folder":("(?:[^"\\]|\\.)*")')

# Cuts into two or more, whose product is at most the number of ranks.
_MOST_SPLITS = 32


Writers = tuple[int, ...]
"""The rank that wrote each shard."""

RankCopies = tuple[Writers | None, ...]
"""For each rank, the writers of its own copy of a tensor, or None if it held none."""


class ShardedTensor(NamedTuple):
    dtype: str
    shape: Shape
    splits: Splits
    writers: Writers
    copies: RankCopies = ()
    """Empty unless the ranks' copies differ. `writers` is then that of the lowest rank's."""


class RankIndex(NamedTuple):
    folder: str
    """The name of the folder, beside the index, that holds the ranks' files."""
    world_size: int
    tensors: dict[str, ShardedTensor]
    metadata: dict[str, str]
    ranks_differ: bool = False
    """Whether any value differs between ranks. That takes version 2."""
    is_delta: bool = False
    """Whether the ranks' files are deltas. That takes version 3."""


def file_name(folder: str, rank: int, is_delta: bool) -> str:
    return f"{folder}/rank-{rank:05d}.{'delta' if is_delta else 'safetensors'}"


def build(index: RankIndex) -> bytes:
    lists: dict[Writers, int] = {}  # Most tensors have the same writers, and the same copies.
    copy_lists: dict[RankCopies, int] = {}

    def position(writers: Writers) -> int:
        return lists.setdefault(writers, len(lists))

    tensors = {}
    for name, (dtype, shape, splits, writers, copies) in index.tensors.items():
        fields = {"dtype": dtype, "shape": shape, "splits": splits, "writers": position(writers)}
        if copies:
            fields["copies"] = copy_lists.setdefault(copies, len(copy_lists))
        tensors[name] = fields
    positions = [[own and position(own) for own in copies] for copies in copy_lists]
    document = {
        checksums.HEADER_KEY: checksums.UNSEALED,
        "version": 3 if index.is_delta else 2 if index.ranks_differ else 1,
        "folder": index.folder,
        "world_size": index.world_size,
        "tensors": tensors,
        "metadata": index.metadata,
        "writers": list(lists),
        **({"copies": positions} if index.ranks_differ else {}),
    }
    data = json.dumps(document, separators=(",", ":")).encode()
    if len(data) > MAX_SIZE:
        raise ValueError(f"The index would take {len(data)} bytes, over the limit of {MAX_SIZE}")
    return checksums.seal(data)


def folder_in(head: bytes) -> str | None:
    """The folder that an index with this start names. None if it is the start of no index."""
    with contextlib.suppress(ValueError):
        if match := _HEAD.match(head):
            return str(json.loads(match[1]))
    return None


def parse(data: bytes) -> RankIndex:
    document = parse_object(data, "The index")
    checksums.check_seal(data, document.get(checksums.HEADER_KEY), "The index")
    if type(version := document.get("version")) is int and version > VERSION:
        raise Refused(f"The index is in format version {version}, which needs a newer tffs")
    match document:
        case {
            "version": 1 | 2 | 3,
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
            differ = version == 2 or "copies" in document
            copies = _copies(document.get("copies"), writers, size) if differ else []
            parsed = {name: _sharded(name, each, writers, copies) for name, each in tensors.items()}
            return RankIndex(folder, size, parsed, metadata, differ, is_delta=version == 3)
    raise Damaged("The index does not describe the files of ranks")


def _copies(lists: Any, writers: list[Writers], size: int) -> list[tuple[RankCopies, set[int]]]:
    """Each list of the ranks' copies, with the numbers of shards that they have."""
    known: dict[Any, Writers | None] = {None: None, **dict(enumerate(writers))}
    try:
        found = [tuple(known[at] for at in positions) for positions in lists]
        if all(len(copies) == size for copies in found):
            return [(copies, {len(own) for own in copies if own is not None}) for copies in found]
    except (KeyError, TypeError):
        pass
    raise Damaged("The index does not describe the ranks' copies")


def _sharded(
    name: str, fields: Any, writers: list[Writers], copies: list[tuple[RankCopies, set[int]]]
) -> ShardedTensor:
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
                tensor = ShardedTensor(dtype, shape, splits, writers[at])
                match fields.get("copies"):
                    case None:
                        return tensor
                    case int(own) if 0 <= own < len(copies) and copies[own][1] == {
                        len(writers[at])
                    }:
                        return tensor._replace(copies=copies[own][0])
    raise Damaged(f"The index does not describe the shards of {what}")
