"""Opens torch.save files.

The pickle is read once to find the tensors. For the nested state it is read again, with each
loaded tensor put in its place, which keeps whatever shape of sharing the state had.
"""

import io
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.formats.detection import refuse_several_saves
from tffs.checkpoints.formats.torch import torch_save
from tffs.checkpoints.formats.torch.tensor_names import flatten
from tffs.checkpoints.formats.torch.torch_save import Tensor, Unpickler
from tffs.checkpoints.formats.torch.unpickler import Placeholder
from tffs.checkpoints.formats.zips import Member
from tffs.checkpoints.frameworks.destination import as_parameter
from tffs.checkpoints.readers.checkpoint import (
    Archive,
    LeftOut,
    Load,
    bytes_left_out,
    names_left_out,
)
from tffs.checkpoints.tensors.batch import Batch, Region
from tffs.checkpoints.tensors.entries import Entry, InMemory, Stored, TensorInfo, Unreadable
from tffs.checkpoints.tensors.strided import Finish
from tffs.checkpoints.tensors.zip_regions import check_crc, read_starts, region_of
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import Array, Read, Undecodable
from tffs.formats.errors import Damaged, Refused, errors_with_path

_LEAVES = (Tensor, Undecodable, numpy.ndarray)

# Real pickles shrink about tenfold.
_BEST_PICKLE_RATIO = 32

# Members that hold none of the state. torch starts the names of newer ones with a dot.
_BOOKKEEPING = re.compile(r"data\.pkl|byteorder|version|\..*")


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

    def plan_check(self, batch: Batch) -> Callable[[], bool]:
        return self.plain.plan_check(batch)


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


def open_zip(
    tasks: TaskGroup,
    file: Snapshot,
    read: Read,
    members: dict[str, Member],
    used: range,
    folder: str,
    *,
    float4: bool,
) -> Archive:
    left_out = _bytes_around(file, read, used)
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
    unpickler = Unpickler(found.note, swapped=byte_order == [b"big"], float4=float4)
    state = unpickler.load(stream := io.BytesIO(data))
    spare = len(data) - stream.tell()
    regions = {}
    others = {
        name: m
        for name, m in members.items()
        if not _BOOKKEEPING.fullmatch(name.removeprefix(folder))
    }
    for key, size in unpickler.storage_sizes.items():
        member = others.pop(f"{folder}data/{key}", None)
        if member is None or member.size < size:
            held = "is missing" if member is None else f"has {member.size}"
            raise Damaged(f"Storage {key!r:.50} needs {size} bytes, and {held}")
        regions[key] = region_of(file, member, may_share=True)
        spare += member.size - size
    left_out += bytes_left_out(spare, file.path)
    left_out += names_left_out(others, file.path, "the pickle does not use these members")
    return _archive(file, state, found, unpickler, regions, lambda: data, left_out)


def open_legacy(file: Snapshot, read: Read, *, float4: bool) -> Archive:
    found = _Findings()
    unpickler = Unpickler(found.note, float4=float4)
    state, pickle, offsets, end = torch_save.read_legacy(read, file.stat.size, unpickler)
    left_out = _bytes_around(file, read, range(end))
    regions = {key: Region(file, offset, may_share=True) for key, offset in offsets.items()}
    return _archive(file, state, found, unpickler, regions, lambda: read(*pickle), left_out)


def _bytes_around(file: Snapshot, read: Read, used: range) -> list[LeftOut]:
    refuse_several_saves(read, file.stat.size, used)
    return bytes_left_out(file.stat.size - len(used), file.path)


def _archive(
    file: Snapshot,
    state: Any,
    found: list[Any],
    unpickler: Unpickler,
    regions: dict[str, Region],
    read_pickle: Callable[[], bytes],
    left_out: list[LeftOut],
) -> Archive:
    """Each tensor that the pickle builds gets a name, or else a line in `left_out`."""
    entries = {id(value): _entry(value, regions) for value in found}
    listed, unlisted = flatten(state, _LEAVES)
    named = listed | unlisted
    name_of: dict[int, str] = {}
    for name, value in named.items():
        name_of.setdefault(id(value), name)
    attributes: list[str] = []
    for owner, key, value in unpickler.attributes:
        if id(owner) in name_of and id(value) not in name_of:
            name = f"{name_of[id(owner)]:.1000}.{key:.1000}"
            if named.setdefault(name, value) is value:
                name_of[id(value)] = name
                attributes.append(name)
    accounted = name_of.keys() | unpickler.parts
    if nameless := [entry.info for key, entry in entries.items() if key not in accounted]:
        what = ", ".join(
            f"a {each.dtype} tensor of shape {list(each.shape)}" for each in nameless[:5]
        )
        what += f" and {len(nameless) - 5} more" if len(nameless) > 5 else ""
        left_out.append(LeftOut(what, file.path, "no key of the state leads there"))
    unused = (f"data/{key}" for key in regions if key not in unpickler.used_storages)
    left_out += names_left_out(unused, file.path, "no tensor that tffs knows uses these storages")
    float4 = unpickler.float4

    def load_state(load: Load) -> Any:
        left_out.extend(
            names_left_out(attributes, file.path, "a tensor's attributes are not restored")
        )
        left_out.extend(
            LeftOut(f"{name!r:.200}", file.path, value.reason)
            for name, value in named.items()
            if isinstance(value, Undecodable)
        )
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

        with errors_with_path(file.path):
            return Unpickler(replace, as_parameter, float4=float4).load(io.BytesIO(read_pickle()))

    known = {name: entries[id(value)] for name, value in named.items()}
    archive = Archive(file.path, known, left_out=left_out)
    archive.names = dict.fromkeys(listed)
    archive.unlisted = [name for name in name_of.values() if name not in listed]
    archive.is_from_torch = True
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
