"""From a pattern or a list of paths to the files that they name."""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tffs.core import Components, tree
from tffs.core.store import PathLike, as_text
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Stat

Paths = PathLike | Iterable[PathLike]

_BRACES = re.compile(r"\{(\d+\.\.\d+|[^{},]*(?:,[^{},]*)+)\}")
_MOST_EXPANSIONS = 10_000_000

# From this many named files in one directory, a listing is cheaper than asking for each.
_WORTH_LISTING = 16

# The listing is given up once it has brought this many entries for each file that is wanted.
_MOST_ENTRIES_PER_FILE = 20


def find_files(core: Components, paths: Paths) -> dict[str, Stat]:
    """The files as the store has them now, sorted, each once. No match is an error."""
    if isinstance(paths, str | bytes | os.PathLike):
        found = _match(core, as_text(paths))
    else:
        names = [as_text(path) for path in paths]
        if not names:
            raise ValueError("A dataset needs at least one file, but the list of paths is empty")
        found = {}
        for name, stat in _look_up(core, names).items():
            if stat is None and (tree.has_magic(name) or _BRACES.search(name)):
                found.update(_match(core, name))
            else:
                found[name] = _require_file(name, stat)
    return dict(sorted(found.items()))


def _match(core: Components, pattern: str) -> dict[str, Stat]:
    expanded = _expand_braces(pattern)
    found: dict[str, Stat] = {}
    try:
        names = [name for name in expanded if not tree.has_magic(name)]
        for name, stat in _look_up(core, names).items():
            found[name] = _require_file(name, stat)
        patterns = [name for name in expanded if tree.has_magic(name)]
        for matches in core.tasks.map(lambda name: _glob_files(core, name), patterns):
            found.update(matches)
    except FileNotFoundError:
        # A file may have brackets or braces in its very name.
        itself = None if names == [pattern] else core.locate(pattern).find(fresh=True)
        if itself is None:
            raise
        return {pattern: _require_file(pattern, itself)}
    return found


def _glob_files(core: Components, pattern: str) -> dict[str, Stat]:
    files = {
        path: stat
        for path, stat in tree.glob(core.tasks, core.locate, pattern).items()
        if not stat.is_dir
    }
    if not files:
        raise path_error(FileNotFoundError, pattern, "No file matches the pattern")
    return files


def _require_file(path: str, stat: Stat | None) -> Stat:
    if stat is None:
        raise path_error(FileNotFoundError, path)
    if stat.is_dir:
        pattern = f"{path.removesuffix('/')}/*"
        raise path_error(IsADirectoryError, path, f"Is a directory. For its files, use {pattern!r}")
    return stat


def _expand_braces(pattern: str) -> list[str]:
    """`{08..10}` and `{a,b}`, as a shell expands them."""
    pieces = _BRACES.split(pattern)  # Plain text and the insides of braces, by turns.
    if math.prod(map(_count_choices, pieces[1::2])) > _MOST_EXPANSIONS:
        raise ValueError(f"The braces name more than {_MOST_EXPANSIONS:,} files: {pattern!r}")
    choices = [_choices(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    return ["".join(chosen) for chosen in itertools.product(*choices)]


def _count_choices(inside: str) -> int:
    if "," in inside:
        return inside.count(",") + 1
    first, last = map(int, inside.split(".."))
    return abs(last - first) + 1


def _choices(inside: str) -> list[str]:
    if "," in inside:
        return inside.split(",")
    ends = inside.split("..")
    is_padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    width = max(map(len, ends)) if is_padded else 0
    low, high = sorted(map(int, ends))
    return [str(number).zfill(width) for number in range(low, high + 1)]


def _look_up(core: Components, paths: Sequence[str]) -> dict[str, Stat | None]:
    directories = defaultdict(set)
    for path in paths:
        directory, slash, name = path.rpartition("/")
        directories[directory + slash].add(name)
    crowded = [item for item in directories.items() if len(item[1]) >= _WORTH_LISTING]
    found: dict[str, Stat | None] = {}
    for listed in core.tasks.map(lambda item: _list_some(core, *item), crowded):
        found.update(listed)
    rest = [path for path in dict.fromkeys(paths) if path not in found]
    stats = core.tasks.map(lambda path: core.locate(path).find(fresh=True), rest)
    found.update(zip(rest, stats, strict=True))
    return found


def _list_some(core: Components, directory: str, names: set[str]) -> dict[str, Stat]:
    """Those of the named files that a short listing shows."""
    prefix = os.path.commonprefix(list(names))  # noqa: RUF071 (of names, by character)
    entries = tree.children(core.locate(directory or "."), prefix)
    found = {}
    try:
        for name, stat in itertools.islice(entries, _MOST_ENTRIES_PER_FILE * len(names)):
            if name in names and stat.version:
                found[directory + name] = stat
                if len(found) == len(names):
                    break
    except (FileNotFoundError, NotADirectoryError, PermissionError, UnsupportedError):
        pass  # Files can be readable where listing is not. Each is now asked for by name.
    return found
