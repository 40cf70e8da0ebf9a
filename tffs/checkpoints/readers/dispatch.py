"""From a user's path to an open checkpoint: which file is meant, and which format it is in."""

import contextlib
import errno
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats import shard_index, zips
from tffs.checkpoints.formats.detection import Format, detect
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.tensorflow import tensor_bundle
from tffs.checkpoints.formats.torch import dcp
from tffs.checkpoints.readers import dcp as dcp_files
from tffs.checkpoints.readers import numpy as numpy_files
from tffs.checkpoints.readers import tensorflow as tensorflow_files
from tffs.checkpoints.readers import torch_save as torch_files
from tffs.checkpoints.readers.checkpoint import (
    Archive,
    Files,
    names_left_out,
    parse_twice,
    read_whole,
    reader_of,
    sibling,
)
from tffs.checkpoints.readers.mapped_files import MappedFiles
from tffs.checkpoints.readers.rank_files import open_ranks
from tffs.checkpoints.readers.safetensors import open_safetensors
from tffs.core import Components, tree
from tffs.core.read import Snapshot, restart_on_change
from tffs.core.runtime import log
from tffs.core.store import Location
from tffs.errors import CorruptFileError, FileChangedError, path_error
from tffs.formats.arrays import Read
from tffs.formats.errors import Damaged, errors_with_path
from tffs.formats.urls import base_name, spelled_for, split_query

Result = TypeVar("Result")

# What a folder is taken to mean, the first that it holds.
_USUAL_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "checkpoint",
)
_INDEX_SUFFIXES = (shard_index.SUFFIX, ".index")
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".npy")
_DATA_SHARD = re.compile(r"(.*)\.data-\d{5}-of-\d{5}")
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.")
_ONE_OF_SEVERAL_SHARDS = re.compile(r"-\d{5}-of-(?!00001)\d{5}\.")
_MISSING = (FileNotFoundError, NotADirectoryError)


def with_archive(
    core: Components,
    location: Location,
    use: Callable[[Archive, Files], Result],
    *,
    names: Sequence[str] | None = None,
    keep_open: bool = False,
    may_guess: bool = False,
    uncached: bool = False,
    mapped: bool = False,
    float4: bool = False,
    ranks: Ranks | None = None,
) -> Result:
    """Call `use` on one version of a checkpoint, and on the new one if it changes meanwhile.

    `may_guess` is for a `use` that shows nothing until it ends: it may get an old version first.
    Unless `names` are all that is wanted, whatever was left out is then logged. All of `ranks`
    get the same version, and start again together.
    """
    tries: list[Files] = []
    ranks = ranks or Ranks()

    def attempt() -> Result:
        readers = core.readers if keep_open else None
        guess = may_guess and not tries
        parts = core.snapshots, core.tasks, core.guesses, readers
        files = MappedFiles(core) if mapped else Files(*parts, may_guess=guess, uncached=uncached)
        tries.append(files)
        with ranks.together(), contextlib.ExitStack() as closing:
            closing.callback(files.close)
            closing.enter_context(files.tasks)
            try:
                archive = _open_archive(files, location, names, float4)
                if ranks.size > 1:
                    ranks.decide(files.versions(), _check_same_versions)
                result = use(archive, files)
            except Exception:
                files.confirm_guesses()  # An old version's error must not show either.
                raise
            files.confirm_guesses()
            for left_out in archive.left_out if names is None else ():
                log.warning("Left out %s of %s: %s", *left_out)
            if keep_open:
                closing.pop_all()
            return result

    return restart_on_change(attempt, lambda error: _is_due_to_change(error, tries[-1], ranks))


def _check_same_versions(opened: list[dict[str, object]]) -> None:
    first: dict[str, object] = {}
    for versions in opened:
        for path, version in versions.items():
            if first.setdefault(path, version) != version:
                raise path_error(FileChangedError, path, "The ranks see different versions of it")


def _is_due_to_change(error: OSError, files: Files, ranks: Ranks) -> bool:
    if isinstance(error, FileChangedError):
        files.any_changed()  # Its other files have probably been replaced too.
        return True
    # An index that has since been replaced names shards that are gone, or do not match it.
    return isinstance(error, CorruptFileError) and ranks.decide(
        files.has_index and files.any_changed(), any
    )


