"""What a copy, move or sync refuses before it changes anything."""

import contextlib
import errno
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence

from tffs.cache.names import Name
from tffs.core.store import Entry, Location
from tffs.core.tree import listing
from tffs.core.write import check_file_target
from tffs.errors import UnsupportedError, hide_secrets, path_error
from tffs.plugin import Stat, as_directory

# A key that ends in "/" counts as a directory, so no copy would have the bytes in it.
_FULL_MARKER = "The folder marker holds bytes, which cannot be copied"

_DELTA_NAME = re.compile(r"step-\d+\.[0-9a-f]{16}\.tffs\.delta(\.ranks\.json)?")

# The index of a checkpoint of many ranks, by the names that such files have, and by its start.
_CHECKPOINT_NAME = re.compile(r"last|latest|ckpt|checkpoint|\.pth?$|\.ranks\.json$", re.IGNORECASE)
_RANK_INDEX = re.compile(rb'{"tffs\.checksum":"\w+","version":\d+,"folder":("(?:[^"\\]|\\.)*")')


def pair_error(cause: str, source: Location, target: Location) -> OSError:
    """An error that names both paths, as those of `os.rename` do."""
    return OSError(errno.EINVAL, cause, hide_secrets(source.path), None, hide_secrets(target.path))


def is_same(one: Location, other: Location) -> bool:
    """Whether two paths are spellings of one name."""
    (one_store, one_path), (other_store, other_path) = one.name, other.name
    return one_store == other_store and one_path.removesuffix("/") == other_path.removesuffix("/")


def is_inside(inner: Location, outer: Location) -> bool:
    """Whether `inner` is the directory `outer`, or lies below it."""
    (inner_store, inner_path), (outer_store, outer_path) = inner.name, outer.name
    is_below = as_directory(inner_path).startswith(as_directory(outer_path))
    return inner_store == outer_store and is_below


def check_target(
    source: Location, stat: Stat, target: Location, *, overwrite: bool, merge: bool = False
) -> bool:
    """Ask what is at `target`, and raise if `source` may not go there.

    Returns False if there is nothing to do, because the target is the source.
    """
    if is_same(source, target):
        if overwrite:
            return False
        raise path_error(FileExistsError, target.path)
    if not stat.is_dir:
        check_file_target(target)
    elif is_inside(target, source):
        raise pair_error("Cannot copy or move a directory into itself", source, target)
    try:
        existing = target.find(fresh=True)
    except PermissionError:  # S3 says this of a missing key, to a user who may not list it.
        if not stat.is_dir:
            return True  # The write's own condition decides.
        existing = target.child("").find()
    if existing is None:
        return True
    if not overwrite:
        raise path_error(FileExistsError, target.path)
    if existing.is_dir != stat.is_dir:
        raise path_error(IsADirectoryError if existing.is_dir else NotADirectoryError, target.path)
    if existing.is_dir and not merge and next(listing.children(target), None) is not None:
        cause = "The directory is not empty: trees never merge"
        raise path_error(FileExistsError, target.path, cause)
    return True


def check_entries(source: Location, entries: Sequence[Entry], target: Location) -> None:
    """Raise, with no request, if anything listed in `source` cannot be copied to `target`.

    That is a `dir/` key with bytes, a broken link, a pipe or a device, and if the target is a disk,
    `..` in a name, `p` beside `p/f`, or `d//x` beside `d/x`.
    """
    _refuse_bytes_in_listed_markers(source, entries)
    if target.store.plugin.real_directories:
        check_disk_names(source, entries)
    for name, stat in entries:
        if not (stat.is_dir or stat.version):
            refuse_special_file(source.child(name), stat)


def check_disk_names(top: Location, entries: Iterable[Entry]) -> None:
    """Raise for keys that on a disk would lead outside their directory, or clash with another."""
    files: dict[str, str] = {}
    spellings = []
    for name, stat in entries:
        spelling = disk_spelling(name)
        if "/../" in f"/{spelling}/" or "\0" in name:
            cause = "The name would lead outside the target directory"
            raise path_error(UnsupportedError, top.child(name).path, cause)
        if not stat.is_dir and files.setdefault(spelling, name) != name:
            cause = f"On a disk, the name is the same as {files[spelling]!r}"
            raise path_error(UnsupportedError, top.child(name).path, cause)
        spellings.append(spelling + "/." * stat.is_dir)
    directories = listing.parents(spellings)
    for spelling, name in files.items():
        if spelling + "/" in directories or name.rpartition("/")[2] in ("", "."):
            cause = "On a disk, one name cannot be both a file and a directory"
            raise path_error(UnsupportedError, top.child(name).path, cause)


