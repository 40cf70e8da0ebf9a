"""Opens a state that many ranks saved. A rank's file is opened when its bytes are first wanted."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from tffs.checkpoints.formats.native import rank_index
from tffs.checkpoints.formats.sharding import shards_near
from tffs.checkpoints.locations import named_by
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.delta import open_delta
from tffs.checkpoints.readers.files import OpenFiles, header_reader, read_whole
from tffs.checkpoints.readers.safetensors import open_safetensors, with_saved_state
from tffs.checkpoints.tensors.batch import ReadBatch, in_groups
from tffs.checkpoints.tensors.chunked import Chunk, ChunkedTensor, DeferredChunk
from tffs.checkpoints.tensors.entries import Entry, TensorInfo
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.errors import CorruptFileError, FileChangedError, path_error
from tffs.formats.arrays import Box, Read
from tffs.formats.errors import Damaged, errors_with_path

# The ranks' copies of one tensor are checked this much at a time.
_CHECK_BYTES = 32 << 20


@dataclass(frozen=True, slots=True, eq=False)
class RanksTensor(ChunkedTensor):
    """If the ranks' copies differ, the checkpoint's entry is the lowest rank's."""

    sharded: rank_index.ShardedTensor
    saved_world_size: int
    copy_of: Callable[[int], Entry | None] | None = None
    """If the copies differ, gives that of a rank, or None if it held none."""
    first_copy: Entry | None = None
    """In what `copy_of` gives, the checkpoint's entry."""

    @property
    def copy_number(self) -> int:
        copies = self.sharded.copies
        return 0 if self.first_copy is None else 1 + copies.index(self.sharded.writers)

    def plan_check(self, batch: ReadBatch) -> Callable[[], bool]:
        def check_other_copies(copy_of: Callable[[int], Entry | None]) -> None:
            ranks = {own: rank for rank, own in enumerate(self.sharded.copies)}
            ranks.pop(self.sharded.writers, None)
            copies = filter(None, map(copy_of, ranks.values()))
            for group in in_groups(copies, lambda copy: copy.info.nbytes, _CHECK_BYTES):
                own_batch = ReadBatch(batch.tasks)
                for copy in group:
                    copy.plan_check(own_batch)
                own_batch.run()

        if self.copy_of is not None:
            batch.follow_ups.append(partial(check_other_copies, self.copy_of))
        return ChunkedTensor.plan_check(self, batch)

    def writer(self, box: Box, world_size: int) -> int | None:
        first = next(shards_near(self.sharded.shape, self.sharded.splits, box), None)
        is_same_size = world_size == self.saved_world_size
        return self.sharded.writers[first[0]] if first and is_same_size else None


def open_ranks(files: OpenFiles, location: Location, file: Snapshot, read: Read) -> Checkpoint:
    index = rank_index.parse(read_whole(file, read, rank_index.MAX_SIZE))
    files.has_index = True

    @cache
    def open_rank(rank: int) -> Checkpoint:
        name = rank_index.file_name(index.folder, rank, index.is_delta)
        try:
            own = files.open_named(named_by(location, name), file.path)
        except CorruptFileError as error:
            if files.any_changed():
                raise path_error(FileChangedError, file.path, "It has been replaced") from error
            raise
        with errors_with_path(own.path):
            if index.is_delta:
                checkpoint = open_delta(files, location, own, header_reader(own))
            else:
                checkpoint = open_safetensors(own, header_reader(own), float4=False)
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

    def chunks_near(name: str, tensor: rank_index.ShardedTensor, box: Box) -> Iterator[Chunk]:
        for shard, place in shards_near(tensor.shape, tensor.splits, box):
            rank, info = tensor.writers[shard], TensorInfo.of(tensor.dtype, tuple(map(len, place)))
            yield place, DeferredChunk(info, opener(rank), partial(find, rank, name, info))

    def entry(name: str, tensor: rank_index.ShardedTensor, first: Entry | None) -> Entry:
        info, chunks = TensorInfo.of(tensor.dtype, tensor.shape), partial(chunks_near, name, tensor)
        copies = partial(copy_of, name) if tensor.copies and first is None else None
        return RanksTensor(info, chunks, tensor, index.world_size, copies, first)

    @cache  # The names of a tied tensor get one entry.
    def copy_of(name: str, rank: int) -> Entry | None:
        tensor = index.tensors[name]
        own = tensor.copies[rank]
        return None if own is None else entry(name, tensor._replace(writers=own), entries[name])

    entries = {name: entry(name, tensor, None) for name, tensor in index.tensors.items()}
    checkpoint = with_saved_state(file.path, entries, index.metadata)
    return replace(checkpoint, ranks_differ=index.ranks_differ)
