"""The header of a file that stores only what changed. docs/stored-formats.md defines it."""

import json
import math
from typing import Any, NamedTuple

from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.native.patches import BLOCK
from tffs.checkpoints.formats.safetensors import CODES, MAX_HEADER
from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.arrays import Read, Shape, are_counts, checked_shape, dtype_named
from tffs.formats.errors import Damaged, Refused

VERSION = 1

# Not safetensors, whose readers would take a few patches for the whole state.
MAGIC = b"TFFSDIFF"
_PREFIX = len(MAGIC) + 8


class EarlierFile(NamedTuple):
    step: int
    name: str
    """Its path from the run's directory on."""


class DeltaTensor(NamedTuple):
    dtype: str
    shape: Shape
    history: tuple[EarlierFile, ...] = ()
    """The file that has it whole, and then each one that patches it. Empty if it is whole here."""
    blocks: tuple[int, ...] = ()
    """The length of each block's patch. Empty if it is whole here, or has not changed."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * dtype_named(self.dtype).itemsize

    @property
    def stored_bytes(self) -> int:
        return sum(self.blocks) if self.history else self.nbytes


class DeltaHeader(NamedTuple):
    step: int
    tensors: dict[str, DeltaTensor]
    """In the order of their bytes."""
    metadata: dict[str, str]


def build(header: DeltaHeader) -> bytes:
    histories: dict[tuple[EarlierFile, ...], int] = {}  # Most tensors have the same one.
    tensors = {
        name: (dtype, shape, histories.setdefault(history, len(histories)), blocks)
        for name, (dtype, shape, history, blocks) in header.tensors.items()
    }
    files = {file: at for at, file in enumerate(sorted(set().union(*histories)))}
    document = {
        checksums.HEADER_KEY: checksums.UNSEALED,
        "version": VERSION,
        "step": header.step,
        "files": list(files),
        "histories": [[files[file] for file in history] for history in histories],
        "tensors": tensors,
        "metadata": header.metadata,
    }
    text = json.dumps(document, separators=(",", ":")).encode()
    if len(text) > MAX_HEADER:
        raise ValueError(f"The header would take {len(text)} bytes, over the limit of {MAX_HEADER}")
    return MAGIC + len(text).to_bytes(8, "little") + checksums.seal(text)


def parse(read: Read, size: int) -> tuple[DeltaHeader, int]:
    """The header, and where the tensors' bytes start."""
    length = int.from_bytes(read(len(MAGIC), 8), "little")
    if length > MAX_HEADER or _PREFIX + length > size:
        raise Damaged(f"The header claims {length} bytes, in a file of {size}")
    document = parse_object(text := read(_PREFIX, length), "The header")
    checksums.check_seal(text, document.get(checksums.HEADER_KEY), "The header")
    if type(version := document.get("version")) is int and version > VERSION:
        raise Refused(f"The delta is in format version {version}, which needs a newer tffs")
    try:
        header = _header(document)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise Damaged("The header does not describe a delta") from None
    described = _PREFIX + length + sum(each.stored_bytes for each in header.tensors.values())
    if described != size:
        raise Damaged(f"The file has {size} bytes, and its header describes {described}")
    return header, _PREFIX + length


def _header(document: dict[str, Any]) -> DeltaHeader:
    files = [EarlierFile(*each) for each in document["files"]]
    histories = [tuple(files[at] for at in each) for each in document["histories"]]
    tensors = {
        name: DeltaTensor(dtype, checked_shape(shape, name), histories[at], tuple(blocks))
        for name, (dtype, shape, at, blocks) in document["tensors"].items()
    }
    if not (
        are_counts([document["step"], *(file.step for file in files)])
        and all(shard_index.stays_inside(file.name) for file in files)
        and all(isinstance(text, str) for text in document["metadata"].values())
        and all(each.dtype in CODES and _are_blocks_of(each) for each in tensors.values())
    ):
        raise ValueError
    return DeltaHeader(document["step"], tensors, document["metadata"])


def _are_blocks_of(tensor: DeltaTensor) -> bool:
    count = -(-tensor.nbytes // BLOCK) if tensor.history else 0
    return are_counts(list(tensor.blocks)) and len(tensor.blocks) in (0, count)
