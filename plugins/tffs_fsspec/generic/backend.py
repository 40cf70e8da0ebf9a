"""Stats, listings and reads, for a filesystem that has no conditional read."""

import contextlib
from collections.abc import Mapping
from typing import Any

from tffs.errors import FileChangedError
from tffs.plugin import DIRECTORY, Download, Page, Stat, as_directory, path_error
from tffs_fsspec.common.downloads import PieceDownload
from tffs_fsspec.common.spools import Spool, SpoolCache
from tffs_fsspec.common.versions import as_nanoseconds, file_stat, stat_in_version, time_mark
from tffs_fsspec.common.waiter import Waiter
from tffs_fsspec.generic.checks import SharedChecks
from tffs_fsspec.generic.instances import Instance, InstancePool

# What filesystems name a file's identity and its time of change in `info`, best first.
_MARK_KEYS = ("generation", "etag", "ETag", "blob_id", "sha", "md5", "hex")
_TIME_KEYS = ("mtime", "updated", "last_modified", "LastModified", "modify", "modified", "created")


class GenericBackend:
    def __init__(self, filesystem_class: Any, options: Mapping[str, Any]) -> None:
        self._instances = InstancePool(filesystem_class, options)
        self._spools = SpoolCache()
        self._checks = SharedChecks()

    def stat(self, path: str) -> Stat:
        return self._stat(Waiter(path), None)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        waiter = Waiter(path)
        if download := self._spools.download(version, offset, length, waiter):
            return download
        # A known version needs no stat first, since a check follows each piece.
        stat = stat_in_version(version, offset) or self._stat(waiter, version)
        if stat.is_dir:
            raise path_error(IsADirectoryError, path)
        if download := self._spools.download(stat.version, offset, length, waiter):
            return download
        whole: Spool | None = None

        def fetch(start: int, end: int) -> bytes:
            nonlocal whole
            if whole is None:
                data = self._read_version(stat, start, end, waiter)
                if len(data) == end - start:
                    return data
                if len(data) != stat.size:
                    cause = f"The backend gave {len(data)} bytes for a range of {end - start}"
                    raise path_error(OSError, path, cause)
                whole = self._spools.add_bytes(path, stat, data)  # The filesystem ignores ranges.
            return whole.read(start, end, waiter)

        return PieceDownload(stat, offset, length, waiter, fetch)

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        def children(instance: Instance, name: str) -> list[Mapping[str, Any]]:
            # Listing a file gives the file, and some stores list a directory's own marker.
            infos = instance.fs.ls(name, detail=True)
            return [info for info in infos if info["name"].strip("/") != name.strip("/")]

        entries = []
        for info in self._instances.call(Waiter(path), children):
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "directory":
                entries.append((name, DIRECTORY))
            elif info["type"] == "file" and info.get("size") is not None:
                entries.append((name, _describe(info, int(info["size"]), None)))
            else:
                with contextlib.suppress(FileNotFoundError):
                    entries.append((name, self.stat(as_directory(path) + name)))
        return Page(entries)

    def close(self) -> None:
        self._instances.close()
        self._spools.clear()

    def _read_version(self, stat: Stat, start: int, end: int, waiter: Waiter) -> bytes:
        """Read a range, and then check that the file still has the version in `stat`."""
        version = stat.version

        def read() -> bytes:
            return self._instances.call(waiter, lambda it, name: it.read(name, version, start, end))

        def is_unchanged() -> bool:
            return self._stat(waiter, version).version == version

        try:
            data = self._checks.read((waiter.path, version), read, is_unchanged, waiter)
        except FileNotFoundError:
            data = None
        except OSError as error:
            # A filesystem may refuse a range that a new version does not have.
            if type(error) is not OSError or is_unchanged():
                raise
            data = None
        if data is None:
            raise path_error(FileChangedError, waiter.path, "The file changed during the read")
        return data

    def _stat(self, waiter: Waiter, expected: str | None) -> Stat:
        info = self._instances.call(waiter, lambda instance, name: instance.fs.info(name))
        if info["type"] == "directory":
            return DIRECTORY
        if waiter.path.endswith("/"):
            raise path_error(FileNotFoundError, waiter.path)
        if info.get("size") is not None:
            return _describe(info, int(info["size"]), expected)
        data = self._instances.call(waiter, lambda instance, name: instance.fs.cat_file(name))
        stat = _describe(info, len(data), expected)
        self._spools.add_bytes(waiter.path, stat, data)
        return stat


def _describe(info: Mapping[str, Any], size: int, expected: str | None) -> Stat:
    changed = next((info[key] for key in _TIME_KEYS if info.get(key)), None)
    mtime_ns = as_nanoseconds(changed)
    mark = next((str(info[key]).strip('"') for key in _MARK_KEYS if info.get(key)), None)
    mark = mark or (time_mark(size, mtime_ns, expected) if mtime_ns else changed)
    return file_stat(size, mtime_ns, mark, expected)
