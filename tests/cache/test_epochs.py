"""What a Loader's later epochs fetch, with each cache."""

import gzip

import pytest

from tests.support.filesystems import noise
from tests.support.shards import tar_of
from tffs.datasets import IndexedDataset, Loader, TokenDataset


def fetched_by_epoch(fs, dataset, epochs):
    loader, counts = Loader(dataset, batch_size=50, shuffle=True), []
    for _ in range(epochs):
        before = fs.metrics()["bytes_fetched"]
        list(loader)
        counts.append(fs.metrics()["bytes_fetched"] - before)
    return counts


def test_a_disk_of_half_the_dataset_serves_nearly_half(make_fs, spy, tmp_path):
    size = 6_000_000  # A run is 10 samples, or 5 blocks, so runs share both blocks and entries.
    fs = make_fs(
        disk_cache_dir=tmp_path,
        disk_cache_size=size // 2,
        memory_cache_size=0,
        block_size=8000,
        max_connections=2,
    )
    dataset = TokenDataset(spy.put("a.bin", bytes(size)), length=2000, dtype="uint16", fs=fs)
    first, *later = fetched_by_epoch(fs, dataset, 3)
    assert first <= 1.15 * size and max(later) <= 0.56 * size
    assert fs.metrics()["bytes_served_disk"] >= 2 * 0.44 * size


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_memory_that_holds_the_dataset_serves_all_of_it(make_fs, spy, pack):
    fs, samples = make_fs(), {f"{n}": noise(3000, n) for n in range(200)}
    shard = pack(tar_of([(f"{key}.x", data) for key, data in samples.items()]))
    dataset = IndexedDataset(spy.put("a.tar", shard), fs=fs)
    assert fetched_by_epoch(fs, dataset, 3)[1:] == [0, 0]
    batches = Loader(dataset, batch_size=50, shuffle=True)
    assert {each["__key__"]: each["x"] for batch in batches for each in batch} == samples
