"""The base of the filesystem: what a name means, and the questions that can be asked of one."""

import datetime
import re
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

from tffs.core import Components, components_of, filesystem_or_default, tree
from tffs.core.store import Entry, Location
from tffs.errors import path_error
from tffs.integrations.fsspec.options import filesystem_for, refuse_s3_arguments
from tffs.plugin import DIRECTORY, Stat
from tffs.plugin.registry import SCHEME_PATTERN

Info = dict[str, Any]

_URL = re.compile(rf"({SCHEME_PATTERN})://")
_SCHEME = re.compile(SCHEME_PATTERN)


class Names(AbstractFileSystem):  # type: ignore[misc]
    """A name is a URL with `://` written as `/`: fsspec would take a second `://` for a chain."""

    def __init__(self, **storage_options: Any) -> None:
        super().__init__()
        self._filesystem = filesystem_for(storage_options)

    @property
    def _core(self) -> Components:
        return components_of(self._filesystem)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        name = stringify_path(path).removeprefix("tffs://")
        if url := _URL.match(name):
            rest = name[url.end() :]
            name = f"{url[1]}/{rest.removeprefix('/') if url[1] == 'file' else rest}"
        return name.rstrip("/")

    def _url(self, path: Any) -> str:
        name = self._strip_protocol(path)
        scheme, _, rest = name.partition("/")
        if not _SCHEME.fullmatch(scheme):
            raise ValueError(
                "A path must start with its store, as in tffs://s3/bucket/key or "
                f"tffs://file/abs/path: {stringify_path(path)!r}"
            )
        return f"/{rest}" if scheme == "file" else f"{scheme}://{rest}"

    def _locate(self, path: Any) -> Location:
        return self._core.locate(self._url(path))

    def _describe(self, name: str, stat: Stat) -> Info:
        info = {"name": name, "size": stat.size, "type": "directory" if stat.is_dir else "file"}
        if not stat.is_dir:
            info["ETag"] = stat.version
        if stat.mtime_ns or not stat.is_dir:
            info["mtime"] = stat.mtime_ns / 1e9
        return info

    def info(self, path: Any, refresh: bool = False, **kwargs: Any) -> Info:
        location = self._locate(path)
        refuse_s3_arguments(location.path, kwargs)
        stat = location.stat(fresh=refresh)
        return self._describe(self._strip_protocol(path), stat)

    # fsspec's versions of these three take an unreachable store for an empty one.

    def exists(self, path: Any, **kwargs: Any) -> bool:
        return self._locate(path).find() is not None

    def isdir(self, path: Any) -> bool:
        return self._is_directory(self._locate(path))

    def isfile(self, path: Any) -> bool:
        stat = self._locate(path).find()
        return stat is not None and not stat.is_dir

    def modified(self, path: Any, **kwargs: Any) -> datetime.datetime:
        info = self.info(path, **kwargs)
        if "mtime" not in info:
            raise path_error(IsADirectoryError, self._url(path), "A prefix has no time")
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
        try:
            children = tree.list_directory(self._locate(top))
            found = {f"{top}/{name}": stat for name, stat in children.items()}
        except NotADirectoryError:
            found = {top: self._locate(top).stat()}
        return [self._describe(*entry) for entry in found.items()] if detail else list(found)

    def find(
        self,
        path: Any,
        maxdepth: int | None = None,
        withdirs: bool = False,
        detail: bool = False,
        prefix: str = "",
        **kwargs: Any,
    ) -> Any:
        """All that is below `path`, and whose name there starts with `prefix`."""
        if maxdepth is not None and maxdepth < 1:
            raise ValueError("maxdepth must be at least 1")
        top, location = self._strip_protocol(path), self._locate(path)
        entries = self._below(location, maxdepth, prefix)
        found = {f"{top}/{name}": stat for name, stat in entries if not stat.is_dir}
        if withdirs:
            directories = {above[:-1]: DIRECTORY for above in tree.by_directory(entries)}
            directories |= {name: stat for name, stat in entries if stat.is_dir}
            for name, stat in directories.items():
                if name and not name.endswith("/"):
                    found.setdefault(f"{top}/{name}", stat)
        if entries and not location.store.plugin.real_directories:
            own: Stat | None = DIRECTORY
        else:
            own = None if prefix else location.find()
        if own is not None and (withdirs or not own.is_dir):
            found[top] = own
        names = sorted(found)
        return {name: self._describe(name, found[name]) for name in names} if detail else names

    def glob(self, path: Any, maxdepth: int | None = None, **kwargs: Any) -> Any:
        pattern = stringify_path(path)
        name = self._strip_protocol(pattern)
        if tree.has_magic(name):
            kwargs["prefix"] = re.split(r"[*?[]", name, maxsplit=1)[0].rpartition("/")[2]
        return super().glob(pattern, maxdepth, **kwargs)

    def invalidate_cache(self, path: Any = None) -> None:
        filesystem_or_default(self._filesystem).invalidate(self._url(path) if path else None)

    def _below(self, top: Location, depth: int | None, prefix: str) -> list[Entry]:
        core = self._core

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

    def _is_directory(self, location: Location) -> bool:
        stat = location.find()
        return stat is not None and stat.is_dir
