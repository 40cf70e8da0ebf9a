"""Opens torch.save files."""

import io
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.formats.detection import refuse_several_saves
from tffs.checkpoints.formats.torch import torch_save
from tffs.checkpoints.formats.torch.torch_save import StorageView, TorchUnpickler
from tffs.checkpoints.formats.zips import ZipMember
from tffs.checkpoints.messages import LeftOut, bytes_left_out, first_few, names_left_out
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree, unreadable
from tffs.checkpoints.state.names import name_tensors
from tffs.checkpoints.tensors.batch import ReadBatch, Region
from tffs.checkpoints.tensors.entries import (
    Entry,
    InlineArray,
    StoredTensor,
    TensorInfo,
    UnreadableTensor,
)
from tffs.checkpoints.tensors.strided import Finish
from tffs.checkpoints.tensors.zip_regions import check_crc, read_starts, region_of
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import Array, Read, Undecodable
from tffs.formats.errors import Damaged, Refused

# Real pickles shrink about tenfold.
_BEST_PICKLE_RATIO = 32

# Members that hold none of the state. torch starts the names of newer ones with a dot.
_BOOKKEEPING = re.compile(r"data\.pkl|byteorder|version|\..*")


@dataclass(frozen=True, slots=True)
class _LazyView(Entry):
    """A view that torch conjugates or negates lazily."""

    plain: StoredTensor
    conjugate: bool
    negate: bool

    @property
    def info(self) -> TensorInfo:
        return self.plain.info

    def plan(self, batch: ReadBatch) -> Finish:
        read = self.plain.plan(batch)

        def finish() -> Array:
            array = read()
            if self.conjugate:
                numpy.conjugate(array, out=array)
            return numpy.negative(array, out=array) if self.negate else array

        return finish

    def plan_check(self, batch: ReadBatch) -> Callable[[], bool]:
        return self.plain.plan_check(batch)


def find_folder(members: dict[str, ZipMember]) -> str | None:
    """The folder of the zip that holds torch's members, if torch wrote it."""
    folders = (
        name.removesuffix("data.pkl") for name in members if f"/{name}".endswith("/data.pkl")
    )
    return min(folders, key=len, default=None)


def open_zip(
    tasks: TaskGroup,
    file: Snapshot,
    read: Read,
    members: dict[str, ZipMember],
    used: range,
    folder: str,
    *,
    float4: bool,
) -> Checkpoint:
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
    unpickler = TorchUnpickler(swapped=byte_order == [b"big"], float4=float4)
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
    return _checkpoint(file.path, state, unpickler, regions, left_out)


def open_legacy(file: Snapshot, read: Read, *, float4: bool) -> Checkpoint:
    unpickler = TorchUnpickler(float4=float4)
    state, offsets, end = torch_save.read_legacy(read, file.stat.size, unpickler)
    left_out = _bytes_around(file, read, range(end))
    regions = {key: Region(file, offset, may_share=True) for key, offset in offsets.items()}
    return _checkpoint(file.path, state, unpickler, regions, left_out)


def _bytes_around(file: Snapshot, read: Read, used: range) -> list[LeftOut]:
    refuse_several_saves(read, file.stat.size, used)
    return bytes_left_out(file.stat.size - len(used), file.path)


def _checkpoint(
    path: str,
    root: Any,
    unpickler: TorchUnpickler,
    regions: dict[str, Region],
    left_out: list[LeftOut],
) -> Checkpoint:
    """Each tensor that the pickle builds gets a name, or else a line in `left_out`."""
    by_key = {key: _entry(value, regions) for key, value in enumerate(unpickler.tensors)}
    listed, unlisted = name_tensors(root)
    key_of = {name: ref.key for name, ref in (listed | unlisted).items()}
    name_of: dict[int, str] = {}
    for name, key in key_of.items():
        name_of.setdefault(key, name)
    attributes: list[str] = []
    for owner, attribute, key in unpickler.attributes:
        if owner in name_of and key not in name_of:
            name = f"{name_of[owner]:.1000}.{attribute:.1000}"
            if key_of.setdefault(name, key) == key:
                name_of[key] = name
                attributes.append(name)
    accounted = name_of.keys() | unpickler.parts
    if nameless := [entry.info for key, entry in by_key.items() if key not in accounted]:
        what = first_few([f"a {i.dtype} tensor of shape {list(i.shape)}" for i in nameless])
        left_out.append(LeftOut(what, path, "no key of the state leads there"))
    unused = (f"data/{key}" for key in regions if key not in unpickler.used_storages)
    left_out += names_left_out(unused, path, "no tensor that tffs knows uses these storages")
    entries = {name: by_key[key] for name, key in key_of.items()}

    def build_tree() -> Tree:
        lost = names_left_out(attributes, path, "a tensor's attributes are not restored")
        return Tree(root, by_key, lost + unreadable(entries.items(), path))

    return Checkpoint(
        path,
        entries,
        listed.keys(),
        left_out,
        unlisted=[name for name in name_of.values() if name not in listed],
        is_from_torch=True,
        build_tree=build_tree,
    )


def _entry(value: StorageView | Array | Undecodable, regions: dict[str, Region]) -> Entry:
    if isinstance(value, Undecodable):
        return UnreadableTensor(value)
    if not isinstance(value, StorageView):
        return InlineArray(value)
    stored = StoredTensor(regions[value.key], value.layout)
    if value.conjugate or value.negate:
        return _LazyView(stored, value.conjugate, value.negate)
    return stored
