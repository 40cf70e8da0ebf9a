"""The base of the filesystem: what a name means, and the questions that can be asked of one."""

import datetime
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.utils import stringify_path

from tffs.core import Components, components_of, filesystem_or_default, tree
from tffs.core.runtime import log
from tffs.core.store import Entry, Location, from_fsspec_url
from tffs.errors import path_error
from tffs.integrations.fsspec import made_folders
from tffs.integrations.fsspec.options import filesystem_for, refuse_s3_arguments
from tffs.integrations.fsspec.patterns import Info, Patterns
from tffs.plugin import DIRECTORY, Stat
from tffs.plugin.registry import SCHEME_PATTERN

_URL = re.compile(rf"({SCHEME_PATTERN})://")


# `walk` lists one directory at a time, so it tries a flat listing once it has met more than this.
_FEW_DIRECTORIES = 2

_in_transaction: dict[int, "Names"] = {}


class _WeaklyCached(type(Patterns)):  # type: ignore[misc]
    """fsspec keeps every instance for good, which would keep a cache for each expired token."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        cls._cache: Any = weakref.WeakValueDictionary()


class Names(Patterns, metaclass=_WeaklyCached):
    """A name is a URL with `://` written as `/`: fsspec would take a second `://` for a chain."""

    def __init__(self, **storage_options: Any) -> None:
        super().__init__()
        self._filesystem = filesystem_for(storage_options)

    @property
    def _core(self) -> Components:
        return components_of(self._filesystem)

    def start_transaction(self) -> Any:
        _in_transaction[id(self)] = self  # The caller may ask fsspec for it again, to end it.
        return super().start_transaction()

    def end_transaction(self) -> None:
        _in_transaction.pop(id(self), None)
        super().end_transaction()

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        name = stringify_path(path).removeprefix("tffs://")
        if url := _URL.match(name):
            rest = name[url.end() :]
            name = f"{url[1]}/{rest.removeprefix('/') if url[1] == 'file' else rest}"
        return name.rstrip("/")

    def _tffs_url(self, path: Any) -> str:
        return from_fsspec_url(f"tffs://{self._strip_protocol(path)}")

    def _locate(self, path: Any) -> Location:
        return self._core.locate(self._tffs_url(path))

    def _source(self, path: Any, arguments: Mapping[str, Any]) -> Location:
        """What a call with these keyword arguments reads."""
        location = self._locate(path)
        refuse_s3_arguments(location.path, arguments)
        return location

    def _attributes(self, path: Any, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """What a call with these keyword arguments asks of the files that it writes."""
        refuse_s3_arguments(str(path), arguments)
        return None

    def _describe(self, name: str, stat: Stat) -> Info:
        info = {"name": name, "size": stat.size, "type": "directory" if stat.is_dir else "file"}
        if not stat.is_dir:
            info["ETag"] = stat.version
        if stat.mtime_ns or not stat.is_dir:
            info["mtime"] = stat.mtime_ns / 1e9
        return info

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Info:
        stat = stat_of(self._source(path, kwargs), fresh=refresh)
        return self._describe(self._strip_protocol(path), stat)

    # fsspec's versions of these three take an unreachable store for an empty one.

    def exists(self, path: Any, **kwargs: Any) -> bool:
        version = {"version_id": kwargs.get("version_id")}
        return find_stat(self._source(path, version)) is not None

    def isdir(self, path: Any) -> bool:
        stat = find_stat(self._locate(path))
        return stat is not None and stat.is_dir

    def isfile(self, path: Any) -> bool:
        stat = self._locate(path).find()
        return stat is not None and not stat.is_dir

    def modified(self, path: Any, **kwargs: Any) -> datetime.datetime:
        info = self.info(path, **kwargs)
        if "mtime" not in info:
            raise path_error(IsADirectoryError, self._tffs_url(path), "A prefix has no time")
        return datetime.datetime.fromtimestamp(info["mtime"], datetime.UTC)

    def sizes(self, paths: list[Any]) -> list[int]:
        return list(self._core.tasks.map(self.size, paths))

    def du(
        self,
        path: Any,
        total: bool = True,
        maxdepth: int | None = None,
        withdirs: bool = False,
        **kwargs: Any,
    ) -> int | dict[str, int]:
        found = self.find(path, maxdepth, withdirs, detail=True)
        sizes: dict[str, int] = {name: info["size"] for name, info in found.items()}
        return sum(sizes.values()) if total else sizes

    def ls(self, path: Any, detail: bool = False, **kwargs: Any) -> list[Any]:
        top = self._strip_protocol(path)
        inside = top and f"{top}/"
        try:
            children = _list_directory(self._locate(top))
            found = {inside + name: stat for name, stat in children.items()}
        except NotADirectoryError:
            found = {top: self._locate(top).stat()}
        return [self._describe(*entry) for entry in found.items()] if detail else list(found)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str | None = "",
        **kwargs: Any,
    ) -> Any:
        """All that is below `path`, and whose name there starts with `prefix`."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        top, location = self._strip_protocol(path), self._locate(path)
        prefix = prefix or ""
        entries = self._below(location, maxdepth, prefix)
        found = {f"{top}/{name}": stat for name, stat in entries if not stat.is_dir}
        if withdirs:
            made = made_folders.below(location, maxdepth)
            entries += [entry for entry in made if entry[0].startswith(prefix)]
            directories = {above[:-1]: DIRECTORY for above in tree.by_directory(entries)}
            directories |= {name: stat for name, stat in entries if stat.is_dir}
            for name, stat in directories.items():
                if name and not name.endswith("/"):
                    found.setdefault(f"{top}/{name}", stat)
        if entries and not location.store.plugin.real_directories:
            own: Stat | None = DIRECTORY
        else:
            own = None if prefix else find_stat(location)
        if own is not None and (withdirs or not own.is_dir):
            found[top] = own
        names = sorted(found)
        return {name: self._describe(name, found[name]) for name in names} if detail else names

    def walk(
        self,
        path: Any,
        maxdepth: int | None = None,
        topdown: bool = True,
        on_error: Any = "omit",
        detail: bool = False,
        **kwargs: Any,
    ) -> Iterator[tuple[str, Any, Any]]:
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        top, location = self._strip_protocol(path), self._locate(path)
        flat, count = tree.FlatListing(location), 0
        levels: dict[str, list[Entry]] = {}

        def look(name: str) -> dict[str, Stat]:
            if count > _FEW_DIRECTORIES and not levels and flat.read_instead_of(count):
                levels.update(tree.by_directory(flat.entries))
            if (inside := f"{name}/"[len(top) + 1 :]) in levels:
                return tree.by_name([*levels[inside], *made_folders.below(self._locate(name), 1)])
            return _list_directory(self._locate(name))

        def visit(name: str, depth: int) -> Iterator[tuple[str, Any, Any]]:
            nonlocal count
            try:
                found = look(name)
            except NotADirectoryError:
                yield name, {} if detail else [], {"": self.info(name)} if detail else [""]
                return
            except OSError as error:
                _report(error, on_error)
                return
            infos = {child: self._describe(f"{name}/{child}", found[child]) for child in found}
            directories: Any = {child: infos[child] for child in found if found[child].is_dir}
            files: Any = {child: infos[child] for child in found if not found[child].is_dir}
            if not detail:
                directories, files = list(directories), list(files)
            if topdown:
                yield name, directories, files
            if depth != maxdepth:
                count += len(directories)
                for child in directories:
                    yield from visit(f"{name}/{child}", depth + 1)
            if not topdown:
                yield name, directories, files

        return visit(top, 1)

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        name = self._strip_protocol(path)
        if tree.has_magic(name):
            kwargs["prefix"] = re.split(r"[*?[]", name, maxsplit=1)[0].rpartition("/")[2]
        return super().glob(path, maxdepth, **kwargs)

    def invalidate_cache(self, path: Any = None) -> None:
        filesystem_or_default(self._filesystem).invalidate(self._tffs_url(path) if path else None)

    def _below(self, top: Location, depth: int | None, prefix: str) -> list[Entry]:
        core, flat = self._core, tree.FlatListing(top, prefix)

        def look(above: str) -> list[Entry]:
            try:
                if depth is None:
                    return tree.descendants(core.tasks, top, prefix)
                children = tree.children(top.child(above), "" if above else prefix)
                return [(above + name, stat) for name, stat in children]
            except (FileNotFoundError, NotADirectoryError):
                if depth is None and top.store.plugin.real_directories and self._is_directory(top):
                    raise  # Something further down vanished, so the rest was not listed.
                return []

        found: list[Entry] = []
        directories = [""]
        for _ in range(depth or 1):
            if len(directories) > tree.REQUESTS_PER_PAGE and flat.read_instead_of(len(directories)):
                levels = tree.by_directory(flat.entries).items()
                return [
                    (above + name, stat)
                    for above, entries in levels
                    if above.count("/") < (depth or 1)
                    for name, stat in entries
                ]
            level = [entry for entries in core.tasks.map(look, directories) for entry in entries]
            found += level
            directories = [
                f"{name}/"
                for name, stat in level
                if stat.is_dir and depth and not top.store.plugin.is_link(top.child(name).path)
            ]
            if not directories:
                break
        return found

    def _is_stored_directory(self, path: str) -> bool:
        """As in s3fs, `makedirs(target)` must not move a later copy one level down."""
        return self._is_directory(self._locate(path))

    def _is_directory(self, location: Location) -> bool:
        stat = location.find()
        return stat is not None and stat.is_dir


def stat_of(location: Location, *, fresh: bool = False) -> Stat:
    """`Location.stat`, which also knows the folders that this process made."""
    try:
        return location.stat(fresh=fresh)
    except FileNotFoundError:
        if made_folders.has(location):
            return DIRECTORY
        raise


def find_stat(location: Location) -> Stat | None:
    return location.find() or (DIRECTORY if made_folders.has(location) else None)


def _list_directory(location: Location) -> dict[str, Stat]:
    try:
        stored = tree.list_directory(location)
    except FileNotFoundError:
        if not made_folders.has(location):
            raise
        stored = {}
    made = list(made_folders.below(location, 1))
    return tree.by_name([*stored.items(), *made]) if made else stored


def _report(error: OSError, on_error: Any) -> None:
    if on_error == "raise":
        raise error
    if callable(on_error):
        on_error(error)
    elif not isinstance(error, FileNotFoundError):
        log.warning("walk leaves out a directory that it cannot list: %s", error)
