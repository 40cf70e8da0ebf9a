"""Glob patterns, matched with as few and as narrow listings as the pattern allows."""

import errno
import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain

from tffs.core.runtime import TaskGroup
from tffs.core.store import Entry, Locate, Location, join
from tffs.core.tree import listing
from tffs.errors import UnsupportedError
from tffs.plugin import DIRECTORY, Stat

_MAGIC = re.compile(r"[*?[]")

# The web has no listings, so in its URLs `?` starts a query and `[` an IPv6 address.
_WEB_URL = re.compile(r"https?://|tffs://https?[:/]", re.IGNORECASE)

# If `**` must search more directories than this, first try whether a few flat pages hold them all.
_MANY_BEFORE_DEEP = 2


def has_magic(pattern: str) -> bool:
    if _WEB_URL.match(pattern):
        return "*" in pattern.partition("?")[0]
    return _MAGIC.search(pattern) is not None


def glob(
    tasks: TaskGroup,
    locate: Locate,
    pattern: str,
    *,
    recursive: bool = True,
    include_hidden: bool = False,
) -> dict[str, Stat]:
    """The matching paths, spelled as the pattern is and sorted, with their stats."""
    found = iter_glob(tasks, locate, pattern, recursive=recursive, include_hidden=include_hidden)
    return listing.by_name(found)


def iter_glob(
    tasks: TaskGroup,
    locate: Locate,
    pattern: str,
    *,
    recursive: bool = True,
    include_hidden: bool = False,
) -> Iterator[Entry]:
    """Like `glob`, but in the order of the listings, and some paths may come twice."""
    magic = _MAGIC.search(pattern)
    location = locate(pattern)
    if magic is None or not has_magic(pattern):
        yield from _named(location, pattern)
        return
    base = pattern[: pattern.rfind("/", 0, magic.start()) + 1]
    parts = pattern[len(base) :].removesuffix("/").split("/")
    matcher = _Matcher(
        tasks, locate, base, parts, recursive=recursive, include_hidden=include_hidden
    )
    for path, stat in matcher.match_all(parts):
        if not pattern.endswith("/"):
            yield path, stat
        elif stat.is_dir:
            yield join(path, ""), stat


