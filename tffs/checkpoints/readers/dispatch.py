"""Tells which format a file is in, and calls the reader for it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tffs.checkpoints.formats import shard_index, zips
from tffs.checkpoints.formats.detection import Format, detect
from tffs.checkpoints.locations import named_by
from tffs.checkpoints.messages import names_left_out
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.dcp import open_dcp
from tffs.checkpoints.readers.files import OpenFiles, header_reader, parse_twice, read_whole
from tffs.checkpoints.readers.finding import find_file, find_latest
from tffs.checkpoints.readers.numpy import open_npy, open_npz
from tffs.checkpoints.readers.rank_files import open_ranks
from tffs.checkpoints.readers.safetensors import open_safetensors
from tffs.checkpoints.readers.tensorflow import open_bundle
from tffs.checkpoints.readers.torch_save import find_folder, open_legacy, open_zip
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged, errors_with_path
from tffs.formats.urls import base_name


def open_checkpoint(
    files: OpenFiles, location: Location, names: Sequence[str] | None, float4: bool
) -> Checkpoint:
    """With `names`, files that hold none of them may be left unopened."""
    location, file = find_file(files, location)
    with errors_with_path(file.path):
        return parse_twice(file, partial(_open_found, files, location, file, names, float4))


def _open_found(
    files: OpenFiles,
    location: Location,
    file: Snapshot,
    names: Sequence[str] | None,
    float4: bool,
    read: Read,
) -> Checkpoint:
    is_index = base_name(location.path).endswith(".index")
    kind = detect(read, file.stat.size, otherwise=Format.TF_INDEX if is_index else None)
    # These two have checksums, so their Damaged must reach `parse_twice`, which reads again.
    if kind is Format.SAFETENSORS:
        return open_safetensors(file, read, float4=float4)
    if kind is Format.RANK_INDEX:
        return open_ranks(files, location, file, read)
    if kind is Format.TF_STATE:
        files.has_index = True
        location, file = find_latest(files, location, read(0, 16 << 10))
        kind, read = Format.TF_INDEX, header_reader(file)
    with errors_with_path(file.path):
        if kind is Format.TF_INDEX:
            return open_bundle(files, location, file, read, names)
        if kind is Format.DCP:
            return open_dcp(files, location, file, names)
        if kind is Format.SHARD_INDEX:
            return _open_sharded(files, location, file, read, names, float4)
        return _open_single(files, file, read, kind, float4)


def _open_single(
    files: OpenFiles, file: Snapshot, read: Read, kind: Format, float4: bool
) -> Checkpoint:
    if kind is Format.SAFETENSORS:
        return open_safetensors(file, read, float4=float4)
    if kind is Format.NPY:
        return open_npy(file, read)
    if kind is Format.TORCH_LEGACY:
        return open_legacy(file, read, float4=float4)
    if kind is not Format.ZIP:
        raise Damaged("This is an index, where a shard of tensors should be")
    members, used = zips.members(read, file.stat.size)
    members = {name: each for name, each in members.items() if not name.startswith("__MACOSX/")}
    folder = find_folder(members)
    if folder is None:
        return open_npz(files.tasks, file, members, used)
    return open_zip(files.tasks, file, read, members, used, folder, float4=float4)


def _open_sharded(
    files: OpenFiles,
    location: Location,
    index: Snapshot,
    read: Read,
    names: Sequence[str] | None,
    float4: bool,
) -> Checkpoint:
    shard_of, metadata = shard_index.parse(read_whole(index, read, shard_index.MAX_SIZE))
    wanted = list(shard_of) if names is None else [name for name in names if name in shard_of]
    contents: dict[str, list[str]] = {}
    for name in wanted:
        contents.setdefault(shard_of[name], []).append(name)
    located = {shard: named_by(location, shard) for shard in contents}
    files.expect_shards(location, list(located.values()))

    def open_shard(shard: str) -> Checkpoint:
        file = files.open_named(located[shard], index.path)
        with errors_with_path(file.path):
            read = header_reader(file)
            checkpoint = _open_single(files, file, read, detect(read, file.stat.size), float4)
            for name in contents[shard]:
                if name not in checkpoint:
                    raise Damaged(f"The index puts {name!r:.200} in this shard, which lacks it")
        held = (*checkpoint.names, *checkpoint.unlisted)
        others = (name for name in held if shard_of.get(name) != shard)
        omitted = names_left_out(others, file.path, "the index does not put them there")
        entries = checkpoint.look_up(contents[shard])
        return replace(checkpoint, entries=entries, left_out=[*checkpoint.left_out, *omitted])

    shards = files.open_each(location, open_shard, contents)
    for shard in shards.values():
        metadata |= shard.metadata
    metadata.pop("total_size", None)
    return Checkpoint(
        index.path,
        {name: shards[shard_of[name]].entries[name] for name in wanted},
        shard_of.keys(),
        [each for shard in shards.values() for each in shard.left_out],
        metadata,
        is_from_torch=any(shard.is_from_torch for shard in shards.values()),
    )
