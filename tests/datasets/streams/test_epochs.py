"""Which epoch a pass runs. tests/interop/test_dataset_*.py have real workers and trainers."""

from itertools import islice

import pytest

from tests.support.shards import put_lines
from tffs.datasets import LineDataset


@pytest.fixture
def make(put, tmp_path):
    put_lines(put, [5] * 6)
    return lambda: LineDataset(f"{tmp_path}/*", shuffle=True, shuffle_buffer=3)


@pytest.fixture
def orders(make):
    """The order of each epoch, as `set_epoch` gives it."""
    datasets = [make() for _ in range(5)]
    for epoch, dataset in enumerate(datasets):
        dataset.set_epoch(epoch)
    orders = list(map(list, datasets))
    assert len(set(map(tuple, orders))) == len(orders)
    return orders


def resumed(make, state):
    dataset = make()
    dataset.load_state_dict(state)
    return dataset


def state_in(make, epoch, count):
    dataset = make()
    dataset.set_epoch(epoch)
    list(islice(dataset, count))
    return dataset.state_dict()


def test_each_pass_is_the_next_epoch(make, orders):
    dataset = make()
    assert [list(dataset), list(islice(dataset, 7)), list(dataset)] == [
        orders[0],
        orders[1][:7],
        orders[2],
    ]
    dataset.set_epoch(1)
    assert [list(dataset), list(dataset)] == orders[1:3]


def test_the_count_goes_on_from_a_loaded_state(make, orders):
    dataset = resumed(make, state_in(make, 2, 9))
    assert [list(dataset), list(dataset)] == [orders[2][9:], orders[3]]


def test_a_look_costs_nothing(make, orders):
    dataset = make()
    for order in orders[:2]:
        iter(dataset)
        assert next(iter(dataset)) == next(iter(dataset)) == order[0]
        assert list(dataset) == order
    dataset.set_epoch(4)
    list(islice(dataset, 8))
    assert list(dataset) == orders[4]


@pytest.mark.parametrize("batch", [0, 1, 8])
def test_a_look_keeps_a_loaded_state(make, orders, batch):
    dataset = resumed(make, state_in(make, 2, 9))
    kept = iter(dataset)
    list(islice(kept, batch))
    list(islice(dataset, batch))
    assert list(dataset) == orders[2][9:]
    assert dataset.state_dict()["epoch"] == 2
    assert list(dataset) == orders[3]


def test_short_passes_do_not_stay_in_a_chosen_epoch(make, orders):
    dataset = make()
    dataset.set_epoch(2)
    assert orders[3][:20] in [list(islice(dataset, 20)) for _ in range(12)]


@pytest.mark.parametrize("inner", [0, 1, 4, None])
def test_a_pass_inside_a_pass_leaves_the_state_and_the_count_to_the_outer(make, orders, inner):
    dataset = make()
    outer = iter(dataset)
    list(islice(outer, 9))
    assert len(list(islice(dataset, inner))) == (30 if inner is None else inner)
    assert list(resumed(make, dataset.state_dict())) == orders[0][9:]
    next(outer)
    assert list(resumed(make, dataset.state_dict())) == list(outer) == orders[0][10:]
    assert list(dataset) == orders[1]


def test_an_epoch_is_for_the_pass_that_has_not_given_a_sample(make, orders):
    dataset = make()
    samples = iter(dataset)
    dataset.set_epoch(2)
    first = next(samples)
    dataset.set_epoch(4)
    assert [first, *samples] == orders[2]
    assert list(dataset) == orders[4]


def test_an_earlier_epoch_does_not_drop_a_loaded_state(make, orders):
    dataset = resumed(make, state_in(make, 3, 1))
    with pytest.raises(ValueError, match=r"call set_epoch\(3\)"):
        dataset.set_epoch(0)
    assert list(dataset) == orders[3][1:]


@pytest.mark.parametrize(("count", "epoch", "rest"), [(30, 2, 0), (29, 1, 29)])
def test_a_state_with_nothing_left_gives_way_to_a_later_epoch(make, orders, count, epoch, rest):
    dataset = make()
    dataset.set_epoch(2)
    dataset.load_state_dict(state_in(make, 1, count))
    assert list(dataset) == orders[epoch][rest:]


@pytest.mark.parametrize("lead", [1, 3, 40])
def test_workers_that_drift_apart_agree_on_each_epoch(make, become_worker, lead):
    dataset, shares = make(), []
    for worker in range(2):
        become_worker(worker, 2)
        shares.append([list(dataset) for _ in range(lead)])
    assert all(len({*first, *second}) == 30 for first, second in zip(*shares, strict=True))
    assert len({tuple(share) for share in shares[0]}) == lead


def test_there_is_no_state_while_workers_read(make, become_worker):
    dataset = make()
    become_worker(0, 2)
    next(iter(dataset))
    become_worker(0, 0)
    with pytest.raises(RuntimeError, match="StatefulDataLoader"):
        dataset.state_dict()
    dataset.set_epoch(1)
    assert dataset.state_dict()["epoch"] == 1