def disk_spelling(name: str) -> str:
    """On a disk, the keys `a//b` and `./a/b` are both `a/b`."""
    return "/".join([part for part in name.split("/") if part not in ("", ".")])


def check_overlap(sources: Iterable[Location], lost: Sequence[Location]) -> None:
    """Raise if a file that will be replaced or deleted is also a source.

    Merging `d/a` into `d` would put `d/a/a/f` over `d/a/f`, which has yet to be copied.
    """
    name_of = _name_resolver()
    by_name = {name_of(source): source for source in sources} if lost else {}
    for place in lost:
        if source := by_name.get(name_of(place)):
            raise pair_error("This would replace or delete a file of its own source", source, place)


def check_moves(pairs: Sequence[tuple[Location, Location]]) -> None:
    """Raise unless each (source, target) has a target that no other pair uses."""
    name_of = _name_resolver()
    names = [name_of(source) for source, _ in pairs]
    taken = set(names)
    for (source, target), name in zip(pairs, names, strict=True):
        if (new_name := name_of(target)) != name:
            if new_name in taken or target.path.startswith(as_directory(source.path)):
                cause = "The target is inside the source, or is needed for another file"
                raise pair_error(cause, source, target)
            taken.add(new_name)


def _name_resolver() -> Callable[[Location], Name]:
    """`Location.name`, with each directory resolved once. Without that, a merge takes 20% more."""
    name_of_directory = functools.cache(lambda store, path: store.name_of(path))

    def name_of(place: Location) -> Name:
        above, slash, last = place.path.rpartition("/")
        is_plain = place.store.plugin.real_directories and slash and last not in ("", ".", "..")
        if not is_plain or listing.is_link(place):
            return place.name
        store_id, directory = name_of_directory(place.store, above + "/")
        return store_id, as_directory(directory) + last

    return name_of


def refuse_lone_delta(source: Location, target: Location) -> None:
    """Raise for a copy of just a delta, unless it joins a copy of its run under its own name."""
    if not _DELTA_NAME.fullmatch(name := source.path.rpartition("/")[2]):
        return
    if target.path.endswith(f"/{name}") and (folder := target.parent()):
        with contextlib.suppress(FileNotFoundError):
            if any(other != name for other, _ in listing.children(folder, "step-")):
                return
    cause = (
        "The file holds only what changed since earlier steps. Copy the run's directory, or "
        "save_checkpoint() what load_checkpoint() gives for this path"
    )
    raise pair_error(cause, source, target)


def refuse_lone_rank_index(source: Location, target: Location, head: Callable[[], bytes]) -> None:
    """Raise for a copy of an index of ranks that would not load, or only until a step is pruned.

    A copy under the same name is taken for a part of copying the folder too. One in the same
    directory is safe, as `save_checkpoint` looks for it. Neither costs a request here.
    """
    (above, _, name), (new_above, _, new_name) = (p.path.rpartition("/") for p in (source, target))
    is_beside = source.store is target.store and above == new_above
    if name == new_name or not _CHECKPOINT_NAME.search(name):
        return
    if (not is_beside or name.endswith(".ranks.json")) and (match := _RANK_INDEX.match(head())):
        folder = json.loads(match[1])
        there = Location(target.store, target.path.removesuffix(new_name) + folder)
        if is_beside or there.find(fresh=True) is None:
            cause = (
                f"The file is only the index of the ranks' files in {folder!r}. Copy that folder "
                "to another directory and then the index, or save the state again"
            )
            raise pair_error(cause, source, target)


def refuse_special_file(source: Location, stat: Stat) -> None:
    """Raise for what is no regular file. Opening a pipe could wait for a writer for ever."""
    if source.store.plugin.real_directories and not stat.version:
        cause = "Cannot copy a pipe, socket or device, or a link that leads nowhere"
        raise path_error(UnsupportedError, source.path, cause)


def refuse_bytes_in_markers(top: Location, entries: Iterable[Entry] = ()) -> None:
    """Raise if a listed folder marker holds bytes, or that of `top`, which takes a request."""
    _refuse_bytes_in_listed_markers(top, entries)
    if listing.marker_size(top):
        raise path_error(UnsupportedError, as_directory(top.path), _FULL_MARKER)


def _refuse_bytes_in_listed_markers(top: Location, entries: Iterable[Entry]) -> None:
    for name, stat in entries:
        if stat.is_dir and stat.size and not top.store.plugin.real_directories:
            raise path_error(UnsupportedError, top.child(name + "/").path, _FULL_MARKER)