def _open_archive(
    files: Files, location: Location, names: Sequence[str] | None, float4: bool
) -> Archive:
    """With `names`, files that hold none of them may be left unopened."""
    location, file = _find_file(files, location)
    with errors_with_path(file.path):
        return parse_twice(file, partial(_open_found, files, location, file, names, float4))


def _open_found(
    files: Files,
    location: Location,
    file: Snapshot,
    names: Sequence[str] | None,
    float4: bool,
    read: Read,
) -> Archive:
    is_index = base_name(location.path).endswith(".index")
    kind = detect(read, file.stat.size, otherwise=Format.TF_INDEX if is_index else None)
    if kind is Format.SAFETENSORS:
        return open_safetensors(file, read, float4=float4)
    if kind is Format.RANK_INDEX:
        return open_ranks(files, location, file, read)
    if kind is Format.TF_STATE:
        files.has_index = True
        location, file = _find_latest(files, location, read(0, 16 << 10))
        kind, read = Format.TF_INDEX, reader_of(file)
    with errors_with_path(file.path):
        if kind is Format.TF_INDEX:
            return tensorflow_files.open_bundle(files, location, file, read, names)
        if kind is Format.DCP:
            return dcp_files.Folder(files, location, file, names)
        if kind is Format.SHARD_INDEX:
            return _open_sharded(files, location, file, read, names, float4)
        return _open_single(files, file, read, kind, float4)


def _open_single(files: Files, file: Snapshot, read: Read, kind: Format, float4: bool) -> Archive:
    if kind is Format.SAFETENSORS:
        return open_safetensors(file, read, float4=float4)
    if kind is Format.NPY:
        return numpy_files.open_npy(file, read)
    if kind is Format.TORCH_LEGACY:
        return torch_files.open_legacy(file, read, float4=float4)
    if kind is not Format.ZIP:
        raise Damaged("This is an index, where a shard of tensors should be")
    members, used = zips.members(read, file.stat.size)
    members = {name: each for name, each in members.items() if not name.startswith("__MACOSX/")}
    folder = torch_files.find_folder(members)
    if folder is None:
        return numpy_files.Npz(files.tasks, file, members, used)
    return torch_files.open_zip(files.tasks, file, read, members, used, folder, float4=float4)


def _open_sharded(
    files: Files,
    location: Location,
    index: Snapshot,
    read: Read,
    names: Sequence[str] | None,
    float4: bool,
) -> Archive:
    shard_of, metadata = shard_index.parse(read_whole(index, read, shard_index.MAX_SIZE))
    wanted = list(shard_of) if names is None else [name for name in names if name in shard_of]
    contents: dict[str, list[str]] = {}
    for name in wanted:
        contents.setdefault(shard_of[name], []).append(name)
    located = {shard: sibling(location, spelled_for(location.path, shard)) for shard in contents}
    if isinstance(files, MappedFiles):
        files.copy_shards(location, list(located.values()))

    def open_shard(shard: str) -> Archive:
        file = files.open_named(located[shard], index.path)
        with errors_with_path(file.path):
            read = reader_of(file)
            archive = _open_single(files, file, read, detect(read, file.stat.size), float4)
            for name in contents[shard]:
                if name not in archive:
                    raise Damaged(f"The index puts {name!r:.200} in this shard, which lacks it")
        archive.look_up(contents[shard])
        others = (
            name for name in (*archive.names, *archive.unlisted) if shard_of.get(name) != shard
        )
        archive.left_out += names_left_out(others, file.path, "the index does not put them there")
        return archive

    shards = files.open_each(location, open_shard, contents)
    for shard in shards.values():
        metadata |= shard.metadata
    metadata.pop("total_size", None)
    entries = {name: shards[shard_of[name]].known[name] for name in wanted}
    left_out = [each for shard in shards.values() for each in shard.left_out]
    archive = Archive(index.path, entries, metadata, left_out=left_out)
    archive.is_from_torch = any(shard.is_from_torch for shard in shards.values())
    archive.names = shard_of.keys()
    return archive


