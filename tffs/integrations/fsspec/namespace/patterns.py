"""Patterns as in fsspec, except that a name which exists is never taken for one in silence.

The functions take any fsspec filesystem, because `put` applies the same rules to local names.
"""

import re
from glob import escape, has_magic
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from tffs.integrations.fsspec.namespace.listing import Info, check_depth

# A part of a path that may well be a real name. `*` is too common in patterns to ask the store.
_AMBIGUOUS_PART = re.compile(r"[?[][^/]*")


def glob(fs: AbstractFileSystem, path: Any, maxdepth: int | None, **kwargs: Any) -> dict[str, Info]:
    name, slash = fs._strip_protocol(path), "/" * stringify_path(path).endswith("/")
    ends = (part.end() for part in reversed(list(_AMBIGUOUS_PART.finditer(name))))
    literal = next((name[:end] for end in ends if is_literal(fs, name[:end])), "")
    if literal == name:
        return {name: fs.info(name)}
    if has_magic(name):  # `find` lists only the names that start as the pattern does.
        kwargs["prefix"] = re.split(r"[*?[]", name, maxsplit=1)[0].rpartition("/")[2]
    pattern = escape(literal) + name[len(literal) :] + slash
    found: dict[str, Info] = AbstractFileSystem.glob(fs, pattern, maxdepth, detail=True, **kwargs)
    return found


def expand(
    fs: AbstractFileSystem, path: Any, recursive: bool, maxdepth: int | None
) -> dict[str, Info | None]:
    """The sorted names that paths and patterns stand for, with the info of those it listed."""
    check_depth(maxdepth)
    paths = path if isinstance(path, list | tuple | set) else [path]
    names = [fs._strip_protocol(each) for each in paths]
    found: dict[str, Info | None] = {}
    for name in names:
        matches = glob(fs, name, maxdepth) if has_magic(name) else {name: None}
        if name in matches and len(matches) > 1 and not matches.keys() <= set(names):
            raise ValueError(
                f"{name!r} exists, and is also a pattern that matches other names. Pass "
                f"{escape(name)!r} for it alone, or the list that glob() gives for all of them"
            )
        # A pattern has used up one level.
        depth = maxdepth if maxdepth is None or name in matches else maxdepth - 1
        for match, info in matches.items():
            if recursive and depth != 0:
                found |= fs.find(match, depth, withdirs=True, detail=True)
            if match not in found and (info or not recursive or fs.exists(match)):
                found[match] = info
    if not found:
        raise FileNotFoundError(names)
    return dict(sorted(found.items()))


def is_literal(fs: AbstractFileSystem, name: str) -> bool:
    """Whether a name that looks like a pattern exists. One that is refused does not."""
    try:
        return bool(fs.exists(name))
    except (PermissionError, ValueError):
        return False
