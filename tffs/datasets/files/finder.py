"""From a pattern or a list of paths to the files that they name."""

import contextlib
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, Literal

from tffs.core import Components, tree
from tffs.core.store import Location, PathLike, Store, as_text
from tffs.datasets.files import strays
from tffs.datasets.files.file_list import FileList, FileRow
from tffs.datasets.files.patterns import expand_braces, has_unpadded_numbers
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Stat

Paths = PathLike | Iterable[PathLike]

Role = Literal["shards", "samples", "any"]
"""What the files are to be. With "any", nothing is a stray, and all are sorted as text."""

# WebDataset joins patterns with `::`. Inside brackets, that is part of an IPv6 address.
_SEPARATOR = re.compile(r"::(?![^\[\]]*\])")

_WILDCARD = re.compile(r"[*?[]")

# From this many named files in one directory, a listing is cheaper than asking for each.
_WORTH_LISTING = 16

# The listing is given up once it has brought this many entries for each file that is wanted.
_MOST_ENTRIES_PER_FILE = 20


def find_files(
    core: Components,
    paths: Paths,
    *,
    role: Role = "any",
    remember: bool = False,
    keep_order: bool = False,
) -> FileList:
    """The files as the store has them now, sorted, each once. No match is an error.

    `remember` leaves their stats in the stat cache, where they take several times the room.
    With `keep_order`, only the matches of a pattern are sorted, and not the entries of a list.
    """
    view_of = (lambda store: store) if remember else cache(Store.without_stat_cache)
    finder = _Finder(core, view_of, role)

    def in_order(files: FileList, patterns: list[str]) -> FileList:
        return files.sorted(by_number=role != "any" and any(map(has_unpadded_numbers, patterns)))

    if isinstance(paths, str | bytes | os.PathLike):
        return in_order(finder.match(pattern := as_text(paths)), [pattern])
    names = [as_text(path) for path in paths]
    if not names:
        raise ValueError("A dataset needs at least one file, but the list of paths is empty")
    if not keep_order:
        return in_order(
            FileList(row for _, rows in finder.match_list(names) for row in rows), names
        )
    matches = {
        name: in_order(rows, [name]) if isinstance(rows, FileList) else rows
        for name, rows in finder.match_list(names)
    }
    return FileList(dict.fromkeys(row for name in names for row in matches[name]))


