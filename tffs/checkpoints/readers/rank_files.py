"""Opens a state that many ranks saved. A rank's file is opened when its bytes are first wanted."""

import math
from collections.abc import Iterator
from functools import cache, partial

from tffs.checkpoints.formats.native import rank_index
from tffs.checkpoints.formats.native.sharding import shards_near
from tffs.checkpoints.readers.checkpoint import Archive, Files, parse_twice, read_whole, sibling
from tffs.checkpoints.readers.safetensors import add_state, open_safetensors
from tffs.checkpoints.tensors.chunked import Chunk, Chunked, Deferred
from tffs.checkpoints.tensors.entries import Entry, TensorInfo
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.errors import CorruptFileError, FileChangedError, path_error
from tffs.formats.arrays import Box, Read, Shape, dtype_named
from tffs.formats.errors import Damaged, errors_with_path
from tffs.formats.urls import spelled_for


def open_ranks(files: Files, location: Location, file: Snapshot, read: Read) -> Archive:
    index = rank_index.parse(read_whole(file, read, rank_index.MAX_SIZE))
    files.has_index = True

    @cache
    def open_rank(rank: int) -> Archive:
        name = rank_index.file_name(index.folder, rank)
        try:
            own = files.open_named(sibling(location, spelled_for(location.path, name)), file.path)
        except CorruptFileError as error:
            if files.any_changed():
                raise path_error(FileChangedError, file.path, "It has been replaced") from error
            raise
        with errors_with_path(own.path):
            archive = parse_twice(own, partial(open_safetensors, own, float4=False))
            if archive.metadata.get(rank_index.FILE_KEY) != name:
                raise Damaged(f"This is not the file that rank {rank} saved here")
        return archive

    @cache
    def opener(rank: int) -> partial[Archive]:
        """One for each rank, so that a batch can tell which chunks wait for the same file."""
        return partial(open_rank, rank)

    def find(rank: int, name: str, info: TensorInfo) -> Entry:
        archive = open_rank(rank)
        if name not in archive or archive.known[name].info != info:
            cause = f"It lacks the shard of tensor {name!r:.200} that the index puts in it"
            raise path_error(CorruptFileError, archive.path, cause)
        return archive.known[name]

    def chunks_near(name: str, box: Box) -> Iterator[Chunk]:
        tensor = index.tensors[name]
        for shard, place in shards_near(tensor.shape, tensor.splits, box):
            rank, info = tensor.writers[shard], _info(tensor.dtype, tuple(map(len, place)))
            yield place, Deferred(info, opener(rank), partial(find, rank, name, info))

    entries: dict[str, Entry] = {
        name: Chunked(_info(tensor.dtype, tensor.shape), partial(chunks_near, name))
        for name, tensor in index.tensors.items()
    }
    tensors = {entry: index.tensors[name] for name, entry in entries.items()}

    def writer_of(entry: Entry, box: Box, world_size: int) -> int | None:
        tensor = tensors[entry]
        first = next(shards_near(tensor.shape, tensor.splits, box), None)
        return tensor.writers[first[0]] if first and world_size == index.world_size else None

    archive = Archive(file.path, entries, dict(index.metadata), left_out=[])
    archive.writer_of = writer_of
    add_state(archive)
    return archive


def _info(dtype: str, shape: Shape) -> TensorInfo:
    return TensorInfo(dtype, shape, math.prod(shape) * dtype_named(dtype).itemsize)
