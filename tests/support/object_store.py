"""A store in memory with S3's shape: pages, flat listings, batch deletes and parallel parts.

It holds thousands of keys at no cost, which moto does not, and a test can step in before a request.
"""

import bisect
import io
import threading
import uuid
from collections import Counter

import pytest

from tffs.plugin import (
    DIRECTORY,
    Download,
    Page,
    Plugin,
    Stat,
    Upload,
    as_directory,
    path_error,
    register,
)

_stores = {}


class ObjectStore:
    def __init__(self):
        self.url = f"objects://{uuid.uuid4().hex}"
        self.part_size = 1 << 20
        self.log = []  # (operation, path)
        self.before = lambda operation, path: None
        self.keys = []  # Sorted.
        self.objects = {}
        self.lock = threading.RLock()

    def put(self, name, data=b""):
        return self.store(f"{self.url}/{name}", data)

    def get(self, name):
        return self.objects[f"{self.url}/{name}"][0]

    def names(self):
        return [key.removeprefix(self.url + "/") for key in self.keys]

    def counts(self):
        return Counter(operation for operation, _ in self.log)

    def store(self, path, data):
        stat = Stat(len(data), 0, is_dir=False, version=uuid.uuid4().hex)
        with self.lock:
            if path not in self.objects:
                bisect.insort(self.keys, path)
            self.objects[path] = (data, stat)
        return stat

    def delete(self, path):
        with self.lock:
            if self.objects.pop(path, None):
                del self.keys[bisect.bisect_left(self.keys, path)]

    def first_from(self, start):
        """The first key that is not less than `start`, or ""."""
        index = bisect.bisect_left(self.keys, start)
        return "".join(self.keys[index : index + 1])


def _request(operation, path):
    store = _stores[path.split("/")[2]]
    store.log.append((operation, path))
    store.before(operation, path)
    return store


class _ObjectPlugin(Plugin):
    contract_version = 1

    def stat(self, path):
        store = _request("stat", path)
        if path in store.objects and not path.endswith("/"):
            return store.objects[path][1]
        if store.first_from(as_directory(path)).startswith(as_directory(path)):
            return DIRECTORY
        raise path_error(FileNotFoundError, path)

    def read(self, path, offset, length, version):
        found = _request("read", path).objects.get(path)
        if found is None:
            raise path_error(FileNotFoundError, path)
        return Download(found[1], io.BytesIO(found[0][offset : offset + length]))

    def write(self, path, condition, size):
        return _ObjectUpload(path, condition)

    def list(self, path, prefix, token):
        return _page(_request("list", path), as_directory(path), prefix, token, flat=False)

    def list_tree(self, path, prefix, token):
        return _page(_request("list_tree", path), as_directory(path), prefix, token, flat=True)

    def delete(self, path):
        _request("delete", path).delete(path)

    def delete_many(self, paths):
        store = _request("delete_many", paths[0])
        for path in paths:
            store.delete(path)


def _page(store, inside, prefix, token, *, flat):
    entries = []
    start = token or inside + prefix
    with store.lock:
        while (key := store.first_from(start)).startswith(inside + prefix):
            if len(entries) == 1000:
                return Page(entries, start)
            name, start = key.removeprefix(inside), key + "\0"
            if not flat and "/" in name:
                name = name.partition("/")[0] + "/"
                start = inside + name + "\U0010ffff"
            if name:
                stat = store.objects[key][1]
                if name.endswith("/"):
                    stat = Stat(stat.size, 0, is_dir=True, version="") if flat else DIRECTORY
                entries.append((name.removesuffix("/"), stat))
    return Page(entries)


class _ObjectUpload(Upload):
    parallel = True

    def __init__(self, path, condition):
        self._path = path
        self._condition = condition
        self._parts = {}

    def part_size(self, index):
        return _stores[self._path.split("/")[2]].part_size

    def write(self, index, data):
        _request("part", self._path)
        self._parts[index] = bytes(data)

    def put(self, data):
        return self._publish("put", bytes(data))

    def commit(self):
        return self._publish("commit", b"".join(self._parts[i] for i in range(len(self._parts))))

    def abort(self):
        if self._path.split("/")[2] in _stores:
            _request("abort", self._path)

    def _publish(self, operation, data):
        store = _request(operation, self._path)
        with store.lock:
            self._condition.check(self._path, store.objects.get(self._path, (None, None))[1])
            return store.store(self._path, data)


register("objects", _ObjectPlugin)


@pytest.fixture
def objects():
    store = ObjectStore()
    name = store.url.removeprefix("objects://")
    _stores[name] = store
    yield store
    del _stores[name]
