"""How well a Loader mixes, and what it fetches for that."""

import gzip
from itertools import islice
from statistics import mean

import pytest

from tests.support.filesystems import noise
from tests.support.shards import tar_of, tfrecord_of
from tffs.datasets import IndexedDataset, Loader, TokenDataset
from tffs.datasets.order import plan, windows


def fetched(spy):
    """The requests and bytes since the last call."""
    lengths = [length for _, _, length in spy.reads]
    spy.reads.clear()
    return len(lengths), sum(lengths)


def test_all_ranks_together_fetch_the_data_once_in_large_requests(spy):
    size = 0
    for label in range(40):
        shard = tar_of([(f"{label}/{n}.x", bytes(600)) for n in range(50)])
        size += len(shard)
        spy.put(f"{label}.tar", shard)
    dataset = IndexedDataset(f"{spy.url}/*")
    fetched(spy)
    loaders = [Loader(dataset, batch_size=64, shuffle=True, rank=n, world_size=3) for n in range(3)]
    batches = [batch for loader in loaders for batch in loader if len(batch) == 64]
    assert mean(len({each["__key__"].split("/")[0] for each in batch}) for batch in batches) >= 28
    requests, length = fetched(spy)
    assert requests <= 2000 / 8 and length <= size


def test_token_windows_fetch_exactly_their_bytes(spy):
    for number in range(3):
        spy.put(f"{number}.bin", bytes(4096 * 500))
    dataset = TokenDataset(f"{spy.url}/*", length=2048, dtype="uint16")
    fetched(spy)
    for rank in range(4):
        list(Loader(dataset, batch_size=8, shuffle=True, rank=rank, world_size=4))
    requests, length = fetched(spy)
    assert requests <= 1500 / 8 and length == 4096 * 1500


@pytest.mark.parametrize("world_size", [1, 2])
def test_resuming_fetches_only_what_is_left_and_the_open_runs(spy, monkeypatch, world_size):
    monkeypatch.setattr(plan, "WINDOW", 200 * 4096)
    dataset = TokenDataset(spy.put("a.bin", bytes(4096 * 2000)), length=2048, dtype="uint16")
    loader = Loader(dataset, batch_size=10, shuffle=True)
    for _ in islice(loader, 150):
        pass
    assert fetched(spy)[1] <= 4096 * (1500 + 2 * 200)
    for rank in range(world_size):
        resumed = Loader(dataset, batch_size=10, shuffle=True, rank=rank, world_size=world_size)
        resumed.load_state_dict(loader.state_dict())
        dataset._source.files.core.invalidate_all()  # As in a new process.
        list(resumed)
    assert 4096 * 500 <= fetched(spy)[1] <= 4096 * 600


def test_compressed_shards_that_span_many_windows_are_fetched_once(spy, monkeypatch):
    monkeypatch.setattr(plan, "WINDOW", 100 * 4096)
    monkeypatch.setattr(windows, "_LARGEST_RUN", 5 * 4096)
    records = [noise(50, n) for n in range(2000)]
    for shard in range(25):
        spy.put(f"{shard}.gz", gzip.compress(tfrecord_of(records[shard::25])))
    dataset = IndexedDataset(f"{spy.url}/*")
    once = fetched(spy)
    batches = Loader(dataset, batch_size=64, shuffle=True)
    assert sorted(record for batch in batches for record in batch) == sorted(records)
    assert fetched(spy) == once
