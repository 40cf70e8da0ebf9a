"""`staged`: a local folder to save into, which is then merged into a folder of any store."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tffs.core import tree
from tffs.core.folders import weights
from tffs.core.folders.scratch import scratch_folder
from tffs.core.read import Snapshots, read_bytes
from tffs.core.runtime import TaskGroup, log
from tffs.core.store import Locate, Location
from tffs.errors import path_error
from tffs.plugin import Stat


@contextlib.contextmanager
def staged(
    tasks: TaskGroup, snapshots: Snapshots, copier: tree.Copier, locate: Locate, target: Location
) -> Iterator[str]:
    target.refuse_if_read_only()
    if target.store.scheme == "file":  # The block may change the working directory.
        target = locate(Path(target.path).absolute())
    with contextlib.suppress(PermissionError):  # The user may be allowed only to write.
        if (stat := target.find(fresh=True)) and not stat.is_dir:
            raise path_error(NotADirectoryError, target.path)
    local, process = None, os.getpid()
    try:
        with scratch_folder() as local:
            yield local
            if os.getpid() == process:  # The folder is not a forked child's to upload or delete.
                _upload(tasks, snapshots, copier, locate(local), target)
                shutil.rmtree(local, ignore_errors=True)
    except BaseException as error:
        if local and os.getpid() == process:
            message = f"The files staged for {target.path} are kept in {local}"
            error.add_note(message)
            log.warning("%s", message)
        raise


def _upload(
    tasks: TaskGroup, snapshots: Snapshots, copier: tree.Copier, source: Location, target: Location
) -> None:
    entries = tree.descendants(tasks, source, follow_links=True)
    plan = tree.plan_tree(source, entries, target)
    # Find the old weights first, because the upload may overwrite the index that names them.
    new = {folder: list(dict(inside)) for folder, inside in tree.by_directory(entries).items()}
    old = {
        folder: _superseded(snapshots, source.child(folder), target.child(folder), names)
        for folder, names in new.items()
    }
    copied = tree.run_plan(tasks, copier, plan).copied
    cause = "The file was written during the upload. Finish writing it inside the block"
    tree.require_copied(source, tree.descendants(tasks, source, follow_links=True), copied, cause)
    for folder, stats in old.items():
        if stats is None:
            _remove_hiding(target.child(folder), new[folder])
        else:
            _remove_unchanged(tasks, target.child(folder), stats)


def _superseded(
    snapshots: Snapshots, source: Location, target: Location, new: list[str]
) -> dict[str, Stat] | None:
    """None if the user may not list."""

    def read(folder: Location, name: str) -> bytes:
        return read_bytes(snapshots, folder.child(name))

    if not any(map(weights.model_of, new)):
        return {}
    try:
        old = _files_in(target)
        names = weights.superseded(new, old, partial(read, source), partial(read, target))
    except PermissionError:
        return None
    return {name: old[name] for name in names}


def _remove_unchanged(tasks: TaskGroup, folder: Location, old: dict[str, Stat]) -> None:
    """A file that has been written again since belongs to a later save."""
    if old:
        now = _files_in(folder)
        names = [name for name in old if now.get(name) == old[name]]
        tree.remove_files(tasks, folder, [folder.child(name).path for name in names])


def _remove_hiding(folder: Location, new: list[str]) -> None:
    """With no listing, ask by name. Failing to delete a file that is seen to be there raises."""
    for file in map(folder.child, weights.hiding_names(new)):
        try:
            stat = file.find(fresh=True)
        except PermissionError:  # It is missing, or may not be read.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                file.store.delete(file.path)
        else:
            if stat is not None and not stat.is_dir:
                file.store.delete(file.path)


def _files_in(folder: Location) -> dict[str, Stat]:
    try:
        return {name: stat for name, stat in tree.children(folder) if not stat.is_dir}
    except FileNotFoundError:
        return {}
