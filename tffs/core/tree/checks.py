"""What is refused before a copy or rename changes anything."""

import errno
from collections.abc import Iterable

from tffs.core.store import Entry, Location
from tffs.core.tree import listing
from tffs.core.write import check_file_target
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Stat, as_directory


def check_target(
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
        existing = target.find(fresh=True)
    except PermissionError:
        if not stat.is_dir:
            return True  # Missing, to one who may not list. The write's own condition decides.
        existing = target.child("").find()
    if existing is None:
        return True
    if not overwrite:
        raise path_error(FileExistsError, target.path)
    if existing.is_dir != stat.is_dir:
        raise path_error(IsADirectoryError if existing.is_dir else NotADirectoryError, target.path)
    if existing.is_dir and not merge and next(listing.children(target), None) is not None:
        raise path_error(
            FileExistsError, target.path, "The directory is not empty: trees never merge"
        )
    return True


def refuse_bytes_in_markers(top: Location, entries: Iterable[Entry] = ()) -> None:
    """A key that ends in "/" counts as a directory, so no copy would have the bytes in it."""
    if top.store.plugin.real_directories:
        return
    full = [top.child(name + "/").path for name, stat in entries if stat.is_dir and stat.size]
    if full or listing.marker_size(top):
        cause = "The folder marker holds bytes, which cannot be copied"
        raise path_error(UnsupportedError, full[0] if full else as_directory(top.path), cause)


def refuse_overlap(source: Location, target: Location, files: list[Entry]) -> None:
    """Merging `d/a` into `d` would put `d/a/a/f` over `d/a/f`, which is itself to be copied."""
    inside = as_directory(source.name[1])
    for name, _ in files:
        if target.child(name).name[1].startswith(inside):
            cause = "Cannot copy a directory over its own files"
            raise OSError(errno.EINVAL, cause, source.path, None, target.path)


def refuse_special_file(source: Location, stat: Stat) -> None:
    """Opening a pipe would wait for a writer, perhaps for ever."""
    if source.store.plugin.real_directories and not stat.version:
        cause = "Cannot copy a pipe, socket or device, or a link that leads nowhere"
        raise path_error(UnsupportedError, source.path, cause)


def check_names_fit_a_disk(source: Location, entries: list[Entry]) -> None:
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
