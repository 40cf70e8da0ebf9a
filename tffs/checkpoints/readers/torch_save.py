"""Opens torch.save files."""

import io
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.formats.detection import refuse_several_saves
from tffs.checkpoints.formats.native.state_json import decode_torch_value
from tffs.checkpoints.formats.torch import torch_save
from tffs.checkpoints.formats.torch.torch_save import StorageView, TorchUnpickler
from tffs.checkpoints.formats.zips import ZipMember
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree
from tffs.checkpoints.state.names import UniqueNames, name_tensors
from tffs.checkpoints.state.references import search, substitute
from tffs.checkpoints.state.stored import TensorRef, TensorWithAttributes
from tffs.checkpoints.tensors.batch import ReadBatch, Region
from tffs.checkpoints.tensors.entries import (
    Entry,
    InlineArray,
    StoredTensor,
    TensorInfo,
    UnreadableTensor,
)
from tffs.checkpoints.tensors.strided import Finish
from tffs.checkpoints.tensors.zip_regions import SplitStorage, check_crc, read_starts, region_of
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import Array, Read, Undecodable
from tffs.formats.errors import Damaged, Refused, errors_with_path

# Real pickles shrink about tenfold.
_BEST_PICKLE_RATIO = 32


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
    members: dict[str, ZipMember],
    folder: str,
    *,
    float4: bool,
) -> Checkpoint:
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
    unpickler = TorchUnpickler(decode_torch_value, swapped=byte_order == [b"big"], float4=float4)
    state = unpickler.load(io.BytesIO(data))
    regions: dict[str, Region] = {}
    sizes: dict[str, set[int]] = {}  # Of each storage's tensors, or -1 for one that has gaps.
    for view in unpickler.tensors:
        if isinstance(view, StorageView):
            size = view.layout.nbytes if view.layout.is_dense else -1
            sizes.setdefault(view.key, set()).add(size)
    for key, size in unpickler.storage_sizes.items():
        member = members.get(f"{folder}data/{key}")
        if member is None or member.size < size:
            held = "is missing" if member is None else f"has {member.size}"
            raise Damaged(f"Storage {key!r:.50} needs {size} bytes, and {held}")
        if member.crc and not member.is_deflated and not sizes.get(key, set()) <= {member.size}:
            regions[key] = SplitStorage(file, member)
        else:
            regions[key] = region_of(file, member, may_share=True)
    return _checkpoint(file.path, state, unpickler, regions)


def open_legacy(file: Snapshot, read: Read, *, float4: bool) -> Checkpoint:
    unpickler = TorchUnpickler(decode_torch_value, float4=float4)
    state, offsets, end = torch_save.read_legacy(read, file.stat.size, unpickler)
    refuse_several_saves(read, file.stat.size, range(end))
    regions = {key: Region(file, offset, may_share=True) for key, offset in offsets.items()}
    return _checkpoint(file.path, state, unpickler, regions)


def with_flat_names(
    path: str, root: Any, by_key: Mapping[Any, Entry], parts: Collection[Any] = ()
) -> Checkpoint:
    """Every tensor gets a name, except the `parts` of one that cannot be decoded."""
    listed, unlisted = name_tensors(root)
    entries = {name: by_key[ref.key] for name, ref in (listed | unlisted).items()}
    names, others = dict.fromkeys(listed), []
    named = {*parts, *(ref.key for ref in listed.values())}
    for name, ref in unlisted.items():
        if ref.key not in named:
            named.add(ref.key)
            if name.rpartition(".")[2].startswith("?"):  # It is in a set, or is a key.
                names[name] = None
            else:
                others.append(name)
    if nameless := [entry for key, entry in by_key.items() if key not in named]:
        unique = UniqueNames(*entries)
        for entry in nameless:
            entries[name := unique.claim("?")], names[name] = entry, None

    def build_tree() -> Tree:
        if nameless:
            with errors_with_path(path):
                raise Refused("No key leads to some of its tensors. load_tensors names them '?'")
        return Tree(root, by_key)

    return Checkpoint(
        path, entries, names.keys(), unlisted=others, is_from_torch=True, build_tree=build_tree
    )


def _checkpoint(
    path: str, root: Any, unpickler: TorchUnpickler, regions: dict[str, Region]
) -> Checkpoint:
    by_key = {key: _entry(value, regions) for key, value in enumerate(unpickler.tensors)}
    return with_flat_names(path, _with_attributes(root, unpickler), by_key, unpickler.parts)


def _with_attributes(root: Any, unpickler: TorchUnpickler) -> Any:
    """The tree with the attributes of those tensors whose attributes hold other tensors."""
    _, holders = search(list(unpickler.attributes.values()), (TensorRef,))
    kept = {key: state for key, state in unpickler.attributes.items() if id(state) in holders}

    def attach(ref: TensorRef) -> Any:
        state = kept.get(ref.key)
        return TensorWithAttributes(ref, state) if state else ref

    return substitute(root, search(root, (TensorRef,))[1], {TensorRef: attach}) if kept else root


def _entry(value: StorageView | Array | Undecodable, regions: dict[str, Region]) -> Entry:
    if isinstance(value, Undecodable):
        return UnreadableTensor(value)
    if not isinstance(value, StorageView):
        return InlineArray(value)
    region = regions[value.key]
    stored = StoredTensor(region, value.layout, region.checked_whole and region.checked_whole[1])
    if value.conjugate or value.negate:
        return _LazyView(stored, value.conjugate, value.negate)
    return stored
