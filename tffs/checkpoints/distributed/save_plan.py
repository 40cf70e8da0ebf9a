"""Which rank writes each shard of a save. Rank 0 works it out for all, with no request."""

import itertools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tffs.checkpoints.distributed.merge import MergedState, RankSet, RankTensorInfo, TensorCopy
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.formats.native.rank_index import ShardedTensor, Writers
from tffs.checkpoints.formats.sharding import shard_count
from tffs.checkpoints.state.walk import Keys, place, walk
from tffs.formats.arrays import dtype_named


class RankState(NamedTuple):
    """What one rank has to save."""

    parts: list[str]
    """Trees whose union is its state, each with its tensors, as JSON.

    Most ranks have the same text for most parts, which is then parsed and merged once.
    """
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
    ranks_differ: bool


class _Replica(NamedTuple):
    """A rank's copy of one shard."""

    rank: int
    position: int
    """That of its TensorCopy, among the tensor's copies."""
    whole: tuple[int, int]
    """The same for the replicas that together make up one copy of the whole tensor."""


class SavePlanner:
    """Raises ValueError if the ranks lack a shard."""

    def __init__(self, states: Sequence[RankState]) -> None:
        self._size = len(states)
        self._merged = merged = _merge(states)
        # Tensors that are laid out alike share the work of finding who holds each shard.
        by_layout: defaultdict[Hashable, list[str]] = defaultdict(list)
        for name, (_, copies) in merged.tensors.items():
            by_layout[tuple((copy.holders, copy.info.layout) for copy in copies)].append(name)
        self._layouts = [
            (names, _find_replicas(states, *merged.tensors[names[0]]))
            for names in by_layout.values()
        ]
        self.compared: list[list[str]] = [[] for _ in states]
        """For each rank, its names for the tensors whose shard another rank holds too."""
        for names, replicas in self._layouts:
            copies_of = [merged.tensors[name][1] for name in names]
            for holders in replicas:
                for rank, position, _ in holders if len(holders) > 1 else ():
                    self.compared[rank] += [copies[position].name for copies in copies_of]

    def plan(self, digests: Sequence[Mapping[str, int]]) -> SavePlan:
        """`digests` has a hash of each rank's shard of each tensor in `compared`."""
        merged, tensors = self._merged, {}
        writes: list[dict[str, str]] = [{} for _ in range(self._size)]
        for names, replicas in self._layouts:
            copies_of = [merged.tensors[name][1] for name in names]
            infos = [copies[0].info for copies in copies_of]
            splits = tuple((axis, count) for axis, count in infos[0].splits)
            sizes = [math.prod(info.shape) * dtype_named(info.dtype).itemsize for info in infos]
            choices = spread(sizes, min(map(len, replicas)))
            usual = {at: tuple(each[at].rank for each in replicas) for at in set(choices)}
            shared = [holders for holders in replicas if len(holders) > 1]
            for name, copies, info, choice in zip(names, copies_of, infos, choices, strict=True):
                tensor = ShardedTensor(info.dtype, tuple(info.shape), splits, usual[choice])
                writers = [holders[choice] for holders in replicas]
                if any(len(set(_digests_of(each, copies, digests))) > 1 for each in shared):
                    writer_of = _choose_writers(replicas, copies, digests, choice)
                    own = _own_writers(replicas, writer_of, self._size)
                    tensor = tensor._replace(writers=next(filter(None, own)), copies=own)
                    writers = list(set(writer_of.values()))
                tensors[name] = tensor
                for rank, position, _ in writers:
                    writes[rank][copies[position].name] = name
        in_order = {name: tensors[name] for name in merged.tensors}
        state = state_json.to_text(walk(merged.tree, state_json.encode), merged.aliases)
        differ = merged.differences > 0 or any(each.copies for each in tensors.values())
        return SavePlan(state, in_order, writes, differ)


