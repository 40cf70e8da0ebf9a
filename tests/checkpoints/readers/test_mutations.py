import random

import pytest

from tests.support.checkpoint_fuzzing import TARGETS


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        place, other = (rng.randrange(len(data) + 1) for _ in range(2))
        removed, added = rng.choice(
            [
                (1, rng.randbytes(1)),
                (1, data[other : other + 1]),
                (4, b"\xff\xff\xff\x7f"),
                (0, data[other : other + 8]),
                (rng.choice([1, len(data)]), b""),
            ]
        )
        data[place : place + removed] = added
    return bytes(data)


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("target", TARGETS)
def test_a_mutated_file_loads_or_raises_our_own_error(target):
    exercise, seeds = TARGETS[target]
    rng = random.Random(target)
    for _ in range(80):
        exercise(mutated(rng.choice(seeds), rng))
