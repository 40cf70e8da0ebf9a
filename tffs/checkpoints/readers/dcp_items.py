"""Reads the items in the data files of torch.distributed.checkpoint. Each is a torch.save file."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tffs.checkpoints.formats import safetensors, zips
from tffs.checkpoints.formats.torch import torch_save
from tffs.checkpoints.formats.torch.dcp import Item
from tffs.checkpoints.readers import torch_save as torch_files
from tffs.checkpoints.readers.checkpoint import Archive
from tffs.checkpoints.tensors.batch import Batch, Region, allocate, view_of
from tffs.checkpoints.tensors.chunked import Deferred
from tffs.checkpoints.tensors.entries import Entry, Stored, TensorInfo, entry_for, read_entries
from tffs.checkpoints.tensors.strided import Finish
from tffs.checkpoints.tensors.zip_regions import StoredMember
from tffs.core.read import Piece, Snapshot
from tffs.core.runtime import Progress, TaskGroup
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import Damaged, errors_with_path

# Around a tensor's data, each end of the zip takes under 1 KiB.
_EDGE = 2 << 10

# An item of up to this size is fetched whole, as its two ends would be one request anyway.
_SMALL = 16 << 10


class Window(Snapshot):
    """A run of a file's bytes, as a file. Reads of what it holds make no request."""

    def __init__(self, file: Snapshot, start: int, size: int) -> None:
        self.path, self.stat, self.buffer_size = file.path, replace(file.stat, size=size), 0
        self.held: list[Piece] = []
        self._file = file
        self._start = start

    def read(self, offset: int, length: int) -> bytes:
        length = max(min(length, self.stat.size - offset), 0)
        held = self._held_at(offset, length)
        return self._file.read(self._start + offset, length) if held is None else bytes(held)

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: bool = False,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        missing, done = [], 0
        for offset, view in pieces:
            if bulk and offset + len(view) > self.stat.size:
                raise ValueError(f"A piece lies outside the item: {self.path!r}")
            view = view[: max(self.stat.size - offset, 0)]
            if (held := self._held_at(offset, len(view))) is None:
                missing.append((self._start + offset, view))
            else:
                view[:] = held
                done += len(view)
        if progress is not None:
            progress(done)
        if missing:
            done += self._file.read_into(
                missing, progress, bulk=bulk, request_size=request_size, tasks=tasks
            )
        return done

    def close(self) -> None:
        pass

    def _held_at(self, offset: int, length: int) -> memoryview | None:
        for start, view in self.held:
            if start <= offset and offset + length <= start + len(view):
                return view[offset - start : offset - start + length]
        return None


class Source:
    """One item in its open file."""

    def __init__(self, tasks: TaskGroup, name: str, file: Snapshot, item: Item) -> None:
        self.name = name
        self.file = file
        self.item = item
        self._tasks = tasks
        self._window = Window(file, item.offset, item.length)
        if item.offset + item.length > file.stat.size:
            with self._blaming():
                raise Damaged(f"The file is truncated: it has only {file.stat.size} bytes")

    def as_chunk(self, info: TensorInfo) -> Entry:
        """The item as a tensor, which the metadata describes as `info`."""
        if self.item.is_compressed:
            return _Compressed(self, info)
        if info.nbytes > self.item.length:
            with self._blaming():
                raise Damaged(f"{self.item.length} bytes cannot hold the shape {list(info.shape)}")
        return Deferred(info, partial(fetch_ends, self._tasks, [self]), partial(self.tensor, info))

    def data(self, most: int = torch_save.MAX_PICKLE) -> bytes:
        """All of it, decompressed to at most `most` bytes."""
        stored = self._window.read(0, self.item.length)
        if not self.item.is_compressed:
            return stored
        parts, size = [], 0
        with self._blaming():
            for part in parse_maybe_compressed([stored], iter):
                parts.append(part)
                if (size := size + len(part)) > most:
                    raise Damaged(f"It decompresses to over {most} bytes")
        return b"".join(parts)

    def open(self, most: int = torch_save.MAX_PICKLE) -> Archive:
        window = self._window
        if self.item.is_compressed:
            data = self.data(most)
            window = Window(self.file, 0, len(data))
            window.held = [(0, memoryview(data))]
        with self._blaming():
            members, used = zips.members(window.read, window.stat.size)
            if (folder := torch_files.find_folder(members)) is None:
                raise Damaged("It is a zip file that torch.save did not write")
            return torch_files.open_zip(
                self._tasks, window, window.read, members, used, folder, float4=False
            )

    def tensor(self, info: TensorInfo) -> Entry:
        if self.item.length == info.nbytes and not self.item.is_compressed:
            entry = self._in_safetensors()
        else:
            entry = self.open(info.nbytes + torch_save.MAX_PICKLE).known.get("")
        with self._blaming():
            if entry is None or entry.info != info:
                raise Damaged(f"It is no {info.dtype} tensor of shape {list(info.shape)}")
            in_memory = self.item.is_compressed
            if isinstance(entry, Stored) and type(entry.region) is StoredMember and not in_memory:
                # In the file's own offsets, so that all of its chunks make one bulk read.
                member = entry.region.member
                start = member.start(self._window.read(member.header_offset, zips.LOCAL_HEADER))
                region = Region(self.file, self.item.offset + start)
                region.checked_whole = entry.region.checked_whole
                return replace(entry, region=region)
        return entry

    def _in_safetensors(self) -> Entry | None:
        """In torch's other layout, all of a file's tensors give the offset of one safetensors."""
        start = self.item.offset
        rest = Window(self.file, start, self.file.stat.size - start)
        with self._blaming():
            found = safetensors.parse(rest.read, rest.stat.size)[0].get(self.name)
        return None if found is None else entry_for(Region(self.file, start), found)

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        with errors_with_path(self.file.path):
            try:
                yield
            except Damaged as error:
                where = f"{self.name!r:.200}, at offset {self.item.offset}"
                raise Damaged(f"{error} (in {where})") from None


def fetch_ends(tasks: TaskGroup, sources: Iterable[Source]) -> None:
    """Fetch what it takes to open the items. One's end and the next one's start are one read."""
    batch = Batch(tasks)
    held: dict[Window, list[Piece]] = {}
    for source in sources:
        window, length = source._window, source.item.length
        if not window.held and (length <= _SMALL or not source.item.is_compressed):
            spans = [(0, length)] if length <= _SMALL else [(0, _EDGE), (length - _EDGE, _EDGE)]
            held[window] = [(offset, view_of(allocate(size))) for offset, size in spans]
            batch.want_pieces(Region(source.file, source.item.offset), held[window])
    batch.run()
    for window, pieces in held.items():
        window.held = pieces


class _Compressed(Entry):
    """Is fetched and decompressed whole for every read."""

    def __init__(self, source: Source, info: TensorInfo) -> None:
        self._source = source
        self._info = info

    @property
    def info(self) -> TensorInfo:
        return self._info

    def plan(self, batch: Batch) -> Finish:
        return lambda: read_entries(batch.tasks, [self._source.tensor(self._info)], batch.progress)[
            0
        ]
