"""Backends other than HTTP, played by a bucket store that has fsspec's habits."""

import importlib
import multiprocessing
import threading
import time
import zipfile
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem

import tffs
from tests.support.filesystems import noise
from tffs.core.store import RetryPolicy
from tffs_fsspec import FsspecPlugin
from tffs_fsspec.common import versions
from tffs_fsspec.generic import checks

DATA = noise(50_000)
fsspec_registry = importlib.import_module("fsspec.registry")


class Shelf(fsspec.AbstractFileSystem):
    """`info` comes from a listing that is cached for ever, as in many real backends."""

    protocol = "shelf"
    state = None

    def ls(self, path, detail=True, **arguments):
        self.state.before(self)
        if path not in self.dircache:
            self.dircache[path] = _listing(self.state, path)
        return self.dircache[path]

    def cat_file(self, path, start=None, end=None, **arguments):
        self.state.reads += 1
        self.state.during_read()
        return self.state.files[path][slice(start, end) if self.state.ranges else slice(None)]


class AsyncShelf(AsyncFileSystem):
    protocol = "shelf"

    async def _ls(self, path, detail=True, **arguments):
        return _listing(Shelf.state, path)

    async def _info(self, path, **arguments):
        return _listing(Shelf.state, path)[0]

    async def _cat_file(self, path, version_id=None, start=None, end=None, **arguments):
        return Shelf.state.files[path][start:end]


class FileShelf(Shelf):
    """Has only a file class, which fsspec's own `cat_file` opens."""

    cat_file = fsspec.AbstractFileSystem.cat_file

    def _open(self, path, mode="rb", **ignored):
        return ShelfFile(self, path, mode)


