import json
from collections import Counter

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tffs.checkpoints.distributed.merge import RankTensorInfo
from tffs.checkpoints.distributed.read_plan import ReadRequest, plan_reads
from tffs.checkpoints.distributed.save_plan import RankState, SavePlanner, spread
from tffs.checkpoints.formats.native import rank_index
from tffs.checkpoints.formats.sharding import (
    from_placements,
    shard_box,
    shard_count,
    shards_near,
)
from tffs.checkpoints.tensors.entries import as_index
from tffs.formats.arrays import whole_box

SHAPES = st.tuples(st.integers(0, 9), st.integers(1, 9))
SPLITS = st.lists(st.tuples(st.integers(0, 1), st.integers(2, 4)), max_size=3).map(tuple)


@given(SHAPES, SPLITS, st.integers(0, 8), st.integers(1, 9))
def test_shards_tile_the_tensor_and_are_found_by_their_place(shape, splits, start, stop):
    owners = numpy.full(shape, -1)
    for number in range(shard_count(splits)):
        place = as_index(shard_box(shape, splits, number))
        assert (owners[place] == -1).all()
        owners[place] = number
    assert (owners >= 0).all()
    box = (range(shape[0])[start:stop], range(shape[1])[: stop - 1])
    found = dict(shards_near(shape, splits, box))
    assert found == {n: shard_box(shape, splits, n) for n in owners[as_index(box)].flat}


def test_a_strided_shard_cuts_after_the_dimension_that_its_factor_names():
    assert from_placements([(0, 3, 1, 1), (0, 2, 1, 1)]) == (((0, 3), (0, 2)), 3)
    assert from_placements([(0, 3, 1, 2), (0, 2, 1, 1)]) == (((0, 2), (0, 3)), 4)
    with pytest.raises(TypeError, match="not rectangles"):
        from_placements([(0, 3, 1, 2)])


@given(st.lists(st.integers(0, 100)), st.integers(1, 8))
def test_items_are_spread_evenly_in_runs(sizes, count):
    choices = spread(sizes, count)
    assert choices == sorted(choices) and set(choices) <= set(range(count))
    loads = Counter()
    for choice, size in zip(choices, sizes, strict=True):
        loads[choice] += size
    assert all(load <= sum(sizes) / count + max(sizes) for load in loads.values())


@given(st.lists(st.sets(st.integers(0, 6)), min_size=1, max_size=9))
def test_shared_bytes_are_read_once_and_reach_all_who_need_them(wanted):
    transfers = plan_reads(
        [[ReadRequest(key, 10, key % 2 or None) for key in keys] for keys in wanted]
    )
    for key in range(7):
        takers = {rank for rank, keys in enumerate(wanted) if key in keys}
        parts = {r: each for r, own in enumerate(transfers) for each in own if each.key == key}
        assert parts.keys() == (takers if len(takers) > 1 else set())
        reached = [rank for rank, each in parts.items() if each.source is None]
        assert len(reached) == bool(parts)
        assert reached == [1] or not (key % 2 and 1 in parts)
        for rank in reached:
            assert all(parts[target].source == rank for target in parts[rank].targets)
            reached += parts[rank].targets
        assert sorted(reached) == sorted(parts)


def test_1024_ranks_and_1000_tensors_make_a_small_index():
    # Sharded over all ranks, over each 8 of them, and not at all.
    kinds = [(((0, 1024),), 0), (((0, 8),), 1), ((), None)]
    held = {
        f"t{i}": RankTensorInfo("float32", (2048 + i, 8), *kinds[i % 3], f"t{i}")
        for i in range(1000)
    }
    nodes = [each for name in held for each in (name, {"tensor": name, "as": "torch"})]
    shared = json.dumps([{"dict": [*nodes, "rng", {"per_rank": [0]}]}, held])
    planner = SavePlanner(
        [RankState([shared], [rank, rank % 8], [0, 0], [rank], {}) for rank in range(1024)]
    )
    assert planner.compared[5] == [*list(held)[1::3], *list(held)[2::3]]
    buffers = list(held)[2:150:3]  # These differ on every rank.
    same = dict.fromkeys(planner.compared[0], 0)
    plan = planner.plan([same | dict.fromkeys(buffers, rank) for rank in range(1024)])
    counts = Counter(name for writes in plan.writes for name in writes)
    once = {name: shard_count(each.splits) for name, each in held.items()}
    assert counts == once | dict.fromkeys(buffers, 1024)
    assert max(map(len, plan.writes)) < 345 + len(buffers)
    data = rank_index.build(
        rank_index.RankIndex("f", 1024, plan.tensors, {"tffs.state": plan.state}, True)
    )
    assert len(data) < 200_000 and rank_index.parse(data).tensors == plan.tensors
    last = plan.tensors["t999"]
    assert len(list(shards_near(last.shape, last.splits, whole_box(last.shape)))) == 1016
