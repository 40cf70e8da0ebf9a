"""Opens the folders of torch.distributed.checkpoint."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.sharding import tile
from tffs.checkpoints.formats.torch import dcp, torch_save
from tffs.checkpoints.locations import named_by, sibling
from tffs.checkpoints.messages import LeftOut, names_left_out
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree, unreadable
from tffs.checkpoints.readers.dcp_items import ItemReader, fetch_ends
from tffs.checkpoints.readers.files import OpenFiles, header_reader, read_whole
from tffs.checkpoints.state.names import UniqueNames
from tffs.checkpoints.state.references import search, substitute
from tffs.checkpoints.state.stored import TensorRef
from tffs.checkpoints.tensors.chunked import ChunkedTensor
from tffs.checkpoints.tensors.entries import Entry, TensorInfo, UnreadableTensor
from tffs.core import tree
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.formats.arrays import Undecodable
from tffs.formats.errors import errors_with_path
from tffs.formats.urls import base_name

DTYPES = {*CODES, "complex128"}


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
    files: OpenFiles, index: Location, file: Snapshot, names: Sequence[str] | None
) -> Checkpoint:
    """With `names`, files that hold none of them are left unopened."""
    metadata, left_out = _read_metadata(files, index, file)
    contents = metadata.contents
    if names is not None and contents.keys() >= set(names):
        contents = {name: contents[name] for name in names}
    tensors = {name: each for name, each in contents.items() if isinstance(each, dcp.DcpTensor)}
    items = {name: each for name, each in contents.items() if isinstance(each, dcp.DcpItem)}
    chunks = (item for tensor in tensors.values() for item in tensor.chunks.values())
    data = open_data(files, index, [*chunks, *items.values()])

    def reader(name: str, item: dcp.DcpItem) -> ItemReader:
        return ItemReader(files.tasks, name, data[item.file], item)

    entries: dict[str, Entry] = {}
    chunk_readers: dict[str, list[ItemReader]] = {}
    for name, tensor in tensors.items():
        if (undecodable := _undecodable(tensor)) is None:
            chunk_readers[name] = [reader(name, item) for item in tensor.chunks.values()]
            entries[name] = _chunked(tensor, chunk_readers[name])
        else:
            entries[name] = UnreadableTensor(undecodable)

    def read_headers(wanted: Collection[str]) -> None:
        fetch_ends(files.tasks, (each for name in wanted for each in chunk_readers.get(name, ())))

    # A value that is no tensor is a whole torch.save file, and can hold some, as a tuple does.
    readers = [reader(name, item) for name, item in items.items()]
    fetch_ends(files.tasks, readers)
    values = dict(zip(items, files.tasks.map(ItemReader.open, readers), strict=True))
    build_tree = partial(_build_tree, file.path, metadata, dict(entries), values, read_headers)
    unique, listed, unlisted = UniqueNames(*entries), dict.fromkeys(entries), []
    for name, value in values.items():
        left_out += value.left_out
        for inner in (*value.names, *value.unlisted):
            flat_name = unique.claim(f"{name}.{inner}" if inner else name)
            entries[flat_name] = value.entries[inner]
            if inner in value.names:
                listed[flat_name] = None
            else:
                unlisted.append(flat_name)
    return Checkpoint(
        file.path,
        entries,
        listed,
        left_out,
        unlisted=unlisted,
        is_from_torch=True,
        build_tree=build_tree,
        read_headers=read_headers,
    )


def _read_metadata(
    files: OpenFiles, index: Location, file: Snapshot
) -> tuple[dcp.DcpMetadata, list[LeftOut]]:
    """One rank's metadata stands for that of all the ranks in its folder."""
    if not dcp.RANK_METADATA.fullmatch(base_name(index.path)):
        return _parse(file), []
    ranks = _by_rank(tree.list_directory(index.parent() or sibling(index, ".")))
    parts = files.open_each(
        index, lambda name: _parse(files.open_named(sibling(index, name), index.path)), ranks
    )
    metadata = dcp.DcpMetadata()
    repeated = {name for part in parts.values() for name in metadata.add(part)}
    why = "several ranks saved them, and only the lowest rank's copy is loaded"
    return metadata, names_left_out(sorted(repeated), file.path, why)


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


def _build_tree(
    path: str,
    metadata: dcp.DcpMetadata,
    tensors: dict[str, Entry],
    values: dict[str, Checkpoint],
    read_headers: Callable[[Collection[str]], None],
) -> Tree:
    read_headers(tensors)
    leaves = {name: TensorRef(name, "torch") for name in tensors}
    entries: dict[Any, Entry] = dict(tensors)
    left_out = unreadable(tensors.items(), path)
    for name, value in values.items():
        assert value.build_tree is not None
        inner = value.build_tree()
        _, on_path = search(inner.root, (TensorRef,))
        leaves[name] = substitute(inner.root, on_path, {TensorRef: partial(_within, name)})
        entries |= {(name, key): entry for key, entry in inner.entries.items()}
        left_out += inner.left_out
    with errors_with_path(path):
        root = dcp.nest((keys, leaves[name]) for name, keys in metadata.keys.items())
    return Tree(root, entries, left_out, has_str_keys=True)


def _within(name: str, ref: TensorRef) -> TensorRef:
    """Each pickle numbers its own tensors, so the value's name makes a key unique."""
    return TensorRef((name, ref.key), ref.kind, ref.requires_grad)


def _by_rank(names: Iterable[str]) -> list[str]:
    matches = filter(None, map(dcp.RANK_METADATA.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _parse(file: Snapshot) -> dcp.DcpMetadata:
    with errors_with_path(file.path):
        return dcp.parse(read_whole(file, header_reader(file), torch_save.MAX_PICKLE))
