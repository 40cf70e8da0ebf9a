"""Writes a model as one file or as shards, and deletes the files that it replaces."""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Sequence

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats import shard_index
from tffs.checkpoints.locations import sibling
from tffs.checkpoints.save.upload import (
    FileContents,
    check_shared,
    cleaning_up,
    find_if_allowed,
    refuse_folder,
    write_file,
    write_small_file,
)
from tffs.core import Components, tree
from tffs.core.folders import index_names, replaced_weights
from tffs.core.read import read_bytes
from tffs.core.runtime import Progress
from tffs.core.store import Location
from tffs.errors import FileChangedError, path_error
from tffs.formats.errors import Damaged
from tffs.formats.urls import base_name

_SUFFIX = ".safetensors"

Writing = Callable[[Sequence[FileContents]], contextlib.AbstractContextManager[object]]
"""Wraps the writing of files that the ranks write at the same time, one each."""

# A whole save and a sharded one of the same name can each delete the other's model, since no store
# makes a delete depend on another file. So each looks afterwards, and saves again if none is left.
_TRIES = 4


def write_whole(
    core: Components,
    location: Location,
    write: Callable[[Progress | None], None],
    progress: Progress | None,
) -> None:
    """Call `write` for one whole file, which also replaces a sharded model of its name."""
    name = base_name(location.path)
    if not name.endswith(_SUFFIX):
        refuse_folder(location)
        write(progress)
        return

    def attempt(progress: Progress | None) -> bool:
        write(progress)
        with cleaning_up():
            indexes = _old_indexes(core, location)
            old = replaced_weights(indexes, [name])
            if old and find_if_allowed(location):  # Or else a later save has replaced this one.
                # An index goes first, so that its saver never finds it without its shards.
                first = [each for each in old if each in indexes]
                tree.remove_files(core.tasks, location, [sibling(location, n).path for n in first])
                _remove(core, location, (each for each in old if each not in indexes))
                return _has_model(location)
        return True

    _until_a_model_stays(location, attempt, progress)


def write_shards(
    core: Components,
    ranks: Ranks,
    location: Location,
    files: list[FileContents],
    writing: Writing,
    progress: Progress | None,
) -> None:
    """The old model stays whole until the new index replaces its own.

    The ranks take the files in turn, and rank 0 does the rest.
    """
    whole = Location(location.store, ranks.from_first(lambda: _whole_file(location).path))

    def attempt(progress: Progress | None) -> bool:
        names = _write_new_shards(core, ranks, whole, files, writing, progress)
        return ranks.from_first(lambda: _commit_shards(core, whole, files, names))

    _until_a_model_stays(whole, attempt, progress)
    if ranks.rank:
        whole.invalidate()
        _index_of(whole).invalidate()


def _whole_file(location: Location) -> Location:
    """Where the model would be if it were not sharded."""
    location.refuse_if_read_only()
    name = base_name(location.path).removesuffix(shard_index.SUFFIX)
    if not name.endswith(_SUFFIX):
        if name != base_name(location.path):
            raise ValueError(f"An index's name must end in {_SUFFIX}{shard_index.SUFFIX}")
        _refuse_file(location)
        location, name = location.child(f"model{_SUFFIX}"), f"model{_SUFFIX}"
    if not shard_index.stays_inside(
        f"{name.removesuffix(_SUFFIX)}-00000000-00001-of-00001{_SUFFIX}"
    ):
        raise ValueError(f"An index cannot name shards of {name!r}")
    return sibling(location, name)


def _index_of(whole: Location) -> Location:
    return sibling(whole, index_names(base_name(whole.path))[0])


def _until_a_model_stays(
    whole: Location, attempt: Callable[[Progress | None], bool], progress: Progress | None
) -> None:
    if not any(attempt(None if tries else progress) for tries in range(_TRIES)):
        cause = "Another save of this name keeps deleting the model. Run one at a time"
        raise path_error(FileChangedError, whole.path, cause)


def _has_model(whole: Location) -> bool:
    names = index_names(base_name(whole.path))
    return any(map(find_if_allowed, [whole, *(sibling(whole, name) for name in names)]))


