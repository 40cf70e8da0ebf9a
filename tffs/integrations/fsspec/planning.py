"""Which file goes where in a `get`, `put` or `copy`, by fsspec's rules."""

import glob
from typing import Any

from fsspec.utils import other_paths, stringify_path

from tffs.integrations.fsspec.patterns import Patterns

Pair = tuple[str, str]


def plan(
    source_fs: Patterns,
    source: Any,
    target_fs: Patterns,
    target: Any,
    *,
    recursive: bool,
    maxdepth: int | None,
) -> list[Pair]:
    """The (source, target) of each file and directory to transfer."""
    source, target = (
        [stringify_path(path) for path in side]
        if isinstance(side, list | tuple)
        else stringify_path(side)
        for side in (source, target)
    )
    if isinstance(source, list) and (isinstance(target, list) or not source):
        return _paired(source, target if isinstance(target, list) else [])
    found = source_fs._expand(source, recursive, maxdepth)
    names = list(found)
    if isinstance(source, str) and (not recursive or maxdepth is not None):
        names = [
            name
            for name, info in found.items()
            if not (info["type"] == "directory" if info else _is_directory(source_fs, name))
        ]
    if not names:
        return []
    if isinstance(target, list):
        return _paired(names, target)
    if isinstance(source, list):
        keeps_name = True
    elif glob.has_magic(source) and source_fs._strip_protocol(source) not in found:
        keeps_name = len(names) == 1
    else:
        is_into = target.endswith("/") or _is_directory(target_fs, target)
        keeps_name = is_into and not source.endswith("/")
    top = target_fs._strip_protocol(target)
    return _paired(names, other_paths(names, top, keeps_name, flatten=isinstance(source, list)))


def _paired(sources: list[str], targets: list[str]) -> list[Pair]:
    if len(sources) != len(targets):
        raise ValueError(f"Got {len(sources)} sources, but {len(targets)} targets")
    return list(zip(sources, targets, strict=True))


def _is_directory(fs: Patterns, path: str) -> bool:
    try:
        return fs._is_stored_directory(path)
    except PermissionError:  # Someone who may only write can still upload.
        return False