class ShelfFile(fsspec.spec.AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.state.fetched.append(end - start)
        return Shelf.cat_file(self.fs, self.path, start, end)


def _listing(state, path):
    found = {} if path else {"b": {"name": "b", "type": "directory", "size": 0}}
    for name, data in state.files.items():
        child, slash, _ = name.removeprefix(f"{path}/").partition("/")
        if name == path or (name.startswith(f"{path}/") and not slash):
            found[name] = {"name": name, "type": "file", **state.describe(data)}
        elif name.startswith(f"{path}/"):
            found[child] = {"name": f"{path}/{child}", "type": "directory", "size": 0}
    if not found:
        raise FileNotFoundError(path)
    return list(found.values())


@pytest.fixture
def shelf(monkeypatch):
    state = SimpleNamespace(
        files={"b/f": DATA, "b/d/g": b"g"},
        describe=lambda data: {"size": len(data), "etag": f"e{hash(data)}"},
        ranges=True,
        reads=0,
        fetched=[],
        before=lambda backend: None,
        during_read=lambda: None,
    )
    monkeypatch.setattr(Shelf, "state", state)
    monkeypatch.setitem(fsspec_registry._registry, "shelf", Shelf)
    return state


@pytest.fixture
def fs(make_fs, shelf):
    return make_fs(block_size=4096)


def test_reads_are_cached(fs, shelf):
    assert fs.read_bytes("shelf://b/f", 5000, 10) == DATA[5000:5010]
    assert fs.read_bytes("shelf://b/f", 5010, 10) == DATA[5010:5020]
    assert shelf.reads == 1
    assert fs.read_bytes("shelf://b/f") == DATA


def test_directories_work(fs, tmp_path):
    assert fs.listdir("shelf://b") == ["d", "f"]
    assert fs.glob("shelf://b/**/g") == ["shelf://b/d/g"]
    fs.copy("shelf://b", tmp_path / "b")
    assert (tmp_path / "b/d/g").read_bytes() == b"g"
    for call, path, kind in [
        (fs.read_bytes, "shelf://b/d", IsADirectoryError),
        (fs.read_bytes, "shelf://b/absent", FileNotFoundError),
        (fs.listdir, "shelf://b/absent", FileNotFoundError),
        (fs.listdir, "shelf://b/f", NotADirectoryError),
    ]:
        with pytest.raises(kind, match=path):
            call(path)


@pytest.mark.parametrize("sizes", [True, False])
def test_the_backends_own_cache_hides_no_change(fs, shelf, clock, sizes):
    shelf.describe = lambda data: {"size": len(data) if sizes else None}
    assert fs.read_bytes("shelf://b/d/g") == b"g"
    assert fs.listdir("shelf://b/d") == ["g"]
    shelf.files.update({"b/d/g": b"G", "b/d/h": b"h"})
    clock.tick(6)
    assert fs.read_bytes("shelf://b/d/g") == b"G"
    assert fs.listdir("shelf://b/d") == ["g", "h"]


def test_a_change_during_a_read_is_not_cached_as_the_old_version(fs, shelf):
    with fs.open("shelf://b/f", "rb") as file:
        assert file.read(1) == DATA[:1]
        shelf.during_read = lambda: shelf.files.update({"b/f": noise(len(DATA), seed=1)})
        file.seek(40_000)
        with pytest.raises(tffs.FileChangedError):
            file.read(1)


def test_the_default_cat_file_costs_only_its_range_and_one_check(fs, shelf, monkeypatch):
    monkeypatch.setitem(fsspec_registry._registry, "shelf", FileShelf)
    calls = []
    with fs.open("shelf://b/f", "rb") as file:
        shelf.before = calls.append
        for offset in (40_000, 30_000, 20_000):
            file.seek(offset)
            assert file.read(5) == DATA[offset : offset + 5]
    assert (shelf.fetched, len(calls)) == ([4096] * 4, 3)
    shelf.files["b/f"] = DATA * 2
    fs.invalidate()
    assert fs.read_bytes("shelf://b/f") == DATA * 2


@pytest.mark.parametrize("changes", [False, True])
def test_parallel_reads_share_a_check_that_follows_them_all(make_fs, shelf, monkeypatch, changes):
    monkeypatch.setattr(checks, "_GATHER_SECONDS", 60)
    fs, data, calls = make_fs(memory_cache_size=0), noise(8 << 20), []
    shelf.files["b/f"] = data
    fs.stat("shelf://b/f")
    together = threading.Barrier(8)

    def change_once():
        if together.wait(30) == 0 and changes:
            shelf.files["b/f"] = data[::-1]
            shelf.during_read = lambda: None

    shelf.before, shelf.during_read = calls.append, change_once
    assert fs.read_bytes("shelf://b/f") == (data[::-1] if changes else data)
    assert changes or len(calls) < 4


def test_a_range_that_a_shorter_version_refuses_is_a_change(fs, shelf):
    def refuse_once():
        shelf.files["b/f"], shelf.during_read = b"short", lambda: None
        raise ValueError("Range not satisfiable")

    fs.stat("shelf://b/f")
    shelf.during_read = refuse_once
    assert fs.read_bytes("shelf://b/f") == b"short"


def test_a_backend_that_ignores_ranges_is_read_once(fs, shelf):
    shelf.ranges = False
    for offset in (30_000, 10, 45_000):
        assert fs.read_bytes("shelf://b/f", offset, 5) == DATA[offset : offset + 5]
    assert shelf.reads == 1


@pytest.mark.parametrize(
    ("moment", "seconds"),
    [
        (1704067200.5, 1704067200.5),
        ("2024-01-01T00:00:00Z", 1704067200),
        ("20240101000000", 1704067200),
    ],
)
def test_times_come_in_many_forms(fs, shelf, moment, seconds):
    shelf.describe = lambda data: {"size": len(data), "mtime": moment}
    assert fs.stat("shelf://b/f").mtime_ns == int(seconds * 1000) * 10**6


class Denied(Exception):
    response = SimpleNamespace(status_code=403)


def test_a_denial_that_a_backend_calls_missing_is_a_denial(fs, shelf):
    def deny(backend):
        raise FileNotFoundError from Denied()

    shelf.before = deny
    with pytest.raises(PermissionError, match="shelf://b/f"):
        fs.exists("shelf://b/f")


def test_a_lost_connection_is_retried_on_a_new_instance(fs, shelf):
    seen = []

    def drop_the_first(backend):
        seen.append(backend)
        if backend is seen[0]:
            raise ConnectionResetError

    shelf.before = drop_the_first
    assert fs.read_bytes("shelf://b/d/g") == b"g"
    assert fs.metrics()["retries"] == 1


def test_a_hung_backend_is_given_up(make_fs, shelf):
    released = threading.Event()
    shelf.before = lambda backend: released.wait()
    with pytest.raises(TimeoutError, match="shelf://b/f"):
        make_fs(retry=RetryPolicy(tries=1, first_timeout=0.02)).stat("shelf://b/f")
    released.set()


def test_no_instance_is_used_by_two_threads_at_once(fs, shelf):
    busy, clashes = set(), []

    def occupy(backend):
        clashes.append(id(backend) in busy)
        busy.add(id(backend))
        time.sleep(0.001)
        busy.discard(id(backend))

    shelf.before = occupy
    shelf.files.update({f"b/{number}": b"%d" % number for number in range(20)})
    read = fs.read_many([f"shelf://b/{number}" for number in range(20)])
    assert [int(data) for data in read] == list(range(20))
    assert not any(clashes)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_an_asynchronous_backend_works_in_a_forked_child(fs, monkeypatch):
    monkeypatch.setitem(fsspec_registry._registry, "shelf", AsyncShelf)
    assert fs.read_bytes("shelf://b/f", 0, 5) == DATA[:5]

    def read():
        assert fs.read_bytes("shelf://b/f") == DATA

    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_real_backend_takes_its_options(make_fs, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("d/f", DATA)
    fs = make_fs(options={"zip": {"fo": str(tmp_path / "a.zip")}})
    assert fs.listdir("zip://d") == ["f"]
    assert fs.read_bytes("zip://d/f", 7) == DATA[7:]


def test_a_missing_package_is_named(fs, monkeypatch):
    entry = {"class": "not_installed.FileSystem", "err": "Install the package not-installed"}
    monkeypatch.setitem(fsspec_registry.known_implementations, "far", entry)
    with pytest.raises(tffs.UnsupportedError, match=r"not-installed.*far://b/f"):
        fs.exists("far://b/f")


def test_tffs_is_never_served_back_to_itself(monkeypatch):
    assert not FsspecPlugin.serves("tffs")
    monkeypatch.setitem(fsspec_registry._registry, "shelf", fsspec.get_filesystem_class("tffs"))
    assert not FsspecPlugin.serves("shelf")


def test_a_change_within_the_second_of_a_write_shows_within_the_ttl(fs, shelf, clock, monkeypatch):
    now = SimpleNamespace(time_ns=lambda: 1_700_000_000_500_000_000)
    monkeypatch.setattr(versions, "time", now)
    shelf.describe = lambda data: {"size": len(data), "mtime": 1_700_000_000}
    assert fs.read_bytes("shelf://b/d/g") == b"g"
    shelf.files["b/d/g"], now.time_ns = b"h", lambda: 1_700_000_006_000_000_000
    for _ in range(2):
        clock.tick(6)
        assert fs.read_bytes("shelf://b/d/g") == b"h"
    assert shelf.reads == 2