def _find_file(files: Files, location: Location) -> tuple[Location, Snapshot]:
    name = base_name(location.path)
    if data_shard := _DATA_SHARD.fullmatch(name):
        location = sibling(location, f"{data_shard[1]}.index")
    try:
        return location, files.open(location)
    except IsADirectoryError:
        try:
            inside = _choose_in_folder(files, location)
            return inside, files.open(inside)
        except FileNotFoundError as error:
            failure: OSError = error
    except FileNotFoundError as error:
        failure = error
    if name and not data_shard and (found := _find_index(files, location, name)):
        return found
    raise failure


def _find_index(files: Files, location: Location, name: str) -> tuple[Location, Snapshot] | None:
    """The index of the sharded model or TensorFlow checkpoint that `name` stands for."""
    is_prefix = not name.endswith((*_FILE_SUFFIXES, *_INDEX_SUFFIXES))  # As TensorFlow's are.
    candidates = [*shard_index.index_names(name), f"{name}.index"]
    for candidate in reversed(candidates) if is_prefix else candidates:
        index = sibling(location, candidate)
        try:
            return index, files.open(index)
        except (*_MISSING, IsADirectoryError):
            pass
        except PermissionError:
            if not split_query(location.path)[1]:  # A signature may cover only the URL given.
                raise
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
    return None


def _choose_in_folder(files: Files, folder: Location) -> Location:
    children = tree.list_directory(folder)
    names = [name for name, stat in children.items() if not stat.is_dir and name[0] != "."]
    for name in _USUAL_NAMES:
        if name in names:
            return folder.child(name)
    if metadata := dcp_files.metadata_among(children):
        return folder.child(metadata)
    if "variables" in children:
        saved_model = folder.child("variables/variables.index")
        if saved_model.find() is not None:
            return saved_model
    choices = _checkpoint_names(names)
    for suffixes in (
        (".safetensors.index.json",),
        _INDEX_SUFFIXES,
        (".safetensors",),
        _FILE_SUFFIXES,
    ):
        candidates = [name for name in choices if name.endswith(suffixes)]
        if len(candidates) == 1 and not _ONE_OF_SEVERAL_SHARDS.search(candidates[0]):
            return folder.child(choices[candidates[0]])
        if candidates:
            shown = ", ".join(candidates[:5]) + (", ..." if len(candidates) > 5 else "")
            cause = f"The folder has no one checkpoint or index. Name a file: {shown}"
            raise path_error(IsADirectoryError, folder.path, cause)
    cause = "The folder holds no checkpoint"
    if any(name.endswith(dcp.SUFFIX) for name in names):
        cause += f": it has no {dcp.METADATA}, so its save did not finish, or a copy left that out"
    elif any(map(step_manifest.NAME.fullmatch, names)):
        cause += ", but a CheckpointManager's steps. Name one's data file, which path(step) gives"
    raise path_error(FileNotFoundError, folder.path, cause)


def _checkpoint_names(files: list[str]) -> dict[str, str]:
    """The file to open for each name. A variant's index goes by the name of its whole file."""
    choices = {name: name for name in files}
    indexes = {name: whole for name in files if (whole := shard_index.whole_name(name))}
    for index, whole in indexes.items():
        if whole in files and whole.endswith(_FILE_SUFFIXES):  # It wins, as it does for a path.
            del choices[index]
        elif not index.endswith(shard_index.SUFFIX):
            choices[whole] = choices.pop(index)
    return {name: file for name, file in choices.items() if not (indexes and _SHARD.search(name))}


def _find_latest(files: Files, state: Location, text: bytes) -> tuple[Location, Snapshot]:
    """The index that a `checkpoint` file names. Where it points elsewhere, the folder has moved."""
    prefix = tensor_bundle.latest_prefix(text)
    for name in dict.fromkeys([prefix, re.split(r"[/\\]", prefix)[-1]]):
        for candidate in f"{name}.index", name:  # The second is a V1 file, to be refused as such.
            if shard_index.stays_inside(candidate):
                location = sibling(state, spelled_for(state.path, candidate))
                with contextlib.suppress(*_MISSING, IsADirectoryError):
                    return location, files.open(location)
    raise Damaged(f"It names the checkpoint {prefix!r:.200}, which is not in its folder")
