"""One instance of an fsspec backend, and the cheapest way to read a range from it."""

from typing import Any


class Instance:
    def __init__(self, fs: Any) -> None:
        self.fs = fs
        self._open_file: dict[tuple[str, str], Any] = {}  # At most one, by name and version.

    def read(self, name: str, version: str, start: int, end: int) -> bytes:
        """fsspec's own `cat_file` asks for the file's size each time, and reads megabytes ahead."""
        from fsspec.caching import BaseCache
        from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

        if type(self.fs).cat_file is not AbstractFileSystem.cat_file:
            return bytes(self.fs.cat_file(name, start=start, end=end))
        file = self._open_file.get((name, version)) or self.fs.open(name, "rb")
        if not isinstance(file, AbstractBufferedFile):  # It may hold a handle or a lock.
            with file:
                return _read(file, start, end)
        # Not every backend passes `cache_type` on.
        file.cache = BaseCache(0, file._fetch_range, file.size)
        self._open_file = {(name, version): file}
        return _read(file, start, end)


def _read(file: Any, start: int, end: int) -> bytes:
    file.seek(start)
    return bytes(file.read(end - start))
