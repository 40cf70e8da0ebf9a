"""Opens a sharded Hugging Face model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.locations import named_by
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.files import OpenFiles, read_whole
from tffs.checkpoints.tensors.entries import Entry, UnreadableTensor
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.formats.arrays import Read, Undecodable
from tffs.formats.errors import Damaged, errors_with_path


def open_sharded(
    files: OpenFiles,
    location: Location,
    index: Snapshot,
    read: Read,
    names: Sequence[str] | None,
    open_file: Callable[[Snapshot], Checkpoint],
) -> Checkpoint:
    """A tensor that the index omits is part of the model too, as it is for transformers."""
    shard_of, metadata = shard_index.parse(read_whole(index, read, shard_index.MAX_SIZE))
    wanted = names if names is not None and shard_of.keys() >= set(names) else None
    contents: dict[str, list[str]] = {}
    for name in shard_of if wanted is None else wanted:
        contents.setdefault(shard_of[name], []).append(name)
    files.expect_shards(location, [named_by(location, shard) for shard in contents])

    def open_shard(shard: str) -> Checkpoint | None:
        if shard in contents:
            file = files.open_named(named_by(location, shard), index.path)
        elif (found := files.open_if_there(location, shard)) is None:
            return None
        else:
            file = found
        checkpoint, listed = open_file(file), contents.get(shard, [])
        with errors_with_path(file.path):
            for name in listed:
                if name not in checkpoint:
                    raise Damaged(f"The index puts {name!r:.200} in this shard, which lacks it")
        omitted = [name for name in checkpoint.names if name not in shard_of]
        return replace(checkpoint, entries=checkpoint.look_up(listed + omitted), names=omitted)

    unnamed = shard_index.unnamed_shards(contents) if wanted is None else []
    opened = files.open_each(location, open_shard, [*contents, *unnamed])
    shards = {name: shard for name, shard in opened.items() if shard is not None}
    entries = {
        name: shards[shard_of[name]].entries[name]
        for name in (shard_of if wanted is None else wanted)
    }
    for shard in shards.values():
        metadata |= shard.metadata
        for name in shard.names:
            entries[name] = _ambiguous(entries[name]) if name in entries else shard.entries[name]
    metadata.pop("total_size", None)
    is_from_torch = any(shard.is_from_torch for shard in shards.values())
    listed = dict.fromkeys([*shard_of, *entries]).keys()
    return Checkpoint(index.path, entries, listed, metadata, is_from_torch=is_from_torch)


def _ambiguous(entry: Entry) -> Entry:
    info, reason = entry.info, "several shards hold it, so add the right one to the index"
    return UnreadableTensor(Undecodable(info.dtype, info.shape, info.nbytes, reason))
