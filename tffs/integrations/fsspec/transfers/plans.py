"""Which file goes where in a `get`, `put`, `copy` or `mv`, by fsspec's rules."""

import glob
from collections.abc import Callable
from typing import Any, NamedTuple

from fsspec import AbstractFileSystem
from fsspec.utils import other_paths, stringify_path

from tffs.core import tree
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.integrations.fsspec.namespace import directories, listing, patterns
from tffs.plugin import Condition


class Side(NamedTuple):
    """The source or the target of a transfer: what the caller named, and on which filesystem."""

    fs: AbstractFileSystem
    paths: Any
    locate: Callable[[str], Location]


class TransferRequest(NamedTuple):
    """The arguments of a call that decide which file goes where."""

    source: Side
    target: Side
    recursive: bool
    maxdepth: int | None


def make_plan(
    tasks: TaskGroup,
    request: TransferRequest,
    condition_for: Callable[[Location], Condition],
    *,
    missing_ok: bool = False,
    move: bool = False,
) -> tuple[tree.TransferPlan, dict[Location, tuple[str, str]]]:
    """The checked plan, and for each target, its source's name and its own as fsspec has them."""
    sources, targets = _match_names(request)
    if len(sources) != len(targets):
        raise ValueError(f"Got {len(sources)} sources, but {len(targets)} targets")
    pairs = list(zip(sources, targets, strict=True))
    if not move:  # Of two sources for one target the last wins, as if they were copied in order.
        pairs = list({pair[1]: pair for pair in pairs}.values())
    places = [request.source.locate(name) for name, _ in pairs]
    stats = tasks.map(listing.find_stat if missing_ok else listing.stat_of, places)
    transfers, names = [], {}
    for pair, source, stat in zip(pairs, places, stats, strict=True):
        if stat is not None:
            target = request.target.locate(pair[1])
            if stat.is_dir and target.parent() is None:
                directories.require_bucket(target)
            transfers.append(tree.FileTransfer(source, stat, target, condition_for(source)))
            names[target] = pair
    plan = tree.TransferPlan(transfers, move=move, folder_markers=False)
    _, top, locate = request.target
    tree.check_plan(plan, inside=None if isinstance(top, list | tuple) else locate(top))
    return plan, names


def _match_names(request: TransferRequest) -> tuple[list[str], list[str]]:
    """The files and directories to transfer, and the target of each."""
    source, target, recursive, maxdepth = request
    given, to = _as_text(source.paths), _as_text(target.paths)
    if isinstance(given, list) and (isinstance(to, list) or not given):
        return given, to if isinstance(to, list) else []
    found = patterns.expand(source.fs, given, recursive, maxdepth)
    names = list(found)
    if isinstance(given, str) and (not recursive or maxdepth is not None):
        names = [
            name
            for name, info in found.items()
            if not (info["type"] == "directory" if info else _is_directory(source, name))
        ]
    if not names:
        return [], []
    if isinstance(to, list):
        return names, to
    if isinstance(given, list):
        keeps_name = True
    elif glob.has_magic(given) and source.fs._strip_protocol(given) not in found:
        keeps_name = len(names) == 1
    else:
        keeps_name = (to.endswith("/") or _is_directory(target, to)) and not given.endswith("/")
    top = target.fs._strip_protocol(to)
    return names, other_paths(names, top, keeps_name, flatten=isinstance(given, list))


def _as_text(paths: Any) -> str | list[str]:
    if isinstance(paths, list | tuple):
        return [stringify_path(path) for path in paths]
    return str(stringify_path(paths))


def _is_directory(side: Side, name: str) -> bool:
    """A made folder does not count: as in s3fs, `makedirs(target)` must not change a later copy."""
    try:
        return listing.is_stored_directory(side.locate(name))
    except PermissionError:  # Someone who may only write can still upload.
        return False
