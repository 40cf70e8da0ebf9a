"""How well a Loader mixes, and what it fetches for that."""

import gzip
from itertools import islice
from statistics import mean

import numpy
import pytest

from tests.support.filesystems import noise
from tests.support.shards import tar_of, tfrecord_of
from tffs.datasets import IndexedDataset, Loader, TokenDataset, ordering, planning
from tffs.datasets.planning import Draw, Plan, Stretch
from tffs.datasets.sources import Source


class MadeUp(Source):
    """40 shards that exist only as numbers."""

    def __init__(self, count, size, is_sequential=False):
        super().__init__(None, [count] * 40, "", is_sequential)
        self.size = size

    def sizes(self, starts, stops):
        return (stops - starts) * self.size

    def prepare(self, segment, numbers, allocate):
        raise NotImplementedError


def windows_of(source, world_size=1):
    plan = Plan([Draw(source, len(source))], 0, 0, [Stretch(world_size, 0)])
    return list(islice(plan.windows(0, 0), 3))


def fetched(spy):
    """The requests and bytes since the last call."""
    lengths = [length for _, _, length in spy.reads]
    spy.reads.clear()
    return len(lengths), sum(lengths)


@pytest.mark.parametrize("size", [100, 4096, 110_000, 250_000])
@pytest.mark.parametrize(("count", "world_size"), [(16, 1), (64, 4), (1000, 8), (50_000, 8)])
def test_batches_hold_28_classes_and_runs_8_samples_at_any_size(count, world_size, size):
    windows = windows_of(MadeUp(count, size), world_size)
    classes = numpy.concatenate([window.number // count for window in windows])
    batches = classes[: len(classes) // 64 * 64].reshape(-1, 64)
    assert mean(len(set(batch)) for batch in batches.tolist()) >= 28
    assert len(classes) / sum(len(set(window.run.tolist())) for window in windows) >= 7.9


@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("size", [110_000, 30_000_000])
def test_a_window_fits_in_memory_whatever_the_samples_and_shards(size, is_sequential):
    for window in windows_of(MadeUp(10_000, size, is_sequential)):
        assert len(window.number) * size <= ordering.WINDOW + max(size, 4 << 20)
        assert len(set(window.number // 10_000)) >= min(len(window.number) - 1, 14)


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
    monkeypatch.setattr(planning, "WINDOW", 200 * 4096)
    dataset = TokenDataset(spy.put("a.bin", bytes(4096 * 2000)), length=2048, dtype="uint16")
    loader = Loader(dataset, batch_size=10, shuffle=True)
    for _ in islice(loader, 150):
        pass
    assert fetched(spy)[1] <= 4096 * (1500 + 2 * 200)
    for rank in range(world_size):
        resumed = Loader(dataset, batch_size=10, shuffle=True, rank=rank, world_size=world_size)
        resumed.load_state_dict(loader.state_dict())
        list(resumed)
    assert 4096 * 500 <= fetched(spy)[1] <= 4096 * 600


def test_compressed_shards_that_span_many_windows_are_fetched_once(spy, monkeypatch):
    monkeypatch.setattr(planning, "WINDOW", 100 * 4096)
    monkeypatch.setattr(ordering, "_LARGEST_RUN", 5 * 4096)
    records = [noise(50, n) for n in range(2000)]
    for shard in range(25):
        spy.put(f"{shard}.gz", gzip.compress(tfrecord_of(records[shard::25])))
    dataset = IndexedDataset(f"{spy.url}/*")
    once = fetched(spy)
    batches = Loader(dataset, batch_size=64, shuffle=True)
    assert sorted(record for batch in batches for record in batch) == sorted(records)
    assert fetched(spy) == once
