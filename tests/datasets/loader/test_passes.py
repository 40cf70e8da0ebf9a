"""Looks, passes that are left early, and passes inside passes."""

import pickle
from itertools import islice

import pytest

from tests.support.shards import put_lines
from tffs.datasets import IndexedDataset, Loader


@pytest.fixture
def new_loader(spy):
    put_lines(spy.put, [20])
    dataset = IndexedDataset(f"{spy.url}/*")

    def make(state=None, shuffle=True):
        loader = Loader(dataset, batch_size=2, shuffle=shuffle)
        if state is not None:
            loader.load_state_dict(state)
        return loader

    return make


@pytest.fixture
def epochs(new_loader):
    loader = new_loader()
    return [list(loader) for _ in range(4)]


def after(loader, batches):
    list(islice(loader, batches))
    return loader


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("done", [0, 3, 9])
def test_a_look_costs_nothing(new_loader, shuffle, done):
    state = after(new_loader(shuffle=shuffle), done).state_dict()
    loader, unseen = new_loader(state, shuffle), new_loader(state, shuffle)
    for _ in range(2):
        expected = list(unseen)
        assert next(iter(loader)) == next(iter(loader)) == expected[0]
        assert loader.state_dict() == state
        assert list(loader) == expected
        state = unseen.state_dict()


def test_a_look_whose_iterator_is_kept_costs_nothing(new_loader, epochs):
    loader = new_loader(after(new_loader(), 3).state_dict())
    next(kept := iter(loader))
    assert list(loader) == epochs[0][3:]
    del kept
    assert list(loader) == list(new_loader(after(new_loader(), 10).state_dict())) == epochs[1]


def test_a_loop_of_nothing_but_looks_gets_every_batch(new_loader, epochs):
    loader = new_loader()
    assert [next(iter(loader)) for _ in range(23)][3:] == epochs[0] + epochs[1]


@pytest.mark.parametrize("inner_batches", [1, 4, None])
def test_a_pass_inside_a_pass_leaves_the_state_alone(new_loader, epochs, inner_batches):
    loader, outer = new_loader(), []
    for batch in loader:
        outer.append(batch)
        state = loader.state_dict()
        if len(outer) > 1 or inner_batches == 1:
            assert len(list(islice(loader, inner_batches))) == (inner_batches or 10)
        assert loader.state_dict() == state
    assert [outer, list(loader)] == epochs[:2]


def test_an_outer_pass_takes_the_state_back_with_its_second_batch(new_loader, epochs):
    loader = new_loader()
    next(outer := iter(loader))
    assert list(loader) == epochs[0]
    next(outer)
    assert list(new_loader(loader.state_dict())) == list(outer) == epochs[0][2:]


def test_a_state_that_followed_a_pass_inside_the_first_batch_ends_the_outer_pass(new_loader):
    loader = new_loader()
    with pytest.raises(RuntimeError, match="Use a second loader"):
        for _ in loader:
            list(loader)
            loader.state_dict()


def test_an_iterator_that_was_used_and_kept_does_not_hold_the_epochs_back(new_loader, epochs):
    loader = new_loader()
    list(islice(kept := iter(loader), 3))
    assert [list(loader), list(loader)] == epochs[1:3]
    del kept
    assert list(new_loader(loader.state_dict())) == list(loader) == epochs[3]


def test_after_a_break_the_live_loader_and_a_restored_one_go_on_alike(new_loader, epochs):
    live = after(new_loader(), 3)
    for loader in (new_loader(live.state_dict()), pickle.loads(pickle.dumps(live)), live):
        assert [list(loader), list(loader)] == [epochs[0][3:], epochs[1]]


@pytest.mark.parametrize("shuffle", [False, True])
def test_after_a_break_the_next_epoch_can_be_set_on_both(new_loader, shuffle):
    live = after(new_loader(shuffle=shuffle), 3)
    restored = new_loader(live.state_dict(), shuffle)
    live.set_epoch(1)
    restored.set_epoch(1)
    assert len(batches := list(live)) == 10 and list(restored) == batches


def test_an_unshuffled_loader_that_was_left_early_starts_again(new_loader):
    assert list(after(new_loader(shuffle=False), 3)) == list(new_loader(shuffle=False))


def test_a_failed_first_batch_keeps_the_loaded_state(new_loader, spy):
    loader = new_loader(state := after(new_loader(shuffle=False), 3).state_dict(), shuffle=False)

    def deny(operation, path):
        raise PermissionError(path)

    spy.before, allow = deny, spy.before
    with pytest.raises(PermissionError):
        list(loader)
    spy.before = allow
    assert loader.state_dict() == state and len(list(loader)) == 7


def test_an_epoch_before_the_loaded_one_is_refused(new_loader, epochs):
    loader = new_loader(after(after(new_loader(), None), 3).state_dict())
    with pytest.raises(ValueError, match=r"in epoch 1. Start the loop at state\['epoch'\]"):
        loader.set_epoch(0)
    assert list(loader) == epochs[1][3:]


def test_an_epoch_that_is_set_during_a_pass_is_for_the_next(new_loader, epochs):
    loader = new_loader()
    next(batches := iter(loader))
    loader.set_epoch(3)
    next(batches)
    assert list(new_loader(loader.state_dict())) == list(batches) == epochs[0][2:]
    assert list(loader) == epochs[3]


def test_a_pass_does_not_go_on_past_a_loaded_state(new_loader, epochs):
    loader = new_loader()
    with pytest.raises(RuntimeError, match="iterate over the loader again"):
        for _ in loader:
            loader.load_state_dict(after(new_loader(), 5).state_dict())
    assert list(loader) == epochs[0][5:]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("count", [0, 1, 7, 10, 23])
def test_skipped_batches_are_as_if_taken_but_are_not_fetched(new_loader, spy, shuffle, count):
    whole, loader = new_loader(shuffle=shuffle), new_loader(shuffle=shuffle)
    steps = [(None, whole.state_dict())]
    steps += [(batch, whole.state_dict()) for _ in range(3) for batch in whole]
    spy.requests.clear()
    loader.skip(count)
    assert loader.state_dict() == steps[count][1] and not spy.requests
    loader.set_epoch(count // 10)
    assert list(loader) == [batch for batch, _ in steps[count + 1 : count // 10 * 10 + 11]]


def test_a_loop_may_skip_batches_as_it_runs(new_loader, epochs):
    loader, every = new_loader(), [batch for epoch in epochs for batch in epoch]
    passes = [[loader.skip(3) or batch for batch in loader] for _ in range(2)]
    assert passes == [every[0:10:4], every[12:20:4]]
    assert list(loader) == epochs[2]


def test_two_passes_side_by_side_are_refused(new_loader):
    loader = new_loader()
    with pytest.raises(RuntimeError, match="Make two loaders"):
        list(zip(loader, loader, strict=True))
