"""select, slices, split and +: their samples, and what they fetch."""

import gzip
import json
import random
import tracemalloc
from itertools import chain, islice

import numpy as np
import pytest

from tests.support.filesystems import noise
from tffs.datasets import FileDataset, IndexedDataset, Loader, Mixture, TokenDataset
from tffs.datasets.order import plan, windows


def lines(put, name, first, counts, pack=bytes):
    """Files whose lines are the numbers from `first` on."""
    for file, count in enumerate(counts):
        put(f"{name}{file:02}", pack(b"".join(b"%d\n" % (first + n) for n in range(count))))
        first += count


def epoch(dataset, world_size=1, **options):
    loaders = [
        Loader(dataset, batch_size=50, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    return [sample for batch in chain(*loaders) for sample in batch]


def cost(spy, dataset, **options):
    """An epoch's requests and bytes."""
    spy.reads.clear()
    assert len(epoch(dataset, **options)) == len(dataset)
    return len(spy.reads), sum(length for _, _, length in spy.reads)


@pytest.fixture
def hundred(put, tmp_path):
    lines(put, "a", 0, [30, 0, 70])
    return IndexedDataset(tmp_path / "a*")


def test_parts_of_parts_have_the_samples_that_lists_would(put, tmp_path, hundred):
    lines(put, "z", 100, [9, 20], gzip.compress)
    lines(put, "f", 200, [1, 1, 1])
    pool = [hundred, IndexedDataset(tmp_path / "z*"), FileDataset(tmp_path / "f*")]
    pool = [(dataset, list(dataset)) for dataset in pool]
    pool.append((hundred[:0] + range(2), [0, 1]))
    draw = random.Random(0)
    for step in range(60):
        (dataset, model), (other, more) = draw.choices(pool, k=2)
        count = len(model)
        if step % 4 == 0:
            dataset, model = dataset + other, model + more
        elif step % 4 == 1:
            where = slice(*draw.choice([(3, -2), (None, None, -1), (1, 500, 3), (4, 2)]))
            dataset, model = dataset[where], model[where]
        elif step % 4 == 2:
            indices = [draw.randrange(-count, count) for _ in range(count)]
            dataset, model = dataset.select(iter(indices)), [model[n] for n in indices]
        else:
            kept = (hundred[:0] + range(count)).split(0.3, seed=step)[0]
            dataset, model = dataset.split(0.3, seed=step)[0], [model[n] for n in kept]
        assert list(dataset) == epoch(dataset) == dataset.__getitems__(range(len(model))) == model
        assert sorted(epoch(dataset, shuffle=True), key=repr) == sorted(model, key=repr)
        if len(model) > 1:
            assert dataset[-1] == model[-1]
            pool.append((dataset, model))


def test_a_split_is_the_same_in_every_release(hundred):
    rest, part = hundred.split(0.05)
    assert list(map(int, part)) == [6, 31, 51, 77, 88] and len(rest) == 95
    assert [len(hundred.split(fraction)[1]) for fraction in (1e-9, 0.126, 0.9999)] == [1, 13, 99]


def test_a_split_of_100_million_samples_takes_little_memory(tmp_path):
    with open(tmp_path / "a.bin", "wb") as file:
        file.truncate(10**8)
    dataset = TokenDataset(tmp_path / "a.bin", length=1, dtype="uint8")
    tracemalloc.start()
    try:
        rest, part = dataset.split(0.01)
        both = rest[5:] + part
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (len(part), len(both)) == (10**6, 10**8 - 5) and peak < 16 << 20


@pytest.mark.parametrize("shuffle", [False, True])
def test_both_sides_of_a_split_fetch_only_their_own_bytes_in_few_requests(spy, shuffle):
    for label in range(10):
        spy.put(f"{label}.txt", (b"%d" % label * 99 + b"\n") * 500)
    dataset = IndexedDataset(f"{spy.url}/*")
    rest, part = dataset.split(0.01)
    assert np.bincount([int(line[0]) for line in part]).tolist() == [5] * 10
    whole, _ = cost(spy, dataset, shuffle=shuffle)
    requests, length = cost(spy, rest, shuffle=shuffle)
    assert requests <= 1.1 * whole and length <= 1.02 * 100 * len(rest)
    requests, length = cost(spy, part, shuffle=shuffle)
    assert requests <= 50 and length <= 10 * 100 * len(part)


@pytest.mark.parametrize("shuffle", [False, True])
def test_indices_in_any_order_keep_the_large_requests(spy, shuffle):
    dataset = TokenDataset(spy.put("a.bin", bytes(4096 * 1000)), length=2048, dtype="uint16")
    indices = np.random.default_rng(0).permutation(1000)
    requests, length = cost(spy, dataset.select(indices[:900]), shuffle=shuffle)
    assert requests <= 900 / 8 and length <= 4096 * 1000
    assert cost(spy, dataset.select(indices[990:]), shuffle=shuffle)[1] <= 4096 * 12


def test_a_compressed_shard_is_read_once_by_each_part_of_it(spy, make_fs, monkeypatch):
    monkeypatch.setattr(plan, "WINDOW", 100 * 4096)
    monkeypatch.setattr(windows, "_LARGEST_RUN", 5 * 4096)
    lines(spy.put, "z", 0, [400] * 3, gzip.compress)
    dataset = IndexedDataset(f"{spy.url}/*", fs=make_fs(memory_cache_size=0))
    rest, part = dataset.split(0.2)
    once, _ = cost(spy, dataset, shuffle=True)
    assert cost(spy, rest, shuffle=True)[0] == cost(spy, part)[0] == once
    assert cost(spy, dataset.select(range(1199, 0, -1)), shuffle=True)[0] == once
    assert cost(spy, dataset.select(np.arange(2400) // 2), shuffle=True)[0] == 2 * once
    assert cost(spy, Mixture([rest, part], weights=[4, 1]), shuffle=True)[0] == 2 * once
    spy.reads.clear()
    for step, _ in enumerate(Loader(rest, batch_size=50, shuffle=True)):
        if step == 3:
            epoch(part)
    assert len(spy.reads) == 2 * once


def test_a_part_closes_a_compressed_shard_after_its_last_sample(put, tmp_path):
    put("a.gz", gzip.compress(noise(5000, 0).hex("\n", 10).encode()))
    dataset = IndexedDataset(tmp_path / "a.gz")
    samples = iter(dataset[:10])
    next(samples)
    assert not dataset._source._cursors._open


def test_a_part_resumes_at_another_world_size_and_refuses_the_state_of_another(hundred):
    def loader(dataset, rank=0, world_size=1):
        return Loader(dataset, batch_size=7, shuffle=True, rank=rank, world_size=world_size)

    rest = hundred.split(0.1)[0]
    seen = list(chain(*islice(first := loader(rest), 3)))
    state = json.loads(json.dumps(first.state_dict()))
    for rank in range(2):
        resumed = loader(hundred.split(0.1)[0], rank, 2)
        resumed.load_state_dict(state)
        seen += chain(*resumed)
    assert sorted(seen) == sorted(rest)
    for other in (hundred.split(0.1, seed=1)[0], hundred[:90], hundred):
        with pytest.raises(ValueError, match="another dataset"):
            loader(other).load_state_dict(state)


def test_an_unshuffled_loader_refuses_the_state_of_another_order(hundred):
    state = Loader(hundred.select([2, 1, 0]), batch_size=1).state_dict()
    with pytest.raises(ValueError, match="another dataset"):
        Loader(hundred.select([1, 2, 0]), batch_size=1).load_state_dict(state)


def test_a_sum_is_shuffled_as_one(put, tmp_path, hundred):
    lines(put, "b", 100, [100])
    first = epoch(hundred + IndexedDataset(tmp_path / "b*"), shuffle=True)[:50]
    assert 15 < sum(int(line) < 100 for line in first) < 35


def test_a_part_of_one_ranks_files_is_not_split_again(put, tmp_path):
    lines(put, "f", 0, [1] * 8)
    with pytest.raises(ValueError, match="not to its FileDataset"):
        epoch(FileDataset(tmp_path / "f*", rank=0, world_size=2)[1:], world_size=2)


@pytest.mark.parametrize(
    ("call", "error", "match"),
    [
        (lambda d: d.select([0, 100]), IndexError, "Index 100 is outside"),
        (lambda d: d.select(range(-101, 0)), IndexError, "Index -101 is outside"),
        (lambda d: d.select([True, False]), TypeError, "flatnonzero"),
        (lambda d: d.select([0.5]), TypeError, "integers"),
        (lambda d: d.split(10), ValueError, "below 1"),
        (lambda d: d[:1].split(0.5), ValueError, "at least 2"),
        (lambda d: d + 1, TypeError, "not int"),
        (lambda d: Mixture([d], weights=[1]).split(0.5), TypeError, "then mix those"),
        (lambda d: Mixture([d], weights=[1])[:5], TypeError, "then mix those"),
        (lambda d: d + Mixture([d], weights=[1]), TypeError, "then mix those"),
    ],
)
def test_misuse_is_refused(hundred, call, error, match):
    with pytest.raises(error, match=match):
        call(hundred)