def _commit_shards(
    core: Components, whole: Location, files: list[FileContents], names: list[str]
) -> bool:
    """Returns whether a model is left."""
    index = _index_of(whole)
    old = _old_indexes(core, whole)  # Read again, as another save may have ended since.
    shard_of = {key: shard for shard, file in zip(names, files, strict=True) for key in file.infos}
    total = sum(file.nbytes for file in files)
    write_small_file(core.uploads, index, shard_index.build(shard_of, total))
    was_whole = _remove_whole(whole, index)
    _remove(core, whole, replaced_weights(old, {base_name(index.path), *names}))
    return not was_whole or _has_model(whole)


def _write_new_shards(
    core: Components,
    ranks: Ranks,
    whole: Location,
    files: list[FileContents],
    writing: Writing,
    progress: Progress | None,
) -> list[str]:
    """Returns their names. No file is overwritten: it may be a shard of a save still under way."""
    endings = [f"-{n + 1:05d}-of-{len(files):05d}{_SUFFIX}" for n in range(len(files))]
    stem, unique_stem = ranks.from_first(lambda: _choose_stems(core, whole, endings))
    names: list[str] = []
    written: list[str] = []  # By this rank.
    try:
        while len(names) < len(files):
            turn, is_unique = slice(len(names), len(names) + ranks.size), stem == unique_stem
            new = [stem + ending for ending in endings[turn]]
            try:
                with ranks.together(), writing(files[turn]):
                    if ranks.rank < len(new):
                        shard, contents = sibling(whole, new[ranks.rank]), files[turn][ranks.rank]
                        write_file(core.uploads, shard, contents, progress, overwrite=is_unique)
                        written.append(new[ranks.rank])
            except FileExistsError:
                if is_unique:
                    raise
                stem = unique_stem
            else:
                names += new
        if ranks.size > 1 and whole.store.is_local:
            ranks.from_first(lambda: check_shared(whole, names))
    except BaseException:
        _remove(core, whole, written)
        raise
    _remove(core, whole, set(written) - set(names))
    return names


def _choose_stems(core: Components, whole: Location, endings: list[str]) -> tuple[str, str]:
    """How the shards' names start, and how they do once such a name turns out to be taken."""
    stem = base_name(whole.path).removesuffix(_SUFFIX)
    unique_stem, in_use = f"{stem}-{secrets.token_hex(4)}", _shards_in(core, _index_of(whole))
    is_taken = any(stem + ending in in_use for ending in endings)
    if is_taken or find_if_allowed(sibling(whole, stem + endings[0])):
        return unique_stem, unique_stem
    return stem, unique_stem


def _refuse_file(folder: Location) -> None:
    stat = find_if_allowed(Location(folder.store, folder.path.removesuffix("/") or "."))
    if stat is not None and not stat.is_dir:
        raise path_error(NotADirectoryError, folder.path)


def _remove_whole(whole: Location, index: Location) -> bool:
    """The unsharded file would hide the new index, so failing to delete it fails the save.

    Returns whether such a file was seen.
    """
    try:
        stat = whole.find(fresh=True)
    except PermissionError:  # It is missing, or may not be read.
        with contextlib.suppress(FileNotFoundError, PermissionError):
            whole.store.delete(whole.path)
        return False
    if stat is None or stat.is_dir:
        return False
    if find_if_allowed(index):  # Or else a later save has won.
        with contextlib.suppress(FileNotFoundError):
            whole.store.delete(whole.path)
    return True


def _old_indexes(core: Components, whole: Location) -> dict[str, set[str]]:
    """Each index of the model `whole` that is in the store, with the shards that it names."""
    names = index_names(base_name(whole.path))
    return {name: shards for name in names if (shards := _shards_in(core, sibling(whole, name)))}


def _shards_in(core: Components, index: Location) -> set[str]:
    index.invalidate()
    with contextlib.suppress(FileNotFoundError, PermissionError, Damaged):
        data = read_bytes(core.snapshots, index, 0, shard_index.MAX_SIZE)
        return set(shard_index.parse(data)[0].values())
    return set()


def _remove(core: Components, whole: Location, names: Iterable[str]) -> None:
    with cleaning_up():
        tree.remove_files(core.tasks, whole, [sibling(whole, name).path for name in names])
