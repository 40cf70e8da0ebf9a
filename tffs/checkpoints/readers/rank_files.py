"""Opens a state that many ranks saved. A rank's file is opened when its bytes are first wanted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from tffs.checkpoints.formats.native import rank_index
from tffs.checkpoints.formats.sharding import shards_near
from tffs.checkpoints.locations import named_by
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.files import OpenFiles, parse_twice, read_whole
from tffs.checkpoints.readers.safetensors import open_safetensors, with_saved_state
from tffs.checkpoints.tensors.chunked import Chunk, ChunkedTensor, DeferredChunk
from tffs.checkpoints.tensors.entries import Entry, TensorInfo
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.errors import CorruptFileError, FileChangedError, path_error
from tffs.formats.arrays import Box, Read
from tffs.formats.errors import Damaged, errors_with_path


@dataclass(frozen=True, slots=True, eq=False)
class _RanksTensor(ChunkedTensor):
    sharded: rank_index.ShardedTensor
    saved_world_size: int

    def writer(self, box: Box, world_size: int) -> int | None:
        first = next(shards_near(self.sharded.shape, self.sharded.splits, box), None)
        is_same_size = world_size == self.saved_world_size
        return self.sharded.writers[first[0]] if first and is_same_size else None


def open_ranks(files: OpenFiles, location: Location, file: Snapshot, read: Read) -> Checkpoint:
    index = rank_index.parse(read_whole(file, read, rank_index.MAX_SIZE))
    files.has_index = True

    @cache
    def open_rank(rank: int) -> Checkpoint:
        name = rank_index.file_name(index.folder, rank)
        try:
            own = files.open_named(named_by(location, name), file.path)
        except CorruptFileError as error:
            if files.any_changed():
                raise path_error(FileChangedError, file.path, "It has been replaced") from error
            raise
        with errors_with_path(own.path):
            checkpoint = parse_twice(own, partial(open_safetensors, own, float4=False))
            if checkpoint.metadata.get(rank_index.FILE_KEY) != name:
                raise Damaged(f"This is not the file that rank {rank} saved here")
        return checkpoint

    @cache
    def opener(rank: int) -> partial[Checkpoint]:
        """One for each rank, so that a batch can tell which chunks wait for the same file."""
        return partial(open_rank, rank)

    def find(rank: int, name: str, info: TensorInfo) -> Entry:
        checkpoint = open_rank(rank)
        if name not in checkpoint or checkpoint.entries[name].info != info:
            cause = f"It lacks the shard of tensor {name!r:.200} that the index puts in it"
            raise path_error(CorruptFileError, checkpoint.path, cause)
        return checkpoint.entries[name]

    def chunks_near(name: str, box: Box) -> Iterator[Chunk]:
        tensor = index.tensors[name]
        for shard, place in shards_near(tensor.shape, tensor.splits, box):
            rank, info = tensor.writers[shard], TensorInfo.of(tensor.dtype, tuple(map(len, place)))
            yield place, DeferredChunk(info, opener(rank), partial(find, rank, name, info))

    entries: dict[str, Entry] = {
        name: _RanksTensor(
            TensorInfo.of(each.dtype, each.shape),
            partial(chunks_near, name),
            each,
            index.world_size,
        )
        for name, each in index.tensors.items()
    }
    return with_saved_state(file.path, entries, index.metadata)
