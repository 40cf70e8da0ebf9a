"""memory://: files in this process's memory. The shortest whole plugin, and one to learn from."""

import io
import os
import threading
import time

from tffs.plugin import (
    DIRECTORY,
    Condition,
    Download,
    Page,
    Plugin,
    Stat,
    Upload,
    as_directory,
    hold_forks,
    path_error,
)

# Shared by every FileSystem, as a real store is. A forked child starts with a copy.
_files: dict[str, tuple[bytes, Stat]] = {}
_commit_lock = threading.Lock()


class MemoryPlugin(Plugin):
    contract_version = 1

    def stat(self, path: str) -> Stat:
        found = _files.get(path)
        if found is not None and not path.endswith("/"):
            return found[1]
        inside = as_directory(path)
        if path.endswith("://") or any(name.startswith(inside) for name in _files.copy()):
            return DIRECTORY
        raise path_error(FileNotFoundError, path)

    def read(self, path: str, offset: int, length: int, version: str | None) -> Download:
        if self.stat(path).is_dir:
            raise path_error(IsADirectoryError, path)
        found = _files.get(path)
        if found is None:
            raise path_error(FileNotFoundError, path)
        data, stat = found
        return Download(stat, io.BytesIO(data[offset : offset + length]))

    def write(self, path: str, condition: Condition, size: int | None) -> Upload:
        return _MemoryUpload(path, condition)

    def list(self, path: str, prefix: str, token: str | None) -> Page:
        inside = as_directory(path)
        entries = set()
        for name, (_, stat) in _files.copy().items():
            if name.startswith(inside) and name != inside:
                child, slash, _ = name.removeprefix(inside).partition("/")
                entries.add((child, DIRECTORY if slash else stat))
        return Page(tuple(entries))

    def delete(self, path: str) -> None:
        with hold_forks(), _commit_lock:
            _files.pop(path, None)


class _MemoryUpload(Upload):
    def __init__(self, path: str, condition: Condition) -> None:
        self._path = path
        self._condition = condition
        self._parts: dict[int, bytes] = {}

    def write(self, index: int, data: memoryview) -> None:
        self._parts[index] = bytes(data)

    def commit(self) -> Stat:
        data = b"".join(self._parts.values())
        stat = Stat(len(data), time.time_ns(), is_dir=False, version=os.urandom(16).hex())
        with hold_forks(), _commit_lock:
            current = _files.get(self._path)
            self._condition.check(self._path, current[1] if current else None)
            _files[self._path] = (data, stat)
        return stat

    def abort(self) -> None:
        self._parts.clear()
