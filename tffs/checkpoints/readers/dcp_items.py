"""Reads the items in the data files of torch.distributed.checkpoint. Each is a torch.save file."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from tffs.checkpoints.formats import safetensors, zips
from tffs.checkpoints.formats.torch import torch_save
from tffs.checkpoints.formats.torch.dcp import DcpItem
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.torch_save import find_folder, open_zip
from tffs.checkpoints.tensors.batch import ReadBatch, Region, allocate, view_of
from tffs.checkpoints.tensors.chunked import DeferredChunk
from tffs.checkpoints.tensors.entries import (
    Entry,
    StoredTensor,
    TensorInfo,
    entry_for,
    read_entries,
)
from tffs.checkpoints.tensors.snapshots import FileWindow
from tffs.checkpoints.tensors.strided import Finish
from tffs.checkpoints.tensors.zip_regions import StoredMember
from tffs.core.read import Piece, Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import Damaged, errors_with_path

# Around a tensor's data, each end of the zip takes under 1 KiB.
_EDGE = 2 << 10

# An item of up to this size is fetched whole, as its two ends would be one request anyway.
_SMALL = 16 << 10


class ItemReader:
    """One item in its open file."""

    def __init__(self, tasks: TaskGroup, name: str, file: Snapshot, item: DcpItem) -> None:
        self.name = name
        self.file = file
        self.item = item
        self._tasks = tasks
        self.window = FileWindow(file, item.offset, item.length)
        if item.offset + item.length > file.stat.size:
            with self._errors_with_item():
                raise Damaged(f"The file is truncated: it has only {file.stat.size} bytes")

    def as_chunk(self, info: TensorInfo) -> Entry:
        """The item as a tensor, which the metadata describes as `info`."""
        if self.item.is_compressed:
            return _CompressedChunk(self, info)
        if info.nbytes > self.item.length:
            with self._errors_with_item():
                raise Damaged(f"{self.item.length} bytes cannot hold the shape {list(info.shape)}")
        return DeferredChunk(
            info, partial(fetch_ends, self._tasks, [self]), partial(self.tensor, info)
        )

    def data(self, most: int = torch_save.MAX_PICKLE) -> bytes:
        """All of it, decompressed to at most `most` bytes."""
        stored = self.window.read(0, self.item.length)
        if not self.item.is_compressed:
            return stored
        parts, size = [], 0
        with self._errors_with_item():
            for part in parse_maybe_compressed([stored], iter):
                parts.append(part)
                if (size := size + len(part)) > most:
                    raise Damaged(f"It decompresses to over {most} bytes")
        return b"".join(parts)

    def open(self, most: int = torch_save.MAX_PICKLE) -> Checkpoint:
        window = self.window
        if self.item.is_compressed:
            data = self.data(most)
            window = FileWindow(self.file, 0, len(data))
            window.held = [(0, memoryview(data))]
        with self._errors_with_item():
            members, used = zips.members(window.read, window.stat.size)
            if (folder := find_folder(members)) is None:
                raise Damaged("It is a zip file that torch.save did not write")
            return open_zip(self._tasks, window, window.read, members, used, folder, float4=False)

    def tensor(self, info: TensorInfo) -> Entry:
        if self.item.length == info.nbytes and not self.item.is_compressed:
            entry = self._in_safetensors()
        else:
            entry = self.open(info.nbytes + torch_save.MAX_PICKLE).entries.get("")
        with self._errors_with_item():
            if entry is None or entry.info != info:
                raise Damaged(f"It is no {info.dtype} tensor of shape {list(info.shape)}")
            in_memory = self.item.is_compressed
            if (
                isinstance(entry, StoredTensor)
                and type(entry.region) is StoredMember
                and not in_memory
            ):
                # In the file's own offsets, so that all of its chunks make one bulk read.
                member = entry.region.member
                start = member.start(self.window.read(member.header_offset, zips.LOCAL_HEADER))
                region = Region(self.file, self.item.offset + start)
                region.checked_whole = entry.region.checked_whole
                return replace(entry, region=region)
        return entry

    def _in_safetensors(self) -> Entry | None:
        """In torch's other layout, all of a file's tensors give the offset of one safetensors."""
        start = self.item.offset
        rest = FileWindow(self.file, start, self.file.stat.size - start)
        with self._errors_with_item():
            found = safetensors.parse(rest.read, rest.stat.size)[0].get(self.name)
        return None if found is None else entry_for(Region(self.file, start), found)

    @contextlib.contextmanager
    def _errors_with_item(self) -> Iterator[None]:
        with errors_with_path(self.file.path):
            try:
                yield
            except Damaged as error:
                where = f"{self.name!r:.200}, at offset {self.item.offset}"
                raise Damaged(f"{error} (in {where})") from None


def fetch_ends(tasks: TaskGroup, sources: Iterable[ItemReader]) -> None:
    """Fetch both ends of each item, which hold its headers. Neighbours' ends share a request."""
    batch = ReadBatch(tasks)
    held: dict[FileWindow, list[Piece]] = {}
    for source in sources:
        window, length = source.window, source.item.length
        if not window.held and (length <= _SMALL or not source.item.is_compressed):
            spans = [(0, length)] if length <= _SMALL else [(0, _EDGE), (length - _EDGE, _EDGE)]
            held[window] = [(offset, view_of(allocate(size))) for offset, size in spans]
            batch.want_pieces(Region(source.file, source.item.offset), held[window])
    batch.run()
    for window, pieces in held.items():
        window.held = pieces


@dataclass(frozen=True, slots=True, eq=False)
class _CompressedChunk(Entry):
    """A chunk that is fetched and decompressed whole for every read."""

    reader: ItemReader
    info: TensorInfo = field()

    def plan(self, batch: ReadBatch) -> Finish:
        return lambda: read_entries(batch.tasks, [self.reader.tensor(self.info)], batch.progress)[0]
