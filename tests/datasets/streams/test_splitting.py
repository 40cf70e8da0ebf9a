import pickle
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.support.shards import put_lines
from tffs.datasets import LineDataset

LAYOUTS = [[24], [1, 23], [0, 9, 0, 15], [5, 5, 5], [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9]]


@pytest.fixture
def shares(tmp_path, become_worker):
    """What each worker of each rank yields."""

    def read(world_size, workers, epoch=0, **options):
        ranks = []
        for rank in range(world_size):
            dataset = LineDataset(f"{tmp_path}/*", rank=rank, world_size=world_size, **options)
            dataset.set_epoch(epoch)
            ranks.append([])
            for worker in range(workers):
                become_worker(worker, workers)
                ranks[-1].append(list(dataset))
        return ranks

    return read


def flat(lists):
    return [item for items in lists for item in items]


@pytest.mark.parametrize("counts", LAYOUTS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_each_sample_appears_once_and_no_rank_is_empty(put, shares, counts, shuffle):
    lines = put_lines(put, counts)
    for world_size, workers in [(1, 1), (1, 5), (2, 1), (3, 2), (4, 4), (7, 3)]:
        ranks = shares(world_size, workers, epoch=2, shuffle=shuffle, shuffle_buffer=4)
        assert sorted(flat(flat(ranks))) == lines
        assert all(map(flat, ranks))


def test_ranks_need_not_have_the_same_number_of_workers(put, shares):
    lines = put_lines(put, [7, 7, 7])
    assert sorted(flat(shares(2, 1)[0]) + flat(shares(2, 4)[1])) == lines


def test_ranks_are_balanced_by_size(put, shares):
    put_lines(put, [30, 10, 10, 10])
    assert [len(flat(rank)) for rank in shares(2, 1)] == [30, 30]


def test_with_enough_files_each_is_fetched_by_one_worker(spy, become_worker, make_fs):
    put_lines(spy.put, [3] * 9)
    for rank in range(2):
        for worker in range(2):
            become_worker(worker, 2)
            list(LineDataset(f"{spy.url}/*", fs=make_fs(), rank=rank, world_size=2))
    assert len(spy.reads) == len(set(spy.reads)) == 9


def test_a_rank_keeps_its_files_while_their_order_changes(put, shares):
    put_lines(put, [2] * 16)
    first, second = (
        flat(shares(2, 1, epoch, shuffle=True, shuffle_buffer=0)[0]) for epoch in (0, 1)
    )
    assert first != second and sorted(first) == sorted(second)


def test_the_seed_and_the_epoch_decide_the_order(put, shares):
    lines = put_lines(put, [50])
    orders = [
        tuple(shares(1, 1, epoch, shuffle=True, seed=seed)[0][0])
        for seed, epoch in [(0, 0), (0, 0), (0, 1), (1, 0)]
    ]
    assert orders[0] == orders[1]
    assert len({*orders, tuple(lines)}) == 4


@pytest.mark.parametrize("counts", [[1], *LAYOUTS])
@pytest.mark.parametrize("samples", [1, 7, 70])
def test_samples_per_rank_gives_all_ranks_the_same_counts_worker_by_worker(
    put, shares, counts, samples
):
    lines = put_lines(put, counts)
    ranks = shares(3, 2, shuffle=True, shuffle_buffer=3, samples_per_rank=samples)
    for rank in ranks:
        assert list(map(len, rank)) == [(samples + 1) // 2, samples // 2]
    assert set(flat(flat(ranks))) <= set(lines)


def test_samples_per_rank_neither_drops_nor_repeats_when_it_fits(put, shares):
    lines = put_lines(put, [12] * 10)
    assert sorted(flat(flat(shares(2, 3, shuffle=True, samples_per_rank=60)))) == lines


def test_a_short_rank_repeats_only_after_all_of_its_samples(put, shares):
    put_lines(put, [10, 6])
    short = flat(shares(2, 1, shuffle=False, samples_per_rank=10)[1])
    assert sorted(Counter(short).values()) == [1, 1, 2, 2, 2, 2]


def test_samples_per_rank_with_no_samples_is_an_error(put, shares):
    put_lines(put, [0, 0])
    with pytest.raises(ValueError, match="no samples"):
        shares(1, 1, samples_per_rank=1)


def test_the_rank_comes_from_torch_when_iterating_and_travels_in_a_pickle(
    put, tmp_path, monkeypatch
):
    lines = put_lines(put, [2, 2])
    dataset = LineDataset(f"{tmp_path}/*")
    group = SimpleNamespace(
        is_initialized=lambda: True, get_rank=lambda: 1, get_world_size=lambda: 2
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch.distributed", group)
        assert list(dataset) == lines[2:]
        assert list(LineDataset(f"{tmp_path}/*", rank=0, world_size=1)) == lines
        pickled = pickle.dumps(dataset)
    assert list(pickle.loads(pickled)) == lines[2:]


@pytest.mark.parametrize(
    "options",
    [
        {"rank": 0},
        {"world_size": 2},
        {"rank": 2, "world_size": 2},
        {"rank": -1, "world_size": 2},
        {"samples_per_rank": 0},
        {"shuffle": 1000},
        {"shuffle": True, "shuffle_buffer": -1},
        {"encoding": "utf-9"},
        {"encoding": "hex"},
    ],
)
def test_a_bad_option_is_refused_before_any_request(spy, options):
    with pytest.raises((ValueError, TypeError, LookupError)):
        LineDataset(f"{spy.url}/*", **options)
    assert not spy.requests