def spread(sizes: Sequence[int], count: int) -> list[int]:
    """Which of `count` takes each item. Each gets a run of neighbours, and about as many bytes."""
    total = 2 * sum(sizes) + 1
    ends = itertools.accumulate(sizes)
    return [(2 * end - size) * count // total for end, size in zip(ends, sizes, strict=True)]


def _merge(states: Sequence[RankState]) -> MergedState:
    by_text: defaultdict[str, list[int]] = defaultdict(list)
    for rank, state in enumerate(states):
        for text in state.parts:
            by_text[text].append(rank)
    trees = []
    rank_sets: dict[tuple[int, ...], RankSet] = {}
    for text, ranks in by_text.items():
        document, tensors = json.loads(text)
        rank_set = rank_sets.setdefault(key := tuple(ranks), RankSet(key, {}))
        rank_set.tensors.update((name, RankTensorInfo(*each)) for name, each in tensors.items())
        trees.append((state_json.decode(document)[0], rank_set))
    own = [(each.own_trees, RankSet((rank,), each.own_tensors)) for rank, each in enumerate(states)]
    return MergedState(trees, own)


def _find_replicas(
    states: Sequence[RankState], keys: Keys, copies: list[TensorCopy]
) -> list[list[_Replica]]:
    """The replicas of each shard. On a mesh, the nth holders of all shards make one whole."""
    count = shard_count(tuple((axis, count) for axis, count in copies[0].info.splits))
    replicas: list[list[_Replica]] = [[] for _ in range(count)]
    seen: Counter[tuple[int, int]] = Counter()
    holders = ((rank, at) for at, copy in enumerate(copies) for rank in copy.holders.ranks)
    for rank, position in sorted(holders):
        layout, state = copies[position].info.layout, states[rank]
        shard, mesh = (0, 0) if layout is None else (state.shards[layout], state.meshes[layout])
        if shard is not None:
            replicas[shard].append(_Replica(rank, position, (mesh, seen[mesh, shard])))
            seen[mesh, shard] += 1
    if not all(replicas):
        raise ValueError(
            f"Cannot save {place(keys)}: no rank of the group holds shard "
            f"{replicas.index([])} of its {count}. Pass a group that covers its mesh, and give "
            "the tensor the same shape and placements on every rank of that mesh"
        )
    return replicas


def _digests_of(
    holders: list[_Replica], copies: list[TensorCopy], digests: Sequence[Mapping[str, int]]
) -> Iterator[int | None]:
    return (digests[rank].get(copies[position].name) for rank, position, _ in holders)


def _choose_writers(
    replicas: list[list[_Replica]],
    copies: list[TensorCopy],
    digests: Sequence[Mapping[str, int]],
    choice: int,
) -> dict[_Replica, _Replica]:
    """For each replica, the one that writes its bytes. Equal replicas are written once."""
    writer_of: dict[_Replica, _Replica] = {}
    for holders in replicas:
        equal: defaultdict[int | None, list[_Replica]] = defaultdict(list)
        for holder, digest in zip(holders, _digests_of(holders, copies, digests), strict=True):
            equal[digest].append(holder)
        for each in equal.values():
            writer_of |= dict.fromkeys(each, each[choice % len(each)])
    return writer_of


def _own_writers(
    replicas: list[list[_Replica]], writer_of: dict[_Replica, _Replica], size: int
) -> tuple[Writers | None, ...]:
    """For each rank, the writers of the whole that its replica is part of."""
    firsts = [writer_of[holders[0]].rank for holders in replicas]  # If the group lacks the rest.
    wholes: defaultdict[Hashable, list[int]] = defaultdict(firsts.copy)
    for shard, holders in enumerate(replicas):
        for holder in holders:
            wholes[holder.whole][shard] = writer_of[holder].rank
    writers = {whole: tuple(ranks) for whole, ranks in wholes.items()}
    of_rank = {holder.rank: writers[holder.whole] for holder in writer_of}
    return tuple(map(of_rank.get, range(size)))
