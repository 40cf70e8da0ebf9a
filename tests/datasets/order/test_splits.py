"""A split is fair, and never changes."""

import hashlib

import numpy as np
import pytest

from tffs.datasets.order.splits import split_ranges


def numbers(ranges):
    return [number for start, stop in zip(*ranges, strict=True) for number in range(start, stop)]


def test_a_split_is_the_same_in_every_release():
    """If this fails, users' validation samples would leak into training. Do not update it."""
    assert numbers(split_ranges(100, 5, 0)[1]) == [6, 31, 51, 77, 88]
    assert numbers(split_ranges(100, 5, 1)[1]) == [9, 20, 46, 74, 90]
    large = np.array(split_ranges(10**8, 10**6, -7)[1], "<i8")
    assert hashlib.sha256(large.tobytes()).hexdigest()[:16] == "a1cd9b8934e2c13d"


@pytest.mark.parametrize("samples", [2, 3, 17, 64, 101])
def test_each_sample_is_on_one_side(samples):
    for held in range(1, samples):
        rest, part = map(numbers, split_ranges(samples, held, held))
        assert len(part) == held and sorted(rest + part) == list(range(samples))
        assert rest == sorted(rest) and part == sorted(part)


def test_every_sample_is_as_likely_to_be_held():
    held = [number for seed in range(400) for number in numbers(split_ranges(200, 100, seed)[1])]
    counts = np.bincount(held)
    assert counts.min() > 160 and counts.max() < 240


def test_one_percent_of_data_that_is_sorted_by_class_has_every_class():
    counts = np.bincount(np.array(numbers(split_ranges(1_281_000, 12_810, 0)[1])) // 1281)
    assert len(counts) == 1000 and counts.min() >= 5 and counts.max() <= 24
