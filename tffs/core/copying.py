"""Copying and renaming files and trees, inside a store or between two."""

import errno
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from tffs.core import directories, listing
from tffs.core.cancellation import Scope
from tffs.core.engine import RESTARTS, Engine
from tffs.core.snapshot import Progress
from tffs.core.stores import Location, refuse_read_only
from tffs.core.uploads import UploadSession, check_file_target, start_upload
from tffs.errors import FileChangedError, UnsupportedError, path_error
from tffs.plugin import Condition, Stat, as_directory

Item = TypeVar("Item")

# Files of a tree up to this size are copied many at a time. Larger ones are parallel inside, and
# go two at a time, which bounds the memory of a copy between stores.
_SMALL_FILE = 4 << 20
_SMALL_AT_ONCE = 32
_LARGE_AT_ONCE = 2


def copy(
    engine: Engine,
    source: Location,
    target: Location,
    *,
    overwrite: bool,
    merge: bool = False,
    progress: Progress | None = None,
) -> None:
    """With `overwrite` and `merge`, a tree may go into a directory and replace files in it."""
    refuse_read_only(target)
    stat = engine.stat(source, fresh=True)
    if _check_target(engine, source, stat, target, overwrite=overwrite, merge=merge):
        if stat.is_dir:
            _copy_tree(engine, source, target, progress, merge=overwrite and merge)
        else:
            copy_file(engine, source, stat, target, Condition(not overwrite), progress)


def rename(
    engine: Engine,
    source: Location,
    target: Location,
    *,
    overwrite: bool,
    progress: Progress | None = None,
) -> None:
    refuse_read_only(source)
    refuse_read_only(target)
    store = source.store
    is_link = store.plugin.is_link(source.path)
    condition = Condition(must_be_absent=not overwrite)
    # One link replaces another, or leads nowhere: what either leads to has no say.
    only_links = is_link and (
        engine.find(source, fresh=True) is None or target.store.plugin.is_link(target.path)
    )
    if only_links and _rename_in_one_step(engine, source, target, condition):
        return
    stat = engine.stat(source, fresh=True)
    if not _check_target(engine, source, stat, target, overwrite=overwrite):
        return
    if _rename_in_one_step(engine, source, target, condition):
        return
    if stat.is_dir:
        copied = _copy_tree(engine, source, target, progress)
        if not is_link:
            directories.remove_listed(engine, source, _unchanged(engine, source, copied))
            return
    else:
        copied_stat = copy_file(engine, source, stat, target, condition, progress)
        if engine.stat(source, fresh=True).version != copied_stat.version:
            cause = "The file was replaced while it was being moved, so it was not deleted"
            raise path_error(FileChangedError, source.path, cause)
    try:
        store.call(store.plugin.delete, source.path.removesuffix("/"))
    finally:
        engine.invalidate(source)


def copy_file(
    engine: Engine,
    source: Location,
    stat: Stat,
    target: Location,
    condition: Condition,
    progress: Progress | None = None,
) -> Stat:
    """Copy the version in `stat`, or a later one if it has gone, and return its stat."""
    restarts = 0
    while True:
        _refuse_special_file(source, stat)
        try:
            if not _copy_in_store(engine, source, stat, target, condition, progress):
                with engine.snapshot(source, stat=stat) as snapshot:
                    session = start_upload(engine, target, condition, stat.size)
                    session.write_file(snapshot, progress)
                    session.commit()
            return stat
        except FileChangedError as error:
            restarts += 1
            if restarts == RESTARTS or error.filename != source.path:
                raise
            stat = engine.stat(source, fresh=True)


def run_by_size(
    engine: Engine, work: Callable[[Item], object], items: Iterable[tuple[Item, int]]
) -> None:
    """Do `work` for each (item, size in bytes): many small ones at once, and few large ones."""
    sized = list(items)
    small = [item for item, size in sized if size <= _SMALL_FILE]
    large = [item for item, size in sized if size > _SMALL_FILE]
    engine.pool.run_all(work, small, ahead=_SMALL_AT_ONCE)
    engine.pool.run_all(work, large, ahead=_LARGE_AT_ONCE)


def refuse_bytes_in_markers(top: Location, entries: Iterable[listing.Entry] = ()) -> None:
    """A key that ends in "/" counts as a directory, so no copy would have the bytes in it."""
    if top.store.plugin.real_directories:
        return
    full = [top.child(name + "/").path for name, stat in entries if stat.is_dir and stat.size]
    if full or listing.marker_size(top):
        cause = "The folder marker holds bytes, which cannot be copied"
        raise path_error(UnsupportedError, full[0] if full else as_directory(top.path), cause)


def _copy_in_store(
    engine: Engine,
    source: Location,
    stat: Stat,
    target: Location,
    condition: Condition,
    progress: Progress | None,
) -> bool:
    store = source.store
    if store is not target.store:
        return False

    def run_and_report(step: Callable[[], None], share: int) -> None:
        step()
        if progress is not None:
            progress(share)

    try:
        upload, steps = store.call(
            store.plugin.copy, source.path, stat, target.path, condition, requests=0
        )
        share, rest = divmod(stat.size, len(steps)) if steps else (0, stat.size)
        session = UploadSession(engine, target, upload)
        session.run_steps([partial(run_and_report, step, share) for step in steps])
        session.commit()
    except UnsupportedError:
        return False
    if progress is not None and rest:
        progress(rest)
    return True


def _rename_in_one_step(
    engine: Engine, source: Location, target: Location, condition: Condition
) -> bool:
    store = source.store
    if store is not target.store:
        return False
    try:
        store.call(store.plugin.rename, source.path, target.path, condition, requests=0)
    except UnsupportedError:
        return False
    engine.invalidate_tree(source)
    engine.invalidate_tree(target)
    return True


