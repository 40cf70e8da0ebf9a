"""Which samples a split holds out. Users rely on it, so it must never change between releases."""

import hashlib
import math

import numpy

from tffs.datasets.order.ranges import Integers

Ranges = tuple[Integers, Integers]
"""The starts and stops of ranges of samples, some of which may be empty."""


def split_ranges(samples: int, held: int, seed: int) -> tuple[Ranges, Ranges]:
    """The rest, and `held` samples. Each must have at least one.

    The dataset is cut into equal strata, and each gives one block of neighbours, at a random
    place. So every part of a sorted dataset has its share, and a block is one request. The strata
    grow with the square root of the samples, and so do the blocks.
    """
    count = min(held, samples - held, 2 * math.isqrt(samples))
    steps = numpy.arange(count + 1, dtype=numpy.int64)
    held_before = steps * held // count
    edges = held_before + steps * (samples - held) // count
    sizes, blocks = numpy.diff(edges), numpy.diff(held_before)
    noise = numpy.frombuffer(hashlib.shake_128(b"split %d" % seed).digest(8 * count), "<i8")
    begin = noise % sizes
    # A block wraps round the end of its stratum, so that every sample is as likely to be in it.
    end = (begin + blocks) % sizes
    low, high = edges[:-1] + numpy.minimum(begin, end), edges[:-1] + numpy.maximum(begin, end)
    starts = numpy.column_stack((edges[:-1], low, high)).ravel()
    stops = numpy.append(starts[1:], samples)
    is_held = numpy.column_stack((end < begin, begin < end, end < begin)).ravel()
    return (starts[~is_held], stops[~is_held]), (starts[is_held], stops[is_held])
