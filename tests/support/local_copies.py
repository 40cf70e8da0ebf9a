"""A small model in the spy store, and FileSystems that share a cache for its copies."""

import itertools
import multiprocessing
import os
from pathlib import Path

import pytest

from tests.support.filesystems import noise
from tests.support.waiting import Child, until

SIZE = 100_000
MODEL = {"config.json": b"{}", "empty": b"", "sub/vocab.txt": b"a b", "weights.bin": noise(SIZE)}
Event = multiprocessing.get_context("fork").Event


@pytest.fixture
def process(make_fs, tmp_path):
    """Makes FileSystems with one cache, which has room for 2 files of SIZE and some small ones."""
    ticks = itertools.count(1_700_000_000 * 10**9, 1000)

    def start(size=2.8 * SIZE):
        fs = make_fs(disk_cache_dir=tmp_path / "cache", disk_cache_size=size, memory_cache_size=0)
        fs._core.disk.clock = ticks.__next__
        return fs

    return start


@pytest.fixture
def model(spy):
    for name, data in MODEL.items():
        spy.put(f"model/{name}", data)
    return f"{spy.url}/model"


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def fetched(spy):
    names = sorted(path.rpartition("/")[2] for path, _, _ in spy.reads)
    spy.reads.clear()
    return names


def released(fs, path):
    fs.release_path(local := fs.cached_path(path))
    return Path(local)


def survives_clear(fs, local):
    fs._core.disk.clear()
    return os.path.exists(local)


@pytest.fixture
def stalled(process, spy, model):
    """Another process, which has the small files and is stuck in the large one until `.go_on`."""
    fs, is_stuck, go_on = process(), Event(), multiprocessing.get_context("fork").Semaphore(0)

    def stall(operation, path):
        if operation == "read" and path.endswith("weights.bin"):
            until(lambda: len(list(Path(fs._core.disk.root).glob("copies/*/model/**/*.*"))) == 2)
            is_stuck.set()
            go_on.acquire()

    child = Child(lambda: (setattr(spy, "before", stall), contents(fs.cached_path(model)))[1])
    assert is_stuck.wait(30)
    child.go_on = go_on.release
    return child
