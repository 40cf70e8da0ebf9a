"""Which rank gets which samples, on shards that exist only as sizes."""

from itertools import pairwise
from statistics import mean

import numpy
import pytest

from tests.datasets.order.test_windows import shards
from tffs.datasets.order.plan import EpochPlan, Phase, Stretch


def shares(sizes, world_size, epoch=0, before=(), stretches=(), samples=None):
    phase = Phase(((0, samples or sizes.samples),), epoch, stretches, before)
    plan = EpochPlan({0: sizes}, 0, [phase.continued(world_size)])
    return [
        numpy.concatenate([window.number for window in plan.windows(0, rank)])
        for rank in range(world_size)
    ]


def stayed(old, new):
    return sum(len(numpy.intersect1d(a, b)) for a, b in zip(old, new, strict=False))


@pytest.mark.parametrize("sizes", [shards(160, 110_000), shards(99, 500), shards(50, 500, True)])
def test_a_rank_keeps_its_share_and_shuffles_it_anew(sizes):
    for first, second in zip(shares(sizes, 3), shares(sizes, 3, epoch=1), strict=True):
        assert sorted(first) == sorted(second)
        assert len(set(pairwise(first)) & set(pairwise(second))) < len(first) / 20


def test_all_that_can_stays_where_it_was_when_the_world_size_changes():
    sizes, history = shards(168, 110_000), (8,)
    old = shares(sizes, 8)
    for world_size in 7, 4, 6, 10:
        new = shares(sizes, world_size, 1, history)
        assert stayed(old, new) == sum(map(min, map(len, old), map(len, new)))
        old, history = new, (*history, world_size)
    assert stayed(shares(sizes, 8), shares(sizes, 8, 2, history)) == sizes.samples


def test_after_a_change_in_an_epoch_ranks_already_get_their_new_shares():
    sizes = shards(1000, 110_000)
    rest = shares(sizes, 6, 0, (8,), (Stretch(8, 2000),))
    assert stayed(rest, shares(sizes, 6, 1, (8, 6))) > 0.97 * sum(map(len, rest))


def test_a_rank_keeps_its_share_of_a_dataset_that_a_mixture_uses_in_part():
    sizes = shards(1000, 110_000)
    part = shares(sizes, 8, epoch=3, samples=15_000)
    assert stayed(part, shares(sizes, 8)) > 0.95 * 15_000


@pytest.mark.parametrize(
    ("count", "size", "world_size"),
    [(160, 110_000, 8), (160, 110_000, 2), (1000, 110_000, 8), (1000, 4096, 8), (50, 600, 3)],
)
def test_batches_hold_as_many_classes_as_when_shares_were_dealt_anew(count, size, world_size):
    def classes(before):
        own = shares(shards(count, size), world_size, before=before)
        return mean(len(set(each[n : n + 64] // count)) for each in own for n in range(0, 576, 64))

    assert classes(()) >= 0.97 * classes(None)