def _check_target(
    engine: Engine,
    source: Location,
    stat: Stat,
    target: Location,
    *,
    overwrite: bool,
    merge: bool = False,
) -> bool:
    """Raise if `source` may not go to `target`. Returns False if it is there already."""
    (source_store, source_path), (target_store, target_path) = source.name, target.name
    if source.store is target.store and source_store == target_store:
        if source_path.removesuffix("/") == target_path.removesuffix("/"):
            if overwrite:
                return False
            raise path_error(FileExistsError, target.path)
        if stat.is_dir and target_path.startswith(as_directory(source_path)):
            cause = "Cannot copy or move a directory into itself"
            raise OSError(errno.EINVAL, cause, source.path, None, target.path)
    if not stat.is_dir:
        check_file_target(target)
    try:
        existing = engine.find(target, fresh=True)
    except PermissionError:
        if stat.is_dir:
            raise
        return True  # Missing, to one who may not list. The write's own condition decides.
    if existing is None:
        return True
    if not overwrite:
        raise path_error(FileExistsError, target.path)
    if existing.is_dir != stat.is_dir:
        raise path_error(IsADirectoryError if existing.is_dir else NotADirectoryError, target.path)
    if existing.is_dir and not merge and next(listing.children(engine, target), None) is not None:
        raise path_error(
            FileExistsError, target.path, "The directory is not empty: trees never merge"
        )
    return True


def _copy_tree(
    engine: Engine,
    source: Location,
    target: Location,
    progress: Progress | None,
    *,
    merge: bool = False,
) -> dict[str, Stat]:
    """Returns the stat of each file as it was copied, by relative name."""
    entries = listing.descendants(engine, source, follow_links=True)
    refuse_bytes_in_markers(source, entries)
    store = target.store
    if store.plugin.real_directories:
        _check_names_fit_a_disk(source, entries)
    files = [entry for entry in entries if not entry[1].is_dir]
    for name, stat in files:
        _refuse_special_file(source.child(name), stat)
    if merge and source.store is store:
        _refuse_overlap(source, target, files)
    occupied = {above for name, _ in entries for above in _ancestors(name)}
    empty = [name + "/" for name, stat in entries if stat.is_dir and name not in occupied]
    engine.pool.run_all(
        lambda name: store.call(store.plugin.make_directory, target.child(name).path),
        empty if entries else [""],
    )
    # A disk may take two names for one, by case or Unicode form. The second must not win.
    condition = Condition(must_be_absent=store.plugin.real_directories and not merge)
    scope = Scope()
    copied = {}

    def report(count: int) -> None:
        scope.check()
        if progress is not None:
            progress(count)

    def copy_one(entry: listing.Entry) -> None:
        name, stat = entry
        copied[name] = copy_file(
            engine, source.child(name), stat, target.child(name), condition, report
        )

    try:
        run_by_size(engine, copy_one, ((entry, entry[1].size) for entry in files))
    finally:
        scope.cancelled = True  # After Ctrl-C, copies in other threads stop too.
    return copied


def _refuse_overlap(source: Location, target: Location, files: list[listing.Entry]) -> None:
    """Merging `d/a` into `d` would put `d/a/a/f` over `d/a/f`, which is itself to be copied."""
    inside = as_directory(source.name[1])
    for name, _ in files:
        if target.child(name).name[1].startswith(inside):
            cause = "Cannot copy a directory over its own files"
            raise OSError(errno.EINVAL, cause, source.path, None, target.path)


def _refuse_special_file(source: Location, stat: Stat) -> None:
    """Opening a pipe would wait for a writer, perhaps for ever."""
    if source.store.plugin.real_directories and not stat.version:
        cause = "Cannot copy a pipe, socket or device, or a link that leads nowhere"
        raise path_error(UnsupportedError, source.path, cause)


def _unchanged(engine: Engine, source: Location, copied: dict[str, Stat]) -> list[listing.Entry]:
    """List a copied tree, to delete it. Raises if it holds anything that was not copied."""
    entries = listing.descendants(engine, source)
    refuse_bytes_in_markers(source, entries)
    for name, stat in entries:
        if not stat.is_dir and (name not in copied or copied[name].version != stat.version):
            cause = "The file changed while its tree was being moved, so the tree was not deleted"
            raise path_error(FileChangedError, source.child(name).path, cause)
    return entries


def _check_names_fit_a_disk(source: Location, entries: list[listing.Entry]) -> None:
    """Refuse, before anything is written, keys that would leave the target or overwrite another."""
    files: dict[tuple[str, ...], str] = {}
    needed_as_directories: set[tuple[str, ...]] = set()
    for name, stat in entries:
        parts = tuple(part for part in name.split("/") if part not in ("", "."))
        if ".." in parts or "\0" in name:
            cause = "The name would lead outside the target directory"
            raise path_error(UnsupportedError, source.child(name).path, cause)
        needed_as_directories.update(parts[:end] for end in range(len(parts) + stat.is_dir))
        if not stat.is_dir and files.setdefault(parts, name) != name:
            cause = f"On a disk, the name is the same as {files[parts]!r}"
            raise path_error(UnsupportedError, source.child(name).path, cause)
    for parts, name in files.items():
        if parts in needed_as_directories or name.rpartition("/")[2] == ".":
            cause = "On a disk, one name cannot be both a file and a directory"
            raise path_error(UnsupportedError, source.child(name).path, cause)


def _ancestors(name: str) -> Iterator[str]:
    while "/" in name:
        name = name.rpartition("/")[0]
        yield name
