"""Opens the folders of torch.distributed.checkpoint."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.sharding import tile
from tffs.checkpoints.formats.torch import dcp, torch_save
from tffs.checkpoints.locations import named_by, sibling
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree
from tffs.checkpoints.readers.dcp_items import ItemReader, fetch_ends
from tffs.checkpoints.readers.dcp_ranks import NumberedCopy, RankCopies, merge_ranks
from tffs.checkpoints.readers.dcp_wrappers import open_wrapper
from tffs.checkpoints.readers.files import OpenFiles, header_reader, read_whole
from tffs.checkpoints.state.names import UniqueNames
from tffs.checkpoints.state.references import search, substitute
from tffs.checkpoints.state.stored import Differing, TensorRef
from tffs.checkpoints.tensors.chunked import ChunkedTensor
from tffs.checkpoints.tensors.entries import Entry, TensorInfo, UnreadableTensor
from tffs.core import tree
from tffs.core.read import Snapshot
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.formats.arrays import Undecodable
from tffs.formats.errors import Damaged, errors_with_path
from tffs.formats.urls import base_name

DTYPES = {*CODES, "complex128"}

# Megatron and Lightning put the rest of their state in these. Only Megatron's may hold weights.
_MEGATRON_STATE, _LIGHTNING_STATE = "common.pt", "meta.pt"

Value = Entry | Checkpoint
"""A plain tensor, or the torch.save file that anything else is. That may hold tensors too."""


def metadata_among(names: Collection[str]) -> str | None:
    """The file that stands for the checkpoint in a folder with these files, if there is one."""
    if not any(name.endswith(dcp.SUFFIX) for name in names):
        return None
    return dcp.METADATA if dcp.METADATA in names else min(_by_rank(names), default=None)


def open_data(
    files: OpenFiles, index: Location, items: Iterable[dcp.DcpItem]
) -> dict[str, Snapshot]:
    """The files that hold the items, by name."""

    def open_one(name: str) -> Snapshot:
        location = named_by(index, name)
        return files.open_named(location, index.path, head=False)

    return files.open_each(index, open_one, {item.file for item in items})


def open_dcp(
    files: OpenFiles,
    index: Location,
    file: Snapshot,
    names: Sequence[str] | None,
    open_file: Callable[[Snapshot], Checkpoint],
) -> Checkpoint:
    """With `names`, files that hold none of them are left unopened."""
    ranks = _read_metadata(files, index, file, must_be_whole=names is None)
    keys = {name: place for rank in reversed(ranks) for name, place in rank.keys.items()}
    is_part = names is not None and keys.keys() >= set(names)
    wanted = names if names and is_part else (name for rank in ranks for name in rank.contents)
    saved = {name: [rank.contents.get(name) for rank in ranks] for name in wanted}
    held = (content for copies in saved.values() for content in copies if content)
    data = open_data(files, index, (item for each in held for item in dcp.items_of(each)))

    @cache
    def reader(name: str, item: dcp.DcpItem) -> ItemReader:
        return ItemReader(files.tasks, name, data[item.file], item)

    def beside(name: str) -> Checkpoint | None:
        found = files.open_if_there(index, name)
        return None if found is None else open_file(found)

    merged = merge_ranks(files.tasks, saved, reader)
    values = _open_values(files.tasks, merged, reader)
    common = None if is_part else beside(_MEGATRON_STATE)

    def read_headers(some: Collection[str]) -> None:
        contents = ((name, each) for name in some if name in merged for each in merged[name].values)
        fetch_ends(files.tasks, (reader(n, item) for n, c in contents for item in dcp.items_of(c)))

    def build_tree() -> Tree:
        read_headers(merged)
        entries: dict[Any, Entry] = {}
        leaves = {}
        for name, copies in values.items():
            roots = [_root((name, number), each, entries) for number, each in enumerate(copies)]
            leaves[name] = Differing(roots, merged[name].positions) if roots[1:] else roots[0]
        with errors_with_path(file.path):
            root = dcp.nest((keys[name], leaf) for name, leaf in leaves.items())
        for name, rest in (_MEGATRON_STATE, common), (_LIGHTNING_STATE, beside(_LIGHTNING_STATE)):
            if rest is not None:
                more = _root(name, rest, entries)
                root = _joined(root, more if isinstance(more, dict) else {name: more})
        return Tree(root, entries, has_str_keys=True)

    flat = _with_flat_names(file.path, values | ({"": [common]} if common else {}), merged)
    return replace(flat, build_tree=build_tree, read_headers=read_headers)


def _read_metadata(
    files: OpenFiles, index: Location, file: Snapshot, *, must_be_whole: bool
) -> list[dcp.DcpMetadata]:
    """One for all the ranks, or after a save with no collectives, one for each."""
    if not dcp.RANK_METADATA.fullmatch(base_name(index.path)):
        return [_parse(file)]
    if files.listing is None:
        files.listing = tree.list_directory(index.parent() or sibling(index, "."))
    ranks = _by_rank(files.listing)
    writers = (int(match[1]) for match in map(dcp.DATA_FILE.fullmatch, files.listing) if match)
    for name in map(dcp.metadata_name, sorted({*range(len(ranks)), *writers})):
        if must_be_whole and name not in files.listing:
            raise Damaged(f"The save did not finish, or a copy left out {name}")
    parts = files.open_each(
        index, lambda name: _parse(files.open_named(sibling(index, name), index.path)), ranks
    )
    dcp.check_one_save(part.save_id for part in parts.values())
    return list(parts.values())


def _open_values(
    tasks: TaskGroup,
    merged: Mapping[str, RankCopies],
    reader: Callable[[str, dcp.DcpItem], ItemReader],
) -> dict[str, list[Value]]:
    """Only its first chunk shows that a tensor is a wrapper, and that decides its flat names."""
    copies = [(name, each) for name, found in merged.items() for each in found.values]
    readers = [[reader(name, item) for item in dcp.items_of(each)] for name, each in copies]
    fetch_ends(tasks, (each for own in readers for each in own[:1]))
    fetch_ends(tasks, (each for own in readers if own and own[0].is_wrapper for each in own))
    values: dict[str, list[Value]] = {name: [] for name in merged}
    items = (own[0] for (_, c), own in zip(copies, readers, strict=True) if type(c) is dcp.DcpItem)
    opened = tasks.map(ItemReader.open, items)
    for (name, content), own in zip(copies, readers, strict=True):
        values[name].append(
            next(opened) if isinstance(content, dcp.DcpItem) else _open_tensor(content, own)
        )
    return values


def _open_tensor(tensor: dcp.DcpTensor, readers: list[ItemReader]) -> Value:
    if (undecodable := _undecodable(tensor)) is not None:
        return UnreadableTensor(undecodable)
    if readers and readers[0].is_wrapper:
        return open_wrapper(tensor, readers)
    if readers and not readers[0].is_plain:
        reason = "it is sparse or quantized, so use dcp.load with tffs's StorageReader"
        return UnreadableTensor(Undecodable(tensor.dtype, tensor.shape, 0, reason))
    return _chunked(tensor, readers)


def _with_flat_names(
    path: str, values: Mapping[str, list[Value]], merged: Mapping[str, RankCopies]
) -> Checkpoint:
    """A plain tensor keeps its name, and those inside other values get names below it."""
    unique = UniqueNames(*(name for name, copies in values.items() if isinstance(copies[0], Entry)))
    entries: dict[str, Entry] = {}
    listed: dict[str, None] = {}
    rank_copies = {}
    for name, copies in values.items():
        held = list(map(_tensors_in, copies))
        for inner, entry in {k: e for own in reversed(held) for k, e in own.items()}.items():
            first, flat_name = copies[0], name
            if inner or isinstance(first, Checkpoint):
                flat_name = unique.claim(".".join(filter(None, (name, inner))))
            entries[flat_name] = entry
            if isinstance(first, Entry) or inner not in first.unlisted:
                listed[flat_name] = None
            if copies[1:]:
                own = [
                    NumberedCopy(e[inner], n) if inner in e else None for n, e in enumerate(held)
                ]
                rank_copies[flat_name] = Differing(own, merged[name].positions)
    return Checkpoint(
        path,
        entries,
        listed,
        unlisted=[name for name in entries if name not in listed],
        is_from_torch=True,
        ranks_differ=any(copies[1:] for copies in values.values()),
        rank_copies=rank_copies,
    )


def _tensors_in(value: Value) -> dict[str, Entry]:
    if isinstance(value, Entry):
        return {"": value}
    return {name: value.entries[name] for name in (*value.names, *value.unlisted)}


def _undecodable(tensor: dcp.DcpTensor) -> Undecodable | None:
    dtype, shape = tensor.dtype, tensor.shape
    if dtype not in DTYPES:
        return Undecodable(dtype, shape, 0, f"NumPy has no dtype for {dtype!r}")
    if not tile(tensor.chunks, shape):
        reason = "some of its chunks are not in this checkpoint, or overlap"
        return Undecodable(dtype, shape, TensorInfo.of(dtype, shape).nbytes, reason)
    return None


def _chunked(tensor: dcp.DcpTensor, readers: list[ItemReader]) -> Entry:
    chunks = [
        (box, reader.as_chunk(TensorInfo.of(tensor.dtype, tuple(map(len, box)))))
        for box, reader in zip(tensor.chunks, readers, strict=True)
    ]
    return ChunkedTensor(TensorInfo.of(tensor.dtype, tensor.shape), lambda _: chunks)


def _root(prefix: object, value: Value, entries: dict[Any, Entry]) -> Any:
    """A value's tree, whose tensors join `entries`. Each pickle numbers its own from 0."""
    if isinstance(value, Entry):
        entries[prefix] = value
        return TensorRef(prefix, "torch")

    def within(ref: TensorRef) -> TensorRef:
        return TensorRef((prefix, ref.key), ref.kind, ref.requires_grad)

    inner = value.tree("torch")
    entries |= {(prefix, key): entry for key, entry in inner.entries.items()}
    return substitute(inner.root, search(inner.root, (TensorRef,))[1], {TensorRef: within})


def _joined(root: dict[Any, Any], more: dict[Any, Any]) -> dict[Any, Any]:
    """Both states in one. If each has a value at one place, the second gets "#2" after its key."""
    result = dict(root)
    for key, value in more.items():
        if isinstance(own := result.setdefault(key, value), dict) and isinstance(value, dict):
            result[key] = own if own is value else _joined(own, value)
        elif own is not value and not (
            isinstance(own, int | float | str) and repr(own) == repr(value)
        ):
            result[f"{key}#2"] = value
    return result


def _by_rank(names: Iterable[str]) -> list[str]:
    matches = filter(None, map(dcp.RANK_METADATA.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _parse(file: Snapshot) -> dcp.DcpMetadata:
    with errors_with_path(file.path):
        return dcp.parse(read_whole(file, header_reader(file), torch_save.MAX_PICKLE))
