import random

import pytest

from tffs.core.read import planner

MIB = 1 << 20
MEMORY = memoryview(bytes(600 * MIB))  # Never touched.


def spans(requests):
    return [(pieces[0][0], pieces[-1][0] + len(pieces[-1][1])) for pieces in requests]


@pytest.mark.parametrize("size", [320 * MIB, 512 * MIB, 548_000_000])
@pytest.mark.parametrize("start", [0, 120, MIB - 1])
def test_a_large_load_is_one_wave_of_requests_that_share_no_stripe(start, size):
    planned = spans(planner.plan_pieces([(start, MEMORY[:size])], planner.part_size(size, 32)))
    assert 32 - 2 <= len(planned) <= 32
    assert all(end % MIB == 0 for _, end in planned[:-1])


@pytest.mark.parametrize("limit", [MIB, 8 * MIB, 8 * MIB + 1, 17 * MIB])
@pytest.mark.parametrize("seed", range(5))
def test_requests_carry_every_wanted_byte_once_within_the_limit(limit, seed):
    chance, pieces, offset = random.Random(seed), [], 0
    for _ in range(50):
        offset += chance.choice([0, 1, planner.MAX_GAP + 1])
        pieces.append((offset, MEMORY[: chance.randrange(1, 20 * MIB)]))
        offset += len(pieces[-1][1])
    requests = list(planner.plan_pieces(chance.sample(pieces, len(pieces)), limit))
    assert all(0 < end - start <= limit for start, end in spans(requests))
    planned = (piece for request in requests for piece in request)
    for position, view in pieces:
        end = position + len(view)
        while position < end:
            start, part = next(planned)
            assert start == position
            position += len(part)
        assert position == end
    assert next(planned, None) is None