class _Finder:
    def __init__(self, core: Components, view_of: Callable[[Store], Store], role: Role) -> None:
        self._role = role
        self._core = core
        self._view_of = view_of

    def match_list(self, names: list[str]) -> Iterator[tuple[str, Iterable[FileRow]]]:
        for name, stat in self._look_up(names):
            if stat is None and is_pattern(name):
                yield name, self.match(name)
            else:
                yield name, self._files_at(name, stat)

    def match(self, pattern: str) -> FileList:
        """The files of a pattern. If it names none, it is tried as the name of one file."""
        parts = _SEPARATOR.split(pattern)
        if len(parts) > 1 and self._colons_are_in_names(pattern):
            parts = [pattern]
        try:
            return FileList(row for part in parts for row in self._match_part(part))
        except FileNotFoundError:
            itself = self._stat(pattern) if parts == [pattern] and is_pattern(pattern) else None
            if itself is None:
                raise
            return FileList([_require_file(pattern, itself)])

    def _look_up(self, paths: Sequence[str]) -> Iterator[tuple[str, Stat | None]]:
        """Each path's stat. They are asked for in growing batches, so a missing file costs few."""
        directories = defaultdict(set)
        for path in paths:
            directory, slash, name = path.rpartition("/")
            directories[directory + slash].add(name)
        crowded = [item for item in directories.items() if len(item[1]) >= _WORTH_LISTING]
        listed: dict[str, Stat] = {}
        for some in self._core.tasks.map(lambda item: self._list_some(*item), crowded):
            listed.update(some)
        yield from listed.items()
        rest = [path for path in dict.fromkeys(paths) if path not in listed]
        start, count = 0, len(rest) if len(paths) < _WORTH_LISTING else 1
        while batch := rest[start : start + count]:
            stats = self._core.tasks.map(self._stat, batch)
            yield from zip(batch, stats, strict=True)
            start, count = start + count, 4 * count

    def _locate(self, path: PathLike) -> Location:
        store, inner = self._core.locate(path)
        return Location(self._view_of(store), inner)

    def _stat(self, path: str) -> Stat | None:
        return self._locate(path).find(fresh=True)

    def _colons_are_in_names(self, pattern: str) -> bool:
        """Whether `::` belongs to the names of files here, rather than joining two patterns."""
        try:
            first, _ = next(expand_braces(pattern))
            return bool(self._stat(pattern) or any(self._glob([first])))
        except (OSError, ValueError):  # Two joined patterns may be too long a name, or be denied.
            return False

    def _match_part(self, pattern: str) -> Iterator[FileRow]:
        """Of the alternatives that follow a wildcard, as in `*.{tar,tgz}`, only one need match."""
        names, alternatives = [], defaultdict(list)
        for name, members in expand_braces(pattern):
            if tree.has_magic(name):
                alternatives[_WILDCARD.split(name)[0], members].append(name)
            else:
                names.append(name)
        for name, stat in self._look_up(names):
            yield from self._files_at(name, stat)
        for files in self._core.tasks.map(self._require_match, alternatives.values()):
            yield from files

    def _files_at(self, path: str, stat: Stat | None) -> list[FileRow]:
        """The file itself, or the shards of a folder that Hugging Face's `save_to_disk` wrote."""
        if stat is not None and stat.is_dir and self._role == "shards":
            folder = path.removesuffix("/")
            if splits := self._json_field(f"{folder}/dataset_dict.json", "splits"):
                cause = f"Has the splits {splits}. Name one, as in {f'{folder}/{splits[0]}'!r}"
                raise path_error(IsADirectoryError, path, cause)
            if shards := self._json_field(f"{folder}/state.json", "_data_files"):
                names = [f"{folder}/{shard['filename']}" for shard in shards]
                stats = dict(self._look_up(names))
                return [_require_file(name, stats[name]) for name in names]
        return [_require_file(path, stat)]

    def _json_field(self, path: str, name: str) -> Any:
        """None, unless the file is there and is a JSON object with that field."""
        with contextlib.suppress(PermissionError, ValueError, AttributeError):
            if (stat := self._stat(path)) and not stat.is_dir:
                with self._core.snapshots.pin(self._locate(path), stat=stat) as snapshot:
                    return json.loads(snapshot.read(0, stat.size)).get(name)
        return None

    def _require_match(self, patterns: list[str]) -> FileList:
        files = FileList(self._glob(patterns))
        if not files.paths:
            raise path_error(FileNotFoundError, patterns[0], "No file matches the pattern")
        return files if self._role == "any" else self._without_strays(patterns, files)

    def _without_strays(self, patterns: list[str], files: FileList) -> FileList:
        pattern, are_samples = patterns[0], self._role == "samples"
        files = strays.without_hidden(patterns, files, are_samples=are_samples)
        if not files.paths:
            cause = "Only names that start with _ match the pattern. To read them, spell out the _"
            raise path_error(FileNotFoundError, pattern, cause)
        if not are_samples:
            list(self._core.tasks.map(self._refuse_table, strays.table_logs(pattern, files)))
            strays.check_one_run(files)
            strays.check_saved_rows(pattern, files)
        strays.check_one_kind(pattern, files, are_samples=are_samples)
        return files

    def _refuse_table(self, table: tuple[str, str]) -> None:
        kind, log = table
        with contextlib.suppress(PermissionError):
            for path, *_ in self._glob([log]):
                cause = (
                    f"The files belong to {kind} table, and may hold deleted rows. Pass the list "
                    "of live files that the table's own library gives, or export it"
                )
                raise path_error(UnsupportedError, path, cause)

    def _glob(self, patterns: list[str]) -> Iterator[FileRow]:
        for pattern in patterns:
            for path, stat in tree.iter_glob(self._core.tasks, self._locate, pattern):
                if not stat.is_dir:
                    yield path, stat.size, stat.version

    def _list_some(self, directory: str, names: set[str]) -> dict[str, Stat]:
        """Those of the named files that a short listing shows."""
        prefix = os.path.commonprefix(list(names))  # noqa: RUF071 (of names, by character)
        entries = tree.children(self._locate(directory or "."), prefix)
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


def is_pattern(name: str) -> bool:
    return tree.has_magic(name) or "{" in name or bool(_SEPARATOR.search(name))


def _require_file(path: str, stat: Stat | None) -> FileRow:
    if stat is None:
        raise path_error(FileNotFoundError, path)
    if stat.is_dir:
        own, every = (f"{path.removesuffix('/')}/{wildcard}" for wildcard in ("*", "**/*"))
        cause = f"Is a directory. For its files, use {own!r}, or with its folders' too, {every!r}"
        raise path_error(IsADirectoryError, path, cause)
    return path, stat.size, stat.version
