"""Which rank writes each shard of a save. Pure functions, which rank 0 runs for all ranks."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from tffs.checkpoints.distributed.merge import MergedState, RankSet, RankTensorInfo, TensorCopy
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.formats.native.rank_index import ShardedTensor
from tffs.checkpoints.formats.sharding import shard_count
from tffs.checkpoints.state.walk import Keys, place, walk
from tffs.formats.arrays import dtype_named

_Replica = tuple[int, int]
"""A rank that holds a shard, and the position of its TensorCopy among the tensor's copies."""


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
    merged = _merge(states)
    # Tensors that are laid out alike share the work of finding who holds each shard.
    by_layout: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, (_, copies) in merged.tensors.items():
        by_layout[tuple((copy.holders, copy.info.layout) for copy in copies)].append(name)
    tensors: dict[str, ShardedTensor] = {}
    writes: list[dict[str, str]] = [{} for _ in states]
    compared: list[dict[str, tuple[str, int]]] = [{} for _ in states]
    for names in by_layout.values():
        alike = [merged.tensors[name] for name in names]
        infos = [copies[0].info for _, copies in alike]
        splits = tuple((axis, count) for axis, count in infos[0].splits)
        replicas, on_several_meshes = _find_replicas(states, *alike[0], shard_count(splits))
        sizes = [math.prod(info.shape) * dtype_named(info.dtype).itemsize for info in infos]
        choices = spread(sizes, min(map(len, replicas)))
        writers = {choice: tuple(each[choice][0] for each in replicas) for choice in set(choices)}
        for name, (keys, copies), info, choice in zip(names, alike, infos, choices, strict=True):
            tensors[name] = ShardedTensor(info.dtype, tuple(info.shape), splits, writers[choice])
            for rank, position in (each[choice] for each in replicas):
                writes[rank][copies[position].name] = name
            where = place(keys) if on_several_meshes else ""
            for shard, (rank, position) in on_several_meshes:
                compared[rank][copies[position].name] = where, shard
    in_order = {name: tensors[name] for name in merged.tensors}
    state = state_json.to_text(walk(merged.tree, state_json.encode), merged.aliases)
    return SavePlan(state, in_order, writes, merged.differing, compared)


def _merge(states: Sequence[RankState]) -> MergedState:
    by_text: defaultdict[str, list[int]] = defaultdict(list)
    for rank, state in enumerate(states):
        by_text[state.shared].append(rank)
    trees = []
    for text, ranks in by_text.items():
        document, tensors = json.loads(text)
        infos = {name: RankTensorInfo(*each) for name, each in tensors.items()}
        trees.append((state_json.decode(document)[0], RankSet(ranks, infos)))
    own = [(each.own_trees, RankSet([rank], each.own_tensors)) for rank, each in enumerate(states)]
    return MergedState(trees, own)


def _find_replicas(
    states: Sequence[RankState], keys: Keys, copies: list[TensorCopy], count: int
) -> tuple[list[list[_Replica]], list[tuple[int, _Replica]]]:
    """The replicas of each shard. Also, if several meshes have a shard, a replica on each."""
    replicas: list[list[_Replica]] = [[] for _ in range(count)]
    by_mesh: defaultdict[int, dict[int, _Replica]] = defaultdict(dict)
    for position, copy in enumerate(copies):
        layout = copy.info.layout
        for rank in copy.holders.ranks:
            if layout is None:
                replicas[0].append((rank, position))
            elif (shard := states[rank].shards[layout]) is not None:
                replicas[shard].append((rank, position))
                by_mesh[shard].setdefault(states[rank].meshes[layout], (rank, position))
    if not all(replicas):
        raise ValueError(
            f"Cannot save {place(keys)}: no rank of the group holds shard "
            f"{replicas.index([])} of its {count}. Pass a group that covers its mesh"
        )
    return replicas, [(n, each) for n, on in by_mesh.items() if len(on) > 1 for each in on.values()]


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
