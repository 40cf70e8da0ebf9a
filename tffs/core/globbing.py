"""Glob patterns, matched with as few and as narrow listings as the pattern allows."""

import fnmatch
import re
from collections.abc import Iterator
from functools import partial

from tffs.core import listing
from tffs.core.engine import Engine
from tffs.core.stores import join
from tffs.plugin import DIRECTORY, Stat

_MAGIC = re.compile(r"[*?[]")


def has_magic(pattern: str) -> bool:
    return _MAGIC.search(pattern) is not None


def glob(
    engine: Engine, pattern: str, *, recursive: bool = True, include_hidden: bool = False
) -> dict[str, Stat]:
    """The matching paths, spelled as the pattern is and sorted, with their stats."""
    magic = _MAGIC.search(pattern)
    if magic is None:
        stat = engine.find(engine.locate(pattern))
        return {} if stat is None else {pattern: stat}
    engine.locate(pattern)  # Refuses an unknown scheme, even if nothing would be listed.
    base = pattern[: pattern.rfind("/", 0, magic.start()) + 1]
    only_directories = pattern.endswith("/")
    parts = pattern[len(base) :].removesuffix("/").split("/")
    matcher = _Matcher(engine, recursive=recursive, include_hidden=include_hidden)
    found: dict[str, Stat] = {}
    for path, stat in matcher.expand(base, parts):
        if only_directories and stat.is_dir:
            found[join(path, "")] = stat
        elif not only_directories and (path not in found or not stat.is_dir):
            found[path] = stat
    found.pop("", None)
    return dict(sorted(found.items()))


class _Matcher:
    """Directories here are "" for the working directory, or end in a slash."""

    def __init__(self, engine: Engine, *, recursive: bool, include_hidden: bool) -> None:
        self._engine = engine
        self._recursive = recursive
        self._include_hidden = include_hidden

    def expand(self, base: str, parts: list[str]) -> Iterator[listing.Entry]:
        directories = [base]
        for position, part in enumerate(parts):
            is_last = position == len(parts) - 1
            is_deep = self._recursive and part == "**"
            if not (is_last or has_magic(part)):
                directories = [f"{directory}{part}/" for directory in directories]
                continue
            look = partial(self._deep, parts[position:]) if is_deep else partial(self._level, part)
            matches = (
                entry for found in self._engine.pool.map(look, directories) for entry in found
            )
            if is_last or is_deep:
                yield from matches
                return
            directories = [path + "/" for path, stat in matches if stat.is_dir]

    def _level(self, part: str, directory: str) -> list[listing.Entry]:
        magic = _MAGIC.search(part)
        if magic is None and self._engine.locate(directory).store.plugin.real_directories:
            stat = self._engine.find(self._engine.locate(directory + part))
            return [] if stat is None else [(directory + part, stat)]
        location = self._engine.locate(directory or ".")
        try:
            entries = list(
                listing.children(self._engine, location, part[: magic and magic.start()])
            )
        except (FileNotFoundError, NotADirectoryError):
            return []
        except PermissionError:
            if location.store.plugin.real_directories:  # As `glob.glob` passes over lost+found.
                return []
            raise
        return [(directory + name, stat) for name, stat in entries if self._matches(part, name)]

    def _deep(self, parts: list[str], directory: str) -> list[listing.Entry]:
        """Match parts that start with `**`."""
        location = self._engine.locate(directory or ".")
        try:
            flat = listing.flat_listing(self._engine, location)
        except FileNotFoundError:
            return []
        if flat is None:
            return self._deep_by_levels(parts, directory)
        implied = {name[:end] for name, _ in flat for end in _slashes(name)}
        entries = [*((name, DIRECTORY) for name in implied if not name.endswith("/")), *flat]
        found = [
            (directory + name, stat)
            for name, stat in entries
            if name and self._matches_path(parts, name.split("/"))
        ]
        if set(parts) == {"**"} and (flat or self._engine.find(location)):
            found.append((directory, DIRECTORY))
        return found

    def _deep_by_levels(self, parts: list[str], top: str) -> list[listing.Entry]:
        location = self._engine.locate(top or ".")
        is_link = location.store.plugin.is_link
        found = [(top, DIRECTORY)] if len(parts) == 1 and self._engine.find(location) else []
        pending = [(top, [location.store.plugin.real_path(location.path)])]
        while pending:
            directory, above = pending.pop()
            entries = self._level("**", directory)
            found += entries if len(parts) == 1 else self.expand(directory, parts[1:])
            for path, stat in entries:
                if stat.is_dir:
                    # Links are followed, as `glob.glob` does, but never round a loop.
                    inner = self._engine.locate(path).path
                    real = location.store.plugin.real_path(inner)
                    if not (is_link(inner) and real in above):
                        pending.append((path + "/", [*above, real]))
        return found

    def _matches(self, part: str, name: str) -> bool:
        if name.startswith(".") and not (self._include_hidden or part.startswith(".")):
            return False
        return fnmatch.fnmatchcase(name, part) and (bool(name) or part in ("", "**"))

    def _matches_path(self, parts: list[str], names: list[str]) -> bool:
        reached = {0}  # How many of the names the parts so far can account for.
        for part in parts:
            following = set()
            for count in range(min(reached), len(names) + 1):
                if part == "**" and count in reached:
                    following.add(count)
                sources = following if part == "**" else reached
                if count in sources and count < len(names) and self._matches(part, names[count]):
                    following.add(count + 1)
            if not following:
                return False
            reached = following
        return len(names) in reached


def _slashes(name: str) -> Iterator[int]:
    return (match.start() for match in re.finditer("/", name))
