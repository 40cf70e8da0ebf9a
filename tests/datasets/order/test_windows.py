"""How well a plan mixes, on shards that exist only as sizes."""

from itertools import islice
from statistics import mean

import numpy
import pytest

from tffs.datasets.order.plan import EpochPlan, Phase
from tffs.datasets.order.windows import WINDOW, SampleSizes


def shards(count, size, is_sequential=False):
    """40 shards, each with `count` samples of `size` bytes."""
    bounds = numpy.arange(41) * count
    return SampleSizes(bounds, numpy.full(40, is_sequential), lambda a, b: (b - a) * size)


def windows_of(sizes, world_size=1):
    plan = EpochPlan({0: sizes}, 0, [Phase(((0, sizes.samples),)).continued(world_size)])
    return list(islice(plan.windows(0, 0), 3))


@pytest.mark.parametrize("size", [100, 4096, 110_000, 250_000])
@pytest.mark.parametrize(("count", "world_size"), [(16, 1), (64, 4), (1000, 8), (50_000, 8)])
def test_batches_hold_28_classes_and_runs_8_samples_at_any_size(count, world_size, size):
    windows = windows_of(shards(count, size), world_size)
    classes = numpy.concatenate([window.number // count for window in windows])
    batches = classes[: len(classes) // 64 * 64].reshape(-1, 64)
    assert mean(len(set(batch)) for batch in batches.tolist()) >= 28
    assert len(classes) / sum(len(set(window.run.tolist())) for window in windows) >= 7.9


@pytest.mark.parametrize("is_sequential", [False, True])
@pytest.mark.parametrize("size", [110_000, 30_000_000])
def test_a_window_fits_in_memory_whatever_the_samples_and_shards(size, is_sequential):
    for window in windows_of(shards(10_000, size, is_sequential)):
        assert len(window.number) * size <= WINDOW + max(size, 4 << 20)
        assert len(set(window.number // 10_000)) >= min(len(window.number) - 1, 14)
