"""Opens the folders of torch.distributed.checkpoint."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.formats.torch import dcp, torch_save
from tffs.checkpoints.formats.torch.tensor_names import unused_name
from tffs.checkpoints.formats.torch.unpickler import Placeholder
from tffs.checkpoints.readers.checkpoint import (
    Archive,
    Files,
    LeftOut,
    Load,
    names_left_out,
    read_whole,
    reader_of,
    sibling,
)
from tffs.checkpoints.readers.dcp_items import Source, fetch_ends
from tffs.checkpoints.tensors.chunked import Chunked
from tffs.checkpoints.tensors.entries import Entry, TensorInfo, Unreadable
from tffs.core import tree
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.formats.arrays import Shape, Undecodable, dtype_named
from tffs.formats.errors import errors_with_path
from tffs.formats.urls import base_name, spelled_for

DTYPES = {*CODES, "complex128"}


def metadata_among(names: Collection[str]) -> str | None:
    """The file that stands for the checkpoint in a folder with these files, if there is one."""
    if not any(name.endswith(dcp.SUFFIX) for name in names):
        return None
    return dcp.METADATA if dcp.METADATA in names else min(_by_rank(names), default=None)


def chunk_info(dtype: str, shape: Shape) -> TensorInfo:
    return TensorInfo(dtype, shape, math.prod(shape) * dtype_named(dtype).itemsize)


def open_data(files: Files, index: Location, items: Iterable[dcp.Item]) -> dict[str, Snapshot]:
    """The files that hold the items, by name."""

    def open_one(name: str) -> Snapshot:
        location = sibling(index, spelled_for(index.path, name))
        return files.open_named(location, index.path, head=False)

    return files.open_each(index, open_one, {item.file for item in items})


class Folder(Archive):
    """With `names`, files that hold none of them are left unopened."""

    def __init__(
        self, files: Files, index: Location, file: Snapshot, names: Sequence[str] | None
    ) -> None:
        super().__init__(file.path, {}, left_out=[])
        self.is_from_torch = self.has_str_keys = True
        self.load_state = self._load_state
        self._tasks = files.tasks
        self._chunks: dict[str, list[Source]] = {}
        metadata = self._read_metadata(files, index, file)
        self._keys = metadata.keys
        contents = metadata.contents
        if names is not None and contents.keys() >= set(names):
            contents = {name: contents[name] for name in names}
        tensors = {name: each for name, each in contents.items() if isinstance(each, dcp.Tensor)}
        values = {name: each for name, each in contents.items() if isinstance(each, dcp.Item)}
        chunks = (item for tensor in tensors.values() for item in tensor.chunks.values())
        self._data = open_data(files, index, [*chunks, *values.values()])
        self.known.update({name: self._entry(name, tensor) for name, tensor in tensors.items()})
        sources = [self._source(name, item) for name, item in values.items()]
        fetch_ends(self._tasks, sources)
        self._values = dict(zip(values, self._tasks.map(Source.open, sources), strict=True))
        for (
            name,
            value,
        ) in self._values.items():  # Such as a tuple of tensors, which is saved whole.
            for inner, entry in value.look_up(value.names).items():
                self.known[unused_name(f"{name}.{inner}" if inner else name, self.known, {})] = (
                    entry
                )

    def leave_out_unlisted(self) -> None:
        for value in self._values.values():
            value.leave_out_unlisted()
            self.left_out += value.left_out

    def look_up(self, names: Iterable[str]) -> dict[str, Entry]:
        entries = super().look_up(names)
        fetch_ends(self._tasks, (each for name in entries for each in self._chunks.get(name, ())))
        return entries

    def _read_metadata(self, files: Files, index: Location, file: Snapshot) -> dcp.Metadata:
        """One rank's metadata stands for that of all the ranks in its folder."""
        if not dcp.RANK_METADATA.fullmatch(base_name(index.path)):
            return _parse(file)
        ranks = _by_rank(tree.list_directory(index.parent() or sibling(index, ".")))
        parts = files.open_each(
            index, lambda name: _parse(files.open_named(sibling(index, name), index.path)), ranks
        )
        metadata = dcp.Metadata()
        repeated = {name for part in parts.values() for name in metadata.add(part)}
        why = "several ranks saved them, and only the lowest rank's copy is loaded"
        self.left_out += names_left_out(sorted(repeated), self.path, why)
        return metadata

    def _source(self, name: str, item: dcp.Item) -> Source:
        return Source(self._tasks, name, self._data[item.file], item)

    def _entry(self, name: str, tensor: dcp.Tensor) -> Entry:
        dtype, shape = tensor.dtype, tensor.shape
        if dtype not in DTYPES:
            return Unreadable(Undecodable(dtype, shape, 0, f"NumPy has no dtype for {dtype!r}"))
        info = chunk_info(dtype, shape)
        if not dcp.tile(tensor.chunks, shape):
            reason = "some of its chunks are not in this checkpoint, or overlap"
            return Unreadable(Undecodable(dtype, shape, info.nbytes, reason))
        sources = self._chunks[name] = [self._source(name, item) for item in tensor.chunks.values()]
        chunks = [
            (box, source.as_chunk(chunk_info(dtype, tuple(map(len, box)))))
            for box, source in zip(tensor.chunks, sources, strict=True)
        ]
        return Chunked(info, lambda _: chunks)

    def _load_state(self, load: Load) -> Any:
        state: dict[str, Any] = {}
        for name, value in self._values.items():
            assert value.load_state is not None
            state[name] = value.load_state(lambda wanted: load(wanted) if wanted else [])
            self.left_out += value.left_out
        entries = self.look_up(name for name in self._keys if name not in state)
        for name, entry in list(entries.items()):
            if problem := entry.info.problem:
                self.left_out.append(LeftOut(f"{name!r:.200}", self.path, problem))
                state[name] = Placeholder(f"a tensor that cannot be loaded ({problem})")
                del entries[name]
        state.update(
            zip(entries, load([(each, "torch") for each in entries.values()]), strict=True)
        )
        with errors_with_path(self.path):
            return dcp.nest((keys, state[name]) for name, keys in self._keys.items())


def _by_rank(names: Iterable[str]) -> list[str]:
    matches = filter(None, map(dcp.RANK_METADATA.fullmatch, names))
    return [match[0] for match in sorted(matches, key=lambda match: int(match[1]))]


def _parse(file: Snapshot) -> dcp.Metadata:
    with errors_with_path(file.path):
        return dcp.parse(read_whole(file, reader_of(file), torch_save.MAX_PICKLE))
