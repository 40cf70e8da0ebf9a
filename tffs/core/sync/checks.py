"""What only a sync refuses: trees that lie inside each other, and a delete that looks mistaken."""

import errno
import os
from collections.abc import Callable
from pathlib import Path

from tffs.core import tree
from tffs.core.store import Entry, Location


def refuse_nesting(
    source: Location, target: Location, holds: Callable[[Location, Location], bool], *, delete: bool
) -> None:
    """`holds(outer, inner)` is `holds_by_path` or, once both are listed, `holds_by_listing`."""
    if holds(source, target):
        raise tree.pair_error("The target is the source, or lies inside it", source, target)
    if delete and holds(target, source):
        cause = "Refusing to delete in a target that holds the source"
        raise tree.pair_error(cause, source, target)


def holds_by_path(outer: Location, inner: Location) -> bool:
    if inner.store is outer.store and outer.store.scheme == "file" and os.path.exists(outer.path):
        # Mounts, links and disks that ignore case all give one directory several names.
        paths = Path(os.path.abspath(inner.path)), Path(os.path.realpath(inner.path))
        above = (each for path in paths for each in (path, *path.parents))
        return any(os.path.exists(each) and each.samefile(outer.path) for each in above)
    return tree.is_inside(inner, outer)


def holds_by_listing(
    listings: dict[Location, list[Entry]], outer: Location, inner: Location
) -> bool:
    """Whether `outer` lists the very files of `inner`, below a directory that ends `inner`'s path.

    Only this shows that `az://box` is `abfs://box` or `az://box@account`, which depends on the
    credentials. It is not for disks and S3, where a link or a copy has its original's version.
    """
    if {inner.store.scheme, outer.store.scheme} & {"file", "s3"}:
        return False
    stats, parts = dict(listings[outer]), inner.path.removesuffix("/").split("/")
    return any(
        stat.version and stats.get(f"{below}/{name}") == stat
        for below in ("/".join(parts[start:]) for start in range(2, len(parts)))
        for name, stat in listings[inner]
    )


def refuse_doubtful_source(
    source: Location, entries: list[Entry], selected: list[Entry], select: tree.Filter
) -> None:
    """With `delete`, a wrong path or a missing mount must not empty the target."""
    if all(stat.is_dir for _, stat in selected):
        lack = "no files" if select.selects_all else "no files that the filters select"
        raise OSError(errno.EINVAL, f"Refusing to delete, as the source has {lack}", source.path)
    for name, stat in entries:
        # A broken link may stand for a directory of selected files, even if it is not selected.
        if not (stat.is_dir or stat.version or select.excludes_all_in(name)):
            tree.refuse_special_file(source.child(name), stat)
