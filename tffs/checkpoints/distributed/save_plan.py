"""Which rank writes each shard of a save. Pure functions, which rank 0 runs for all ranks."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tffs.checkpoints.distributed.merge import MergedState, RankSet, RankTensorInfo
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.formats.native.rank_index import ShardedTensor
from tffs.checkpoints.formats.native.sharding import shard_count
from tffs.checkpoints.state.walk import place, walk
from tffs.formats.arrays import dtype_named


class RankState(NamedTuple):
    """What one rank has to save."""

    shared: str
    """Its tree and tensors, as JSON. Most ranks have the same text, which is then parsed once."""
    shards: list[int | None]
    """The shard that it holds of each `RankTensorInfo.layout`."""
    meshes: list[int]
    """Its mesh for each `RankTensorInfo.layout`."""
    own_trees: list[object]
    """What its `PerRank` values hold."""
    own_tensors: dict[str, RankTensorInfo]


class SavePlan(NamedTuple):
    state: str
    tensors: dict[str, ShardedTensor]
    writes: list[dict[str, str]]
    """For each rank, the tensors whose shard it writes: its name for each, and the stored name."""
    differing: list[str]
    """The places where ranks hold different values, of which one is kept."""
    compared: list[dict[str, tuple[str, int]]]
    """For each rank, the tensors that another mesh has too: its name, and the place and shard."""


def plan_save(states: Sequence[RankState]) -> SavePlan:
    """Raises ValueError if the ranks' states do not fit together."""
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for rank, own_state in enumerate(states):
        alike[own_state.shared].append(rank)
    trees = []
    for text, ranks in alike.items():
        tree, held = json.loads(text)
        infos = {name: RankTensorInfo(*each) for name, each in held.items()}
        trees.append((state_json.decode(tree)[0], RankSet(ranks, infos)))
    own = [(each.own_trees, RankSet([rank], each.own_tensors)) for rank, each in enumerate(states)]
    merged = MergedState(trees, own)

    # Tensors that are laid out alike share the work of finding who holds each shard.
    by_layout: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, (_, copies) in merged.tensors.items():
        by_layout[
            tuple((rank_set, rank_set.tensors[own_name].layout) for rank_set, own_name in copies)
        ].append(name)
    tensors: dict[str, ShardedTensor] = {}
    writes: list[dict[str, str]] = [{} for _ in states]
    compared: list[dict[str, tuple[str, int]]] = [{} for _ in states]
    for names in by_layout.values():
        keys, copies = merged.tensors[names[0]]
        splits = tuple((axis, count) for axis, count in copies[0][0].tensors[copies[0][1]].splits)
        replicas: list[list[tuple[int, int]]] = [[] for _ in range(shard_count(splits))]
        by_mesh: defaultdict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        for position, (rank_set, own_name) in enumerate(copies):
            layout = rank_set.tensors[own_name].layout
            for rank in rank_set.ranks:
                if (shard := 0 if layout is None else states[rank].shards[layout]) is not None:
                    replicas[shard].append((rank, position))
                    if layout is not None:
                        by_mesh[shard].setdefault(states[rank].meshes[layout], (rank, position))
        if not all(replicas):
            raise ValueError(
                f"Cannot save {place(keys)}: no rank of the group holds shard "
                f"{replicas.index([])} of its {len(replicas)}. Pass a group that covers its mesh"
            )
        repeated = [(n, *each) for n, on in by_mesh.items() if len(on) > 1 for each in on.values()]
        for keys, copies in (merged.tensors[name] for name in names if repeated):
            where = place(keys)
            for shard, rank, position in repeated:
                compared[rank][copies[position][1]] = where, shard
        described = [
            rank_set.tensors[own_name]
            for rank_set, own_name in (merged.tensors[n][1][0] for n in names)
        ]
        sizes = [math.prod(held.shape) * dtype_named(held.dtype).itemsize for held in described]
        choices = spread(sizes, min(map(len, replicas)))
        writers = {choice: tuple(each[choice][0] for each in replicas) for choice in set(choices)}
        for name, held, choice in zip(names, described, choices, strict=True):
            tensors[name] = ShardedTensor(held.dtype, tuple(held.shape), splits, writers[choice])
            own_names = [own_name for _, own_name in merged.tensors[name][1]]
            for rank, position in (each[choice] for each in replicas):
                writes[rank][own_names[position]] = name
    in_order = {name: tensors[name] for name in merged.tensors}
    state = state_json.to_text(walk(merged.tree, state_json.encode), merged.aliases)
    return SavePlan(state, in_order, writes, merged.differing, compared)


def check_replicas(fingerprints: Sequence[dict[tuple[str, int], int]]) -> None:
    """Raise if the ranks' fingerprints of a shard in `SavePlan.compared` differ."""
    firsts: dict[tuple[str, int], int] = {}
    for rank, own in enumerate(fingerprints):
        for shard, fingerprint in own.items():
            if fingerprints[first := firsts.setdefault(shard, rank)][shard] != fingerprint:
                raise ValueError(
                    f"Cannot save {shard[0]}: ranks {first} and {rank} have different DTensors "
                    "there, on different meshes. Give each its own key, such as one that names "
                    "the pipeline stage, or use torch's get_state_dict, which names the parameters"
                )


def spread(sizes: Sequence[int], count: int) -> list[int]:
    """Which of `count` takes each item. Each gets a run of neighbours, and about as many bytes."""
    total = 2 * sum(sizes) + 1
    ends = itertools.accumulate(sizes)
    return [(2 * end - size) * count // total for end, size in zip(ends, sizes, strict=True)]
