"""A store in memory that records its requests, and lets a test step in before each."""

import uuid

from tffs.plugin import Condition, register
from tffs_memory import MemoryPlugin

_spies = {}


class Spy:
    """One folder of spy://. `before(operation, path)` may block, raise or change the store."""

    def __init__(self):
        self.name = uuid.uuid4().hex
        self.url = f"spy://{self.name}"
        self.requests = []
        self.reads = []  # (path, offset, length)
        self.before = lambda operation, path: None
        self.wrap_download = lambda download: download
        self._store = MemoryPlugin("spy", {})
        _spies[self.name] = self

    def put(self, name, data):
        """Write behind every FileSystem's back."""
        path = f"{self.url}/{name}"
        self._store.write(path, Condition(), len(data)).put(memoryview(data))
        return path

    def delete(self, name):
        self._store.delete(f"{self.url}/{name}")

    def close(self):
        for name, stat in self._store.list(self.url, "", None).entries:
            if not stat.is_dir:
                self.delete(name)


class SpyPlugin(MemoryPlugin):
    def __init__(self, scheme, options):
        self._store = MemoryPlugin(scheme, options)

    def stat(self, path):
        _note("stat", path)
        return self._store.stat(path)

    def read(self, path, offset, length, version):
        spy = _note("read", path)
        spy.reads.append((path, offset, length))
        return spy.wrap_download(self._store.read(path, offset, length, version))

    def write(self, path, condition, size):
        _note("write", path)
        return self._store.write(path, condition, size)

    def list(self, path, prefix, token):
        _note("list", path)
        return self._store.list(path, prefix, token)

    def delete(self, path):
        _note("delete", path)
        self._store.delete(path)


def _note(operation, path):
    spy = _spies[path.split("/")[2]]
    spy.requests.append((operation, path))
    spy.before(operation, path)
    return spy


register("spy", SpyPlugin)
