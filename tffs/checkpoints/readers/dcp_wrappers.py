"""Joins the chunks of a tensor subclass that wraps other tensors, as torchao's do."""

from dataclasses import replace
from typing import Any

from tffs.checkpoints.formats.torch.dcp import DcpTensor
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.dcp_items import ItemReader
from tffs.checkpoints.readers.torch_save import with_flat_names
from tffs.checkpoints.state.references import search
from tffs.checkpoints.state.stored import TensorRef
from tffs.checkpoints.tensors.chunked import ChunkedTensor
from tffs.checkpoints.tensors.entries import Entry, StoredTensor, TensorInfo
from tffs.formats.arrays import Box, whole_box
from tffs.formats.errors import Damaged, Refused


def open_wrapper(tensor: DcpTensor, readers: list[ItemReader]) -> Checkpoint:
    """A dict of its attributes, whose tensors are laid out as `save_checkpoint` has them."""
    if len(readers) == 1:
        return readers[0].open()
    pairs = zip(tensor.chunks, readers, strict=True)
    in_order = sorted(pairs, key=lambda pair: [axis.start for axis in pair[0]])
    boxes = [box for box, _ in in_order]
    trees = [reader.open().tree("torch") for _, reader in in_order]
    if not all(isinstance(t.root, dict) and t.root.keys() == trees[0].root.keys() for t in trees):
        raise Damaged(f"The chunks of {readers[0].name!r:.200} are of different kinds")
    root: dict[Any, Any] = {}
    entries: dict[Any, Entry] = {}
    for name, value in trees[0].root.items():
        if all(type(tree.root[name]) is TensorRef for tree in trees):
            parts = [tree.entries[tree.root[name].key] for tree in trees]
            for key, entry in _joined(name, tensor, boxes, parts).items():
                root[key], entries[key] = TensorRef(key, "torch"), entry
        elif search(value, (TensorRef,))[0]:
            raise Refused(f"Only its class can join {readers[0].name!r:.200}. Use dcp.load")
        else:
            root[name] = value
    return with_flat_names(readers[0].file.path, root, entries)


def _joined(name: str, tensor: DcpTensor, boxes: list[Box], parts: list[Entry]) -> dict[str, Entry]:
    """A part that is not cut like the tensor, such as the scales of blocks, is stacked."""
    first, shapes = parts[0].info, [tuple(map(len, box)) for box in boxes]
    stored = [p for p in parts if isinstance(p, StoredTensor) and p.info.dtype == first.dtype]
    chunks: list[tuple[Box, Entry]]
    if [part.info.shape for part in stored] == shapes:
        shape, chunks = tensor.shape, list(zip(boxes, stored, strict=True))
    elif len(set(shapes)) == 1 and [part.info for part in stored] == [first] * len(parts):
        shape = (len(parts), *first.shape)
        chunks = [
            ((range(number, number + 1), *whole_box(first.shape)), _with_new_axis(part))
            for number, part in enumerate(stored)
        ]
    else:
        return {f"{name}.{number}": part for number, part in enumerate(parts)}
    return {name: ChunkedTensor(TensorInfo.of(first.dtype, shape), lambda _: chunks)}


def _with_new_axis(part: StoredTensor) -> Entry:
    layout = part.layout
    return replace(
        part, layout=replace(layout, shape=(1, *layout.shape), strides=(0, *layout.strides))
    )
