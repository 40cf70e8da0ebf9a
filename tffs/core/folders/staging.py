"""`staged`: a local folder to save into, which is then merged into a folder of any store."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from tffs.core import tree
from tffs.core.folders import weights
from tffs.core.read import Snapshots, read_bytes
from tffs.core.runtime import TaskGroup, log
from tffs.core.store import Locate, Location
from tffs.errors import path_error
from tffs.plugin import Stat


@contextlib.contextmanager
def staged(
    tasks: TaskGroup, snapshots: Snapshots, copier: tree.Copier, locate: Locate, target: Location
) -> Iterator[str]:
    """Indexes and manifests are uploaded last, in the stages that `weights.upload_order` gives."""
    target.refuse_if_read_only()
    if target.store.is_local:  # The block may change the working directory.
        target = locate(Path(target.path).absolute())
    with contextlib.suppress(PermissionError):  # The user may be allowed only to write.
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
    entries = tree.descendants(tasks, source, follow_links=True)
    plan = tree.plan_tree(source, entries, target)
    order = weights.upload_order([name for name, stat in entries if not stat.is_dir])
    stages = {source.child(name): stage for stage, names in enumerate(order) for name in names}
    transfers = [each._replace(stage=stages.get(each.source, 0)) for each in plan.transfers]
    # Find the old weights first, because the upload may overwrite the index that names them.
    old = {
        folder: _superseded(snapshots, source.child(folder), target.child(folder), list(dict(new)))
        for folder, new in tree.by_directory(entries).items()
    }
    copied = tree.run_plan(tasks, copier, tree.TransferPlan(transfers)).copied
    cause = "The file was written during the upload. Finish writing it inside the block"
    tree.require_copied(source, tree.descendants(tasks, source, follow_links=True), copied, cause)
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
