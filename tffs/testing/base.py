"""The fixtures that all cases share."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import pytest

from tffs.core import FileSystem, components_of
from tffs.core.store import Location, Request, join
from tffs.plugin import Condition, Page, Plugin, Stat

Result = TypeVar("Result")

BLOCK = 4096

_SETTINGS: dict[str, dict[str, Any]] = {
    # Stats never expire, so that a change which fails to reach the caches shows.
    "cached": {"memory_cache_size": 64 * BLOCK, "stat_ttl": math.inf},
    "uncached": {"memory_cache_size": 0, "stat_ttl": 0},
}

_MADE = pytest.StashKey[list[tuple[object, FileSystem]]]()
Listing = Callable[[str, str, str | None], Page]


def noise(size: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size)


@contextlib.contextmanager
def fails(kind: type[OSError] | tuple[type[OSError], ...], *names: str) -> Iterator[None]:
    """Expect an error of `kind` that names one of `names`."""
    with pytest.raises(kind) as caught:
        yield
    shown = f"{caught.value} {caught.value.filename}"
    assert any(name in shown for name in names), f"The error does not name its path: {shown}"


class Ground:
    """The test's directory, reached through the plugin alone."""

    def __init__(self, location: Location) -> None:
        self.plugin: Plugin = location.store.plugin
        self._requests = location.store.requests
        self.top = location.path

    def call(self, operation: Callable[..., Result], *args: object) -> Result:
        """Repeats the call after a transient error, as the core does."""
        return self._requests.send(Request("stat", self.top), operation, *args)

    def __truediv__(self, name: str) -> str:
        return join(self.top, name)

    def put(self, name: str, data: bytes, condition: Condition | None = None) -> Stat:
        upload = self.call(self.plugin.write, self / name, condition or Condition(), len(data))
        try:
            return self.call(upload.put, memoryview(data))
        except BaseException:
            upload.abort()
            raise

    def stat(self, name: str) -> Stat:
        return self.call(self.plugin.stat, self / name)

    def read(
        self, name: str, offset: int = 0, length: int = 1 << 30, version: str | None = None
    ) -> tuple[Stat, bytes]:
        download = self.call(self.plugin.read, self / name, offset, length, version)
        try:
            data, buffer = bytearray(), memoryview(bytearray(BLOCK + 1))
            while count := download.readinto(buffer):
                data += buffer[:count]
                assert len(data) <= length, "The download goes on past its range"
            return download.stat, bytes(data)
        finally:
            download.close()

    def entries(
        self, name: str, prefix: str = "", operation: Listing | None = None
    ) -> list[tuple[str, Stat]]:
        found: list[tuple[str, Stat]] = []
        tokens: list[str | None] = [None]
        while True:
            page = self.call(operation or self.plugin.list, self / name, prefix, tokens[-1])
            found += page.entries
            if page.next_token is None:
                return sorted(found, key=lambda entry: (entry[0], entry[1].is_dir))
            assert page.next_token not in tokens, "The listing repeats a page"
            tokens.append(page.next_token)

    def contents(self, name: str = "") -> dict[str, bytes | None]:
        """Each file's bytes by relative name, and None for each empty directory."""
        found: dict[str, bytes | None] = {}
        for child, stat in self.entries(name):
            if stat.is_dir:
                found |= self.contents(f"{name}{child}/") or {f"{name}{child}/": None}
            else:
                found[name + child] = self.read(name + child)[1]
        return found

    def fill(self, contents: Mapping[str, bytes | None]) -> None:
        for name, data in contents.items():
            if data is None:
                self.call(self.plugin.make_directory, self / name.removesuffix("/"))
            else:
                self.put(name, data)


class Fixtures:
    @pytest.fixture
    def root(self) -> str:
        """The URL of a directory that is empty or missing, and new for each test."""
        raise NotImplementedError(f"{type(self).__name__} must define the fixture `root`")

    @pytest.fixture
    def options(self) -> Mapping[str, Mapping[str, Any]]:
        """The `options` of the FileSystem."""
        return {}

    @pytest.fixture
    def _ground(self, request: pytest.FixtureRequest, root: str, options: Any) -> Ground:
        location = components_of(_filesystem(request, "uncached", options)).locate(root)
        location.store.make_directory(location.path)
        return Ground(location)

    @pytest.fixture(params=list(_SETTINGS))
    def _fs(self, request: pytest.FixtureRequest, options: Any) -> FileSystem:
        filesystem = _filesystem(request, request.param, options)
        filesystem.invalidate()
        return filesystem


def _filesystem(request: pytest.FixtureRequest, kind: str, options: Any) -> FileSystem:
    """The tests of a class share their FileSystems, because a backend can be slow to start."""
    test_class = request.node.getparent(pytest.Class)
    made: list[tuple[object, FileSystem]] = test_class.stash.setdefault(_MADE, [])
    for key, filesystem in made:
        if key == (kind, options):
            return filesystem
    filesystem = FileSystem(
        block_size=BLOCK,
        max_block_age=None,
        disk_cache_dir=None,
        shared_cache=None,
        options=options,
        **_SETTINGS[kind],
    )
    made.append(((kind, options), filesystem))
    test_class.addfinalizer(made.clear)
    test_class.addfinalizer(filesystem.close)
    return filesystem
