"""Which file a user's path means: it may name a folder, a prefix or a sharded model."""

import contextlib
import errno
import re

from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.formats.detection import CONSOLIDATE, RANK_SHARD
from tffs.checkpoints.formats.native import step_manifest
from tffs.checkpoints.formats.tensorflow import tensor_bundle
from tffs.checkpoints.formats.torch import dcp
from tffs.checkpoints.locations import named_by, sibling
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.readers.dcp import metadata_among
from tffs.checkpoints.readers.files import OpenFiles
from tffs.core import tree
from tffs.core.folders import index_names, whole_name
from tffs.core.read import Snapshot
from tffs.core.store import Location
from tffs.errors import UnsupportedError, path_error
from tffs.formats.errors import Damaged
from tffs.formats.urls import base_name, split_query

# A folder means the first of these that it holds.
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


def find_file(files: OpenFiles, location: Location) -> tuple[Location, Snapshot]:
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


def _find_index(
    files: OpenFiles, location: Location, name: str
) -> tuple[Location, Snapshot] | None:
    """The index of the sharded model or TensorFlow checkpoint that `name` stands for."""
    is_prefix = not name.endswith((*_FILE_SUFFIXES, *_INDEX_SUFFIXES))  # As TensorFlow's are.
    candidates = [*index_names(name), f"{name}.index"]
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


def _choose_in_folder(files: OpenFiles, folder: Location) -> Location:
    children = files.listing = tree.list_directory(folder)
    names = [name for name, stat in children.items() if not stat.is_dir and name[0] != "."]
    for name in _USUAL_NAMES:
        if name in names:
            return folder.child(name)
    if metadata := metadata_among(children):
        return folder.child(metadata)
    if "variables" in children:
        saved_model = folder.child("variables/variables.index")
        if saved_model.find() is not None:
            return saved_model
    is_run = sum(bool(step_manifest.DATA_NAME.fullmatch(name)) for name in names) > 1
    # Of several steps, the only one with a certain suffix may be an old one.
    others = [name for name in names if not (is_run and step_manifest.DATA_NAME.fullmatch(name))]
    choices = _checkpoint_names(others)
    for suffixes in (
        (".safetensors.index.json",),
        _INDEX_SUFFIXES,
        (".safetensors",),
        _FILE_SUFFIXES,
    ):
        candidates = [name for name in choices if name.endswith(suffixes)]
        if len(candidates) == 1 and not _ONE_OF_SEVERAL_SHARDS.search(candidates[0]):
            return folder.child(choices[candidates[0]])
        if candidates and all(map(RANK_SHARD.match, candidates)):
            cause = f"Each file holds one rank's parts of the tensors. {CONSOLIDATE}"
            raise path_error(UnsupportedError, folder.path, cause)
        if candidates:
            cause = (
                f"The folder has no one checkpoint or index. Name a file: {first_few(candidates)}"
            )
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
    indexes = {name: whole for name in files if (whole := whole_name(name))}
    for index, whole in indexes.items():
        if whole in files and whole.endswith(_FILE_SUFFIXES):  # The whole file wins.
            del choices[index]
        elif not index.endswith(shard_index.SUFFIX):
            choices[whole] = choices.pop(index)
    return {name: file for name, file in choices.items() if not (indexes and _SHARD.search(name))}


def find_latest(files: OpenFiles, state: Location, text: bytes) -> tuple[Location, Snapshot]:
    """The index that a `checkpoint` file names. If that is elsewhere, the folder has moved."""
    prefix = tensor_bundle.latest_prefix(text)
    for name in dict.fromkeys([prefix, re.split(r"[/\\]", prefix)[-1]]):
        for candidate in f"{name}.index", name:  # The second is a V1 file, to be refused as such.
            if shard_index.stays_inside(candidate):
                location = named_by(state, candidate)
                with contextlib.suppress(*_MISSING, IsADirectoryError):
                    return location, files.open(location)
    raise Damaged(f"It names the checkpoint {prefix!r:.200}, which is not in its folder")
