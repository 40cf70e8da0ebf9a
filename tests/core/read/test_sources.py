"""`metrics()` says where each byte that was served came from."""

import pytest

from tests.support.filesystems import noise
from tffs.core.runtime import Served

DATA = noise(100_000)


def whole(fs, path):
    return fs.read_bytes(path)


def streamed(fs, path):
    with fs.open(path, "rb") as file:
        return b"".join(iter(lambda: file.read(3000), b""))


def in_bulk(fs, path, tasks=None):
    data = memoryview(bytearray(len(DATA)))
    with fs._core.snapshots.pin(fs._core.locate(path), [], tasks=tasks) as snapshot:
        for piece in (0, data[:8192]), (8192, data[8192:]):
            snapshot.read_into([piece], bulk="samples")
    return data


def sources(read, fs, path):
    before = fs.metrics()
    assert read(fs, path) == DATA
    grown = {name: count - before[name] for name, count in fs.metrics().items()}
    assert grown["bytes_served"] == len(DATA)
    return {name[13:] for name, count in grown.items() if count and "served_" in name}


@pytest.mark.parametrize("read", [whole, streamed, in_bulk])
def test_each_byte_counts_once_for_where_it_came_from(make_fs, spy, tmp_path, read):
    path = spy.put("f", DATA)
    for first in "store", "disk":
        fs = make_fs(block_size=8192, disk_cache_dir=tmp_path / "tier")
        assert sources(read, fs, path) == {first}
        assert sources(read, fs, path) == {"memory"}
    assert sources(read, make_fs(block_size=8192), path) == {"store"}
    (tmp_path / "local").write_bytes(DATA)
    assert sources(read, fs, tmp_path / "local") == {"local"}


@pytest.mark.parametrize("read", [whole, streamed, in_bulk])
def test_what_was_prefetched_comes_from_the_cache(make_fs, spy, read):
    fs, path = make_fs(block_size=8192), spy.put("f", DATA)
    fs.prefetch(path)
    assert sources(read, fs, path) == {"memory"}


def test_a_group_can_keep_a_tally_of_its_own(make_fs, spy):
    fs = make_fs()
    with fs._core.tasks.child() as tasks:
        tasks.served = Served(tasks.served)
        in_bulk(fs, spy.put("own", DATA), tasks)
    whole(fs, spy.put("other", DATA))
    assert tasks.served.as_dict()["bytes_served_store"] == len(DATA)
    assert fs.metrics()["bytes_served_store"] == 2 * len(DATA)
