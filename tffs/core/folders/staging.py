"""`staged`: a local folder to save into, which is then merged into a folder of any store."""

import contextlib
import os
import posixpath
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tffs.core import tree
from tffs.core.folders import weights
from tffs.core.read import Snapshots, read_bytes
from tffs.core.runtime import TaskGroup, log
from tffs.core.store import Locate, Location
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Condition, Stat


@contextlib.contextmanager
def staged(
    tasks: TaskGroup, snapshots: Snapshots, copier: tree.Copier, locate: Locate, target: Location
) -> Iterator[str]:
    target.refuse_if_read_only()
    if target.store.is_local:  # The block may change the working directory.
        target = locate(Path(target.path).absolute())
    with contextlib.suppress(PermissionError):  # One may be allowed only to write.
        if (stat := target.find(fresh=True)) and not stat.is_dir:
            raise path_error(NotADirectoryError, target.path)
    local, process = tempfile.mkdtemp(prefix="tffs-staged-"), os.getpid()
    try:
        yield local
        if os.getpid() == process:  # The folder is not a forked child's to upload or delete.
            _upload(tasks, snapshots, copier, locate(local), target)
            shutil.rmtree(local, ignore_errors=True)
    except BaseException as error:
        if os.getpid() == process:
            message = f"The files staged for {target.path} are kept in {local}"
            error.add_note(message)
            log.warning("%s", message)
        raise


def _upload(
    tasks: TaskGroup, snapshots: Snapshots, copier: tree.Copier, source: Location, target: Location
) -> None:
    def upload(group: TaskGroup, name: str) -> None:
        stat, to = files[name], target.child(name)
        files[name], _ = copier.copy_file(group, source.child(name), stat, to, Condition())

    entries = tree.descendants(tasks, source, follow_links=True)
    tree.check_entries(source, entries, target)
    files = {name: stat for name, stat in entries if not stat.is_dir}
    by_folder = defaultdict(list)
    for name, _ in entries:
        folder, base = posixpath.split(name)
        by_folder[folder].append(base)
    # Before the upload, which may overwrite the index that names the old shards.
    old = {
        folder: _superseded(snapshots, source.child(folder), target.child(folder), names)
        for folder, names in by_folder.items()
    }
    for name, stat in entries:
        if stat.is_dir and name not in by_folder:
            target.store.make_directory(target.child(name + "/").path)
    for names in weights.upload_order(files):
        copier.run_by_size(tasks, upload, ((name, files[name].size) for name in names))
    for name, stat in tree.descendants(tasks, source, follow_links=True):
        if not stat.is_dir and (name not in files or files[name].version != stat.version):
            cause = "The file was written during the upload. Finish writing it inside the block"
            raise path_error(FileChangedError, source.child(name).path, cause)
    for folder, stats in old.items():
        _remove_unchanged(tasks, target.child(folder), stats)


def _superseded(
    snapshots: Snapshots, source: Location, target: Location, new: list[str]
) -> dict[str, Stat]:
    def read(folder: Location, name: str) -> bytes:
        return read_bytes(snapshots, folder.child(name))

    if not any(map(weights.model_of, new)):
        return {}
    try:
        old = _files_in(target)
        names = weights.superseded(new, old, partial(read, source), partial(read, target))
    except PermissionError as error:
        log.warning("Any older weights stay beside the new ones, and may hide them: %s", error)
        return {}
    return {name: old[name] for name in names}


def _remove_unchanged(tasks: TaskGroup, folder: Location, old: dict[str, Stat]) -> None:
    """A file that has been written again since belongs to a later save."""
    if old:
        now = _files_in(folder)
        names = [name for name in old if now.get(name) == old[name]]
        tree.remove_files(tasks, folder, [folder.child(name).path for name in names])


def _files_in(folder: Location) -> dict[str, Stat]:
    try:
        return {name: stat for name, stat in tree.children(folder) if not stat.is_dir}
    except FileNotFoundError:
        return {}
