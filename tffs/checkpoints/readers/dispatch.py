"""Tells which format a file is in, and calls the reader for it."""

from collections.abc import Sequence
from functools import partial

from tffs.checkpoints.formats import zips
from tffs.checkpoints.formats.detection import (
    Format,
    detect,
    refuse_rank_part,
    refuse_several_saves,
)
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.checkpoints.readers.dcp import open_dcp
from tffs.checkpoints.readers.delta import open_delta
from tffs.checkpoints.readers.files import OpenFiles, header_reader
from tffs.checkpoints.readers.finding import find_file, find_latest
from tffs.checkpoints.readers.numpy import open_npy, open_npz
from tffs.checkpoints.readers.rank_files import open_ranks
from tffs.checkpoints.readers.safetensors import open_safetensors
from tffs.checkpoints.readers.shards import open_sharded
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
    is_index, read = base_name(location.path).endswith(".index"), header_reader(file)
    with errors_with_path(file.path):
        kind = detect(read, file.stat.size, otherwise=Format.TF_INDEX if is_index else None)
        if kind is Format.TF_STATE:
            files.has_index = True
            location, file = find_latest(files, location, read(0, 16 << 10))
            kind, read = Format.TF_INDEX, header_reader(file)
    with errors_with_path(file.path):
        if kind is Format.TF_INDEX:
            return open_bundle(files, location, file, read, names)
        open_file = partial(_open_file, files, float4)
        if kind is Format.DCP:
            return open_dcp(files, location, file, names, open_file)
        if kind is Format.RANK_INDEX:
            return open_ranks(files, location, file, read)
        if kind is Format.DELTA:
            checkpoint = open_delta(files, location, file, read)
            refuse_rank_part(base_name(file.path), checkpoint.metadata)
            return checkpoint
        if kind is Format.SHARD_INDEX:
            return open_sharded(files, location, file, read, names, open_file)
        return _open_single(files, float4, file, read, kind)


def _open_file(files: OpenFiles, float4: bool, file: Snapshot) -> Checkpoint:
    with errors_with_path(file.path):
        read = header_reader(file)
        return _open_single(files, float4, file, read, detect(read, file.stat.size))


def _open_single(
    files: OpenFiles, float4: bool, file: Snapshot, read: Read, kind: Format
) -> Checkpoint:
    if kind is Format.SAFETENSORS:
        checkpoint = open_safetensors(file, read, float4=float4)
        refuse_rank_part(base_name(file.path), checkpoint.metadata)
        return checkpoint
    refuse_rank_part(base_name(file.path), {})
    if kind is Format.NPY:
        return open_npy(file, read)
    if kind is Format.TORCH_LEGACY:
        return open_legacy(file, read, float4=float4)
    if kind is not Format.ZIP:
        raise Damaged("This is an index, where a shard of tensors should be")
    members, used = zips.members(read, file.stat.size)
    refuse_several_saves(read, file.stat.size, used)
    members = {name: each for name, each in members.items() if not name.startswith("__MACOSX/")}
    folder = find_folder(members)
    if folder is None:
        return open_npz(files.tasks, file, members)
    return open_zip(files.tasks, file, members, folder, float4=float4)
