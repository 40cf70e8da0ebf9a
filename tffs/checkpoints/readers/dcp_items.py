"""Reads the items in the data files of torch.distributed.checkpoint. Each is a torch.save file."""

import contextlib
import sys
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import xxhash
from zlib_ng.zlib_ng import crc32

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
from tffs.checkpoints.tensors.zip_regions import StoredMember, check_crc
from tffs.core.read import Piece, Snapshot
from tffs.core.runtime import TaskGroup
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import Damaged, Refused, errors_with_path

# Around a tensor's data, each end of the zip takes under 1 KiB.
_EDGE = 2 << 10

# The zip's first header and the first two names in its pickle take less than this.
_PICKLE_START = 256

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

    @property
    def is_wrapper(self) -> bool:
        """Whether the ends that were fetched show a subclass that wraps other tensors."""
        return self._starts_with_any(b"_rebuild_wrapper_subclass")

    @property
    def is_plain(self) -> bool:
        """False if the ends that were fetched show anything but an array of numbers."""
        return not (
            self.is_wrapper or self._starts_with_any(b"_rebuild_sparse", b"_rebuild_qtensor")
        )

    def as_chunk(self, info: TensorInfo) -> Entry:
        """The item as a tensor, which the metadata describes as `info`."""
        if self.item.is_compressed:
            return _CompressedChunk(self, info)
        if info.nbytes > self.item.length and self.is_plain:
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

    def checked_data(self) -> bytes:
        """For `torch.load`, which checks no CRC."""
        data = self.data(sys.maxsize)
        if data.startswith(b"PK\x03\x04"):
            with self._errors_with_item():
                members, _ = zips.members(lambda at, length: data[at : at + length], len(data))
                for member in (m for m in members.values() if m.crc and not m.is_deflated):
                    start = member.start(
                        data[(at := member.header_offset) : at + zips.LOCAL_HEADER]
                    )
                    check_crc(member, crc32(memoryview(data)[start : start + member.size]))
        return data

    def digest(self) -> Hashable:
        """Equal for equal items. The zip's CRCs, if it has them, save reading the rest."""
        if not self.item.is_compressed:
            with self._errors_with_item():
                if self.window.read(0, 4) != b"PK\x03\x04":
                    entry = self._in_safetensors()
                    [array] = read_entries(self._tasks, [entry], None) if entry else [allocate(0)]
                    return array.shape, xxhash.xxh3_128_digest(array.tobytes())
                members = zips.members(self.window.read, self.item.length)[0].values()
            if all(member.crc for member in members if member.size):
                return tuple((m.size, m.crc) for m in members if "/." not in m.name)
        return xxhash.xxh3_128_digest(self.window.read(0, self.item.length))

    def open(self, most: int = torch_save.MAX_PICKLE) -> Checkpoint:
        window = self.window
        if self.item.is_compressed:
            data = self.data(most)
            window = FileWindow(self.file, 0, len(data))
            window.held = [(0, memoryview(data))]
        with self._errors_with_item():
            members, _ = zips.members(window.read, window.stat.size)
            if (folder := find_folder(members)) is None:
                raise Damaged("It is a zip file that torch.save did not write")
            return open_zip(self._tasks, window, members, folder, float4=False)

    def tensor(self, info: TensorInfo) -> Entry:
        if self.item.length == info.nbytes and not self.item.is_compressed:
            entry = self._in_safetensors()
        else:
            entry = self.open(info.nbytes + torch_save.MAX_PICKLE).entries.get("")
        with self._errors_with_item():
            if entry is not None and entry.problem:
                raise Refused(f"Cannot load {self.name!r:.200}: {entry.problem}")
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

    def _starts_with_any(self, *functions: bytes) -> bool:
        """The pickle comes first in the zip, and names what rebuilds the tensor at its start."""
        head = bytes(self.window.held[0][1][:_PICKLE_START]) if self.window.held else b""
        return head.startswith(b"PK") and any(function in head for function in functions)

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
                self.window.held = []  # They may have come from a damaged cache.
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
