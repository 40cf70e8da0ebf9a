"""Opens torch.save files.

The pickle is read once to find the tensors. For the nested state it is read again, with each
loaded tensor put in its place, which keeps whatever shape of sharing the state had.
"""

import io
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.archive import Archive, Load
from tffs.checkpoints.batch import Batch, Region
from tffs.checkpoints.entries import Entry, InMemory, Stored, TensorInfo, Unreadable
from tffs.checkpoints.frameworks import as_parameter
from tffs.checkpoints.members import check_crc, read_starts, region_of
from tffs.checkpoints.strided import Finish
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats import torch_save
from tffs.formats.arrays import Array, Read, Undecodable
from tffs.formats.errors import Damaged, Refused, blaming
from tffs.formats.flattening import flatten
from tffs.formats.pickles import Placeholder
from tffs.formats.torch_save import Tensor, Unpickler
from tffs.formats.zips import Member

_LEAVES = (Tensor, Undecodable, numpy.ndarray)

# Real pickles shrink about tenfold.
_BEST_PICKLE_RATIO = 32


@dataclass(frozen=True, slots=True)
class _Flagged(Entry):
    """A view that torch conjugates or negates lazily."""

    plain: Stored
    conjugate: bool
    negate: bool

    @property
    def info(self) -> TensorInfo:
        return self.plain.info

    def plan(self, batch: Batch) -> Finish:
        read = self.plain.plan(batch)

        def finish() -> Array:
            array = read()
            if self.conjugate:
                numpy.conjugate(array, out=array)
            return numpy.negative(array, out=array) if self.negate else array

        return finish


class _Findings(list[Any]):
    def note(self, value: Any) -> Any:
        self.append(value)
        return value


def find_folder(members: dict[str, Member]) -> str | None:
    """The folder of the zip that holds torch's members, if torch wrote it."""
    folders = (
        name.removesuffix("data.pkl") for name in members if f"/{name}".endswith("/data.pkl")
    )
    return min(folders, key=len, default=None)


def open_zip(tasks: TaskGroup, file: Snapshot, members: dict[str, Member], folder: str) -> Archive:
    if f"{folder}constants.pkl" in members:
        raise Refused("This is a TorchScript program. Save its state_dict() with torch.save")
    pickle = members[f"{folder}data.pkl"]
    if pickle.size > min(
        torch_save.MAX_PICKLE, pickle.stored_size * _BEST_PICKLE_RATIO + (1 << 20)
    ):
        raise Damaged(f"A zip bomb, or over the limit: data.pkl claims {pickle.size} bytes")
    wanted = [(region_of(file, pickle), pickle.size)]
    if order := members.get(f"{folder}byteorder"):
        wanted.append((region_of(file, order), min(order.size, 8)))
    data, *byte_order = read_starts(tasks, wanted)
    if pickle.crc:  # torch can be told to write none.
        check_crc(pickle, zlib.crc32(data))
    if byte_order not in ([], [b"little"], [b"big"]):
        raise Damaged(f"The byte order {byte_order[0]!r} is unknown")
    found = _Findings()
    unpickler = Unpickler(found.note, swapped=byte_order == [b"big"])
    state = unpickler.load(io.BytesIO(data))
    regions = {}
    for key, size in unpickler.storage_sizes.items():
        member = members.get(f"{folder}data/{key}")
        if member is None or member.size < size:
            held = "is missing" if member is None else f"has {member.size}"
            raise Damaged(f"Storage {key!r:.50} needs {size} bytes, and {held}")
        regions[key] = region_of(file, member, may_share=True)
    return _archive(file, state, found, regions, lambda: data)


def open_legacy(file: Snapshot, read: Read) -> Archive:
    found = _Findings()
    state, pickle, offsets = torch_save.read_legacy(read, file.stat.size, Unpickler(found.note))
    regions = {key: Region(file, offset, may_share=True) for key, offset in offsets.items()}
    return _archive(file, state, found, regions, lambda: read(*pickle))


def _archive(
    file: Snapshot,
    state: Any,
    found: list[Any],
    regions: dict[str, Region],
    read_pickle: Callable[[], bytes],
) -> Archive:
    entries = {id(value): _entry(value, regions) for value in found}
    named = {name: entries[id(value)] for name, value in flatten(state, _LEAVES).items()}

    def load_state(load: Load) -> Any:
        readable = [value for value in found if not isinstance(value, Undecodable)]
        wanted = [
            (entries[id(value)], "torch" if isinstance(value, Tensor) else "numpy")
            for value in readable
        ]
        loaded = iter(load(wanted))

        def replace(value: Any) -> Any:
            if isinstance(value, Undecodable):
                return Placeholder(f"a tensor that cannot be loaded ({value.reason})")
            return next(loaded, None)

        with blaming(file.path):
            return Unpickler(replace, as_parameter).load(io.BytesIO(read_pickle()))

    archive = Archive(file.path, named)
    archive.load_state = load_state
    return archive


def _entry(value: Any, regions: dict[str, Region]) -> Entry:
    if isinstance(value, Undecodable):
        return Unreadable(value)
    if not isinstance(value, Tensor):
        return InMemory(value)
    stored = Stored(regions[value.key], value.layout)
    if value.conjugate or value.negate:
        return _Flagged(stored, value.conjugate, value.negate)
    return stored