class _Matcher:
    """Matches one part of the pattern at a time, and keeps the listings that it may need again.

    Directories are spelled as in the pattern: "" for the working directory, or with a last slash.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        locate: Locate,
        base: str,
        parts: list[str],
        *,
        recursive: bool,
        include_hidden: bool,
    ) -> None:
        self._tasks = tasks
        self._locate_path = locate
        self._base = base
        self._recursive = recursive
        self._include_hidden = include_hidden
        self._listed: dict[str, list[Entry]] = {}
        self._whole_trees: set[str] = set()  # Below these, what is not in `_listed` is missing.
        self._keeps_listings = True
        top = self._locate(base)
        self._store = top.store
        self._flat = listing.FlatListing(top, _literal_start(parts[0]))

    def match_all(self, parts: list[str]) -> Iterable[Entry]:
        last = parts[-1]
        is_wildcard = has_magic(last) and last != "**" and not last.startswith(".")
        if not (self._recursive and parts == ["**", last] and is_wildcard):
            return self._match([self._base], parts)
        # `**/*.jpg` picks from what `**` reaches, so no listing needs to be kept for a second look.
        self._keeps_listings = False
        matches = _name_test(last, self._include_hidden)
        return (entry for entry in self._below_base() if matches(entry[0].rpartition("/")[2]))

    def _below_base(self) -> Iterator[Entry]:
        """Like `_below`, but takes a flat listing a page at a time."""
        top = self._locate(self._base)
        try:
            for page in top.store.list(top.path, recursive=True):
                self._keep_tree(self._base, page)
                yield from self._below(self._base)
                self._listed.clear()
        except UnsupportedError:
            self._whole_trees.clear()
            yield from self._below(self._base)
        except (FileNotFoundError, NotADirectoryError):
            pass

    def _match(self, directories: list[str], parts: list[str]) -> Iterable[Entry]:
        found: Iterable[Entry] = []
        for position, part in enumerate(parts):
            is_last = position == len(parts) - 1
            if not (is_last or has_magic(part)):
                directories = [f"{directory}{part}/" for directory in directories]
                continue
            is_deep = self._recursive and "**" in parts[position:]
            if len(directories) > (_MANY_BEFORE_DEEP if is_deep else self._tasks.pool.max_threads):
                self._try_flat(len(directories))
            if is_deep and part == "**":
                found = list(self._each(self._below, directories))
                if is_last:
                    # `d//x` implies a directory with no name. Search it, but do not return it.
                    named = [entry for entry in found if not entry[0].endswith("/")]
                    return chain(named, self._each(self._itself, directories))
                inner = (path + "/" for path, _ in found if path + "/" in self._listed)
                directories = list(dict.fromkeys(chain(directories, inner)))
            else:
                found = self._each(partial(self._level, part), directories)
                if not is_last:
                    directories = [path + "/" for path, stat in found if stat.is_dir]
        return found

    def _each(
        self, look: Callable[[str], Iterable[Entry]], directories: list[str]
    ) -> Iterator[Entry]:
        """Look in each directory, in parallel if that takes requests."""
        if len(directories) == 1 or all(map(self._is_known, directories)):
            return chain.from_iterable(map(look, directories))
        return chain.from_iterable(
            listing.look_at_each(self._tasks, self._store, lambda d: list(look(d)), directories)
        )

    def _level(self, part: str, directory: str) -> Iterable[Entry]:
        """The children of a directory that match one part of the pattern."""
        if not has_magic(part) and self._store.plugin.real_directories:
            return _named(self._locate(directory + part), directory + part)
        entries: Iterable[Entry]
        if self._is_known(directory):
            entries = self._listed.get(directory, [])
        else:
            entries = _children(self._locate(directory), _literal_start(part))
            if part == "**" and self._keeps_listings:
                entries = self._listed[directory] = list(entries)
        matches = _name_test(part, self._include_hidden)
        return ((directory + name, stat) for name, stat in entries if matches(name))

    def _below(self, top: str) -> Iterator[Entry]:
        """All that `**` reaches. Links are followed, as `glob.glob` does, but not round a loop."""
        if not self._is_known(top):
            try:
                flat = listing.flat_listing(self._locate(top))
            except (FileNotFoundError, NotADirectoryError):
                flat = []
            if flat is not None:
                self._keep_tree(top, flat)
        routes: dict[str, tuple[str, ...]] = {top: (self._real_path(top),)}
        while routes:
            above, routes = routes, {}
            for path, stat in self._each(partial(self._level, "**"), list(above)):
                yield path, stat
                if stat.is_dir:
                    route, real = above[path[: path.rfind("/") + 1]], self._real_path(path + "/")
                    if real not in route:
                        routes[path + "/"] = (*route, real)

    def _itself(self, directory: str) -> list[Entry]:
        """A last `**` also matches the directory in which it starts, if that exists."""
        if self._listed.get(directory):
            return [(directory, DIRECTORY)]
        if self._is_in_whole_tree(directory[:-1]):
            return [(directory, DIRECTORY)] if directory in self._listed else []
        return _named(self._locate(directory), directory)

    def _try_flat(self, directories: int) -> None:
        if self._base not in self._whole_trees and self._flat.read_instead_of(directories):
            self._keep_tree(self._base, self._flat.entries)

    def _keep_tree(self, top: str, flat: list[Entry]) -> None:
        if flat:
            for inside, entries in listing.by_directory(flat).items():
                self._listed[top + inside] = entries
        self._whole_trees.add(top)

    def _is_known(self, directory: str) -> bool:
        return directory in self._listed or self._is_in_whole_tree(directory)

    def _is_in_whole_tree(self, path: str) -> bool:
        ends = (slash.end() for slash in re.finditer("/", path))
        return any(path[:end] in self._whole_trees for end in ends)

    def _locate(self, path: str) -> Location:
        # With no base, a name that was found, such as "s3:", must not be read as a scheme.
        return self._locate_path(path if self._base else "./" + path)

    def _real_path(self, directory: str) -> str:
        return self._store.plugin.real_path(self._locate(directory).path)


@lru_cache(maxsize=256)
def _name_test(part: str, include_hidden: bool) -> Callable[[str], object]:
    not_hidden = "" if include_hidden or part.startswith(".") else r"(?!\.)"
    not_empty = "" if part in ("", "**") else r"(?!\Z)"  # The middle name of `d//x` is empty.
    return re.compile(not_hidden + not_empty + fnmatch.translate(part)).match


def _children(directory: Location, prefix: str) -> Iterator[Entry]:
    try:
        yield from listing.children(directory, prefix)
    except OSError as error:
        if not _is_passed_over(directory, error):
            raise


def _named(location: Location, spelling: str) -> list[Entry]:
    """What a path with no wildcard matches, which includes a link that leads nowhere."""
    try:
        return [(spelling, location.stat())]
    except OSError as error:
        if not _is_passed_over(location, error):
            raise
    if not spelling.endswith("/") and listing.is_link(location):
        return [(spelling, listing.LINK)]
    return []


def _is_passed_over(location: Location, error: OSError) -> bool:
    """On a disk, skip unreadable directories, as `glob.glob` does. A store's refusal is raised."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return True
    unreadable = isinstance(error, PermissionError) or error.errno == errno.ELOOP
    return unreadable and location.store.plugin.real_directories


def _literal_start(part: str) -> str:
    return _MAGIC.split(part, maxsplit=1)[0]
