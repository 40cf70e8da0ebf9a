"""A Loader's stats say how long its loop waited, for what, and where the bytes came from."""

import gzip
from types import SimpleNamespace

import pytest

from tffs.datasets import IndexedDataset, Loader
from tffs.datasets.loader import stats
from tffs.datasets.sources import prefetch

LINES = b"".join(b"%d\n" % n for n in range(10))


def test_the_wait_is_split_by_its_cause_and_leaves_out_the_loops_own_time(spy, monkeypatch):
    now = [0]

    def taking(seconds, function):
        def call(*arguments):
            now[0] += seconds
            return function(*arguments)

        return call

    monkeypatch.setattr(stats, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(prefetch, "_by_run", taking(100, prefetch._by_run))
    loader = Loader(IndexedDataset(spy.put("a", LINES)), batch_size=4, transform=taking(1, int))
    for _ in loader:
        now[0] += 1000
    expected = {"samples": 10, "wait_seconds": 110, "fetch_seconds": 100, "transform_seconds": 10}
    assert expected.items() <= loader.stats().items()


@pytest.mark.parametrize("data", [LINES, gzip.compress(LINES)], ids=["plain", "gzip"])
def test_bytes_are_counted_by_source_for_one_loader_alone(spy, make_fs, tmp_path, data):
    def served():
        return {name: count for name, count in loader.stats().items() if "bytes_" in name and count}

    fs = make_fs()
    dataset = IndexedDataset(path := spy.put("a", data), fs=fs)
    fs.invalidate(path)
    before, size = fs.metrics()["bytes_served"], len(data)
    for _ in (loader := Loader(dataset, batch_size=4)):
        fs.read_bytes(spy.put("other", b"x"))
    assert served() == {"bytes_served": size, "bytes_served_store": size}
    assert fs.metrics()["bytes_served"] == before + size + 3
    list(loader)
    assert served()["bytes_served_memory"] == size

    (tmp_path / "a").write_bytes(data)
    list(loader := Loader(IndexedDataset(tmp_path / "a"), batch_size=4))
    assert served() == {"bytes_served": size, "bytes_served_local": size}
