"""What is refused before a copy or rename changes anything."""

import errno
from collections import Counter
from collections.abc import Collection, Iterable

from tffs.core.store import Entry, Location
from tffs.core.tree import listing
from tffs.core.write import check_file_target
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Stat, as_directory

_FULL_MARKER = "The folder marker holds bytes, which cannot be copied"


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


def check_entries(source: Location, entries: list[Entry], target: Location) -> None:
    """Raise if anything that is listed in `source` cannot be copied to `target`. No requests."""
    _refuse_bytes_in_listed_markers(source, entries)
    if target.store.plugin.real_directories:
        check_names_fit_a_disk(source, entries)
    for name, stat in entries:
        if not (stat.is_dir or stat.version):
            refuse_special_file(source.child(name), stat)


def refuse_bytes_in_markers(top: Location, entries: Iterable[Entry] = ()) -> None:
    """A key that ends in "/" counts as a directory, so no copy would have the bytes in it."""
    _refuse_bytes_in_listed_markers(top, entries)
    if listing.marker_size(top):
        raise path_error(UnsupportedError, as_directory(top.path), _FULL_MARKER)


def _refuse_bytes_in_listed_markers(top: Location, entries: Iterable[Entry]) -> None:
    for name, stat in entries:
        if stat.is_dir and stat.size and not top.store.plugin.real_directories:
            raise path_error(UnsupportedError, top.child(name + "/").path, _FULL_MARKER)


def ambiguous_names(names: Collection[str]) -> set[str]:
    """Those that differ from another only by case or Unicode form, as some disks do not."""
    import unicodedata  # Too slow an import for every read.

    folded = {name: unicodedata.normalize("NFD", name).casefold() for name in names}
    counts = Counter(folded.values())
    return {name for name in names if counts[folded[name]] > 1}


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
