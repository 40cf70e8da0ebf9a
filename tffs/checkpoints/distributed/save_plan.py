"""Which rank writes and which reads each byte. Pure functions, which rank 0 runs for all."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tffs.checkpoints.distributed.merge import Held, Holder, merge_states
from tffs.checkpoints.formats.native import state_json as state_tree
from tffs.checkpoints.formats.native.rank_index import Sharded
from tffs.checkpoints.formats.native.sharding import shard_count
from tffs.checkpoints.state.user_classes import place
from tffs.formats.arrays import dtype_named


class Offer(NamedTuple):
    """What one rank has to save."""

    shared: str
    """Its tree and tensors, as JSON. Most ranks have the same text, which is then parsed once."""
    shards: list[int | None]
    """The shard that it holds of each `Held.layout`."""
    meshes: list[int]
    """Its mesh for each `Held.layout`."""
    own_trees: list[object]
    """What its `PerRank` values hold."""
    own_tensors: dict[str, Held]


class SavePlan(NamedTuple):
    state: str
    tensors: dict[str, Sharded]
    writes: list[dict[str, str]]
    """For each rank, the tensors whose shard it writes: its name for each, and the stored name."""
    differing: list[str]
    """The places where ranks hold different values, of which one is kept."""
    compared: list[dict[str, tuple[str, int]]]
    """For each rank, the tensors that another mesh has too: its name, and the place and shard."""


class Need(NamedTuple):
    """Bytes that a rank wants. Ranks that want the same bytes give them the same `key`."""

    key: Hashable
    nbytes: int
    writer: int | None
    """The rank whose own file has them."""


class Transfer(NamedTuple):
    """A rank gets the bytes from `source` (None: the store), and passes them on."""

    key: Hashable
    source: int | None
    targets: Sequence[int]


def plan_save(offers: Sequence[Offer]) -> SavePlan:
    """A ValueError if the ranks' states do not fit together."""
    alike: defaultdict[str, list[int]] = defaultdict(list)
    for rank, offer in enumerate(offers):
        alike[offer.shared].append(rank)
    trees = []
    for text, ranks in alike.items():
        tree, held = json.loads(text)
        trees.append((tree, Holder(ranks, {name: Held(*each) for name, each in held.items()})))
    own = [(each.own_trees, Holder([rank], each.own_tensors)) for rank, each in enumerate(offers)]
    merged = merge_states(trees, own)

    # Tensors that are laid out alike share the work of finding who holds each shard.
    by_layout: defaultdict[Hashable, list[str]] = defaultdict(list)
    for name, (_, copies) in merged.tensors.items():
        by_layout[tuple((holder, holder.held[its].layout) for holder, its in copies)].append(name)
    tensors: dict[str, Sharded] = {}
    writes: list[dict[str, str]] = [{} for _ in offers]
    compared: list[dict[str, tuple[str, int]]] = [{} for _ in offers]
    for names in by_layout.values():
        keys, copies = merged.tensors[names[0]]
        splits = tuple((axis, count) for axis, count in copies[0][0].held[copies[0][1]].splits)
        replicas: list[list[tuple[int, int]]] = [[] for _ in range(shard_count(splits))]
        by_mesh: defaultdict[int, dict[int, tuple[int, int]]] = defaultdict(dict)
        for position, (holder, its) in enumerate(copies):
            layout = holder.held[its].layout
            for rank in holder.ranks:
                if (shard := 0 if layout is None else offers[rank].shards[layout]) is not None:
                    replicas[shard].append((rank, position))
                    if layout is not None:
                        by_mesh[shard].setdefault(offers[rank].meshes[layout], (rank, position))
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
        described = [holder.held[its] for holder, its in (merged.tensors[n][1][0] for n in names)]
        sizes = [math.prod(held.shape) * dtype_named(held.dtype).itemsize for held in described]
        choices = spread(sizes, min(map(len, replicas)))
        writers = {choice: tuple(each[choice][0] for each in replicas) for choice in set(choices)}
        for name, held, choice in zip(names, described, choices, strict=True):
            tensors[name] = Sharded(held.dtype, tuple(held.shape), splits, writers[choice])
            its_names = [its for _, its in merged.tensors[name][1]]
            for rank, position in (each[choice] for each in replicas):
                writes[rank][its_names[position]] = name
    in_order = {name: tensors[name] for name in merged.tensors}
    state = state_tree.to_text(merged.tree, merged.aliases)
    return SavePlan(state, in_order, writes, merged.differing, compared)


def check_replicas(fingerprints: Sequence[dict[tuple[str, int], int]]) -> None:
    """Takes each rank's fingerprints of what `SavePlan.compared` gave it."""
    firsts: dict[tuple[str, int], int] = {}
    for rank, own in enumerate(fingerprints):
        for shard, fingerprint in own.items():
            if fingerprints[first := firsts.setdefault(shard, rank)][shard] != fingerprint:
                raise ValueError(
                    f"Cannot save {shard[0]}: ranks {first} and {rank} have different DTensors "
                    "there, on different meshes. Give each its own key, such as one that names "
                    "the pipeline stage, or use torch's get_state_dict, which names the parameters"
                )


def plan_reads(needs: Sequence[Iterable[Need]]) -> list[list[Transfer]]:
    """Each rank's part in what several ranks need. All take their parts in one order."""
    takers: defaultdict[Need, list[int]] = defaultdict(list)
    for rank, own in enumerate(needs):
        for need in own:
            takers[need].append(rank)
    by_takers: defaultdict[tuple[int, ...], list[Need]] = defaultdict(list)
    for need, ranks in takers.items():
        if len(ranks) > 1:
            by_takers[tuple(ranks)].append(need)
    transfers: list[list[Transfer]] = [[] for _ in needs]
    for group, shared in by_takers.items():
        positions = {rank: position for position, rank in enumerate(group)}
        sizes = [0 if need.writer in positions else need.nbytes for need in shared]
        for need, choice in zip(shared, spread(sizes, len(group)), strict=True):
            # Its writer has that file open anyway, so no rank opens more files in a larger job.
            first = choice if need.writer is None else positions.get(need.writer, choice)
            heap = group[first:] + group[:first]  # Each passes it on to two more.
            for at, rank in enumerate(heap):
                source = heap[(at - 1) // 2] if at else None
                transfers[rank].append(Transfer(need.key, source, heap[2 * at + 1 : 2 * at + 3]))
    return transfers


def spread(sizes: Sequence[int], count: int) -> list[int]:
    """Which of `count` takes each item. Each gets a run of neighbours, and about as many bytes."""
    total = 2 * sum(sizes) + 1
    ends = itertools.accumulate(sizes)
    return [(2 * end - size) * count // total for end, size in zip(ends, sizes, strict=True)]
