"""The first half of a save, which makes no request: from a state to the file that a rank writes."""

import json
import secrets
from typing import Any

from tffs.checkpoints.distributed.merge import RankTensorInfo
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.save_plan import RankState, SavePlan, SavePlanner
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.formats.sharding import Splits
from tffs.checkpoints.frameworks.live_sums import take_sums
from tffs.checkpoints.save.collect import CollectedState
from tffs.checkpoints.save.group_save import GroupSave
from tffs.checkpoints.save.state_file import StateFile
from tffs.checkpoints.state.walk import Keys, plain_key
from tffs.core.runtime import TaskGroup


def prepare_save(tasks: TaskGroup, ranks: Ranks, state: Any) -> tuple[GroupSave | None, StateFile]:
    """The file that this rank is to write, and in a group, what the ranks have agreed on.

    A shard that several ranks hold is hashed whole by each, before training can change it. The
    rank that writes it keeps those checksums for its file.
    """
    if not ranks.is_group:
        return None, _single_file(state)
    collected = CollectedState(state, ranks.rank)
    planners: list[SavePlanner] = []  # These two stay empty, except on rank 0.
    plans: list[SavePlan] = []

    def plan(digests: list[dict[str, int]]) -> list[dict[str, str]]:
        plans.append(planners[0].plan(digests))
        return plans[0].writes

    def merge(states: list[RankState]) -> list[tuple[str, list[str], dict[str, str] | None]]:
        planners.append(planner := SavePlanner(states))
        token = secrets.token_hex(8)
        writes = [None] * ranks.size if any(planner.compared) else plan([{}] * ranks.size)
        return [(token, *own) for own in zip(planner.compared, writes, strict=True)]

    token, compared, writes = ranks.scatter(_rank_state(collected, state), merge)
    sums = take_sums(tasks, {name: collected.tensors[name] for name in compared})
    if writes is None:
        digests = {name: int(each.digest, 16) for name, each in sums.items()}
        writes = ranks.scatter(digests, plan)
    names = [n for n, tensor in collected.tensors.items() if n in writes and tensor.info.nbytes]
    tensors = {writes[name]: collected.tensors[name] for name in names}
    own_sums = {writes[name]: sums[name] for name in names if name in sums}
    group = GroupSave(ranks, token, next(iter(plans), None), collected.metadata)
    return group, StateFile(tensors, {}, sums=own_sums)


def _single_file(state: Any) -> StateFile:
    """The file of a process that saves the whole state by itself."""
    collected = CollectedState(state, None)
    aliases = {name: first for name, first in collected.tied_to.items() if name != first}
    stored = {name: tensor for name, tensor in collected.tensors.items() if name not in aliases}
    text = state_json.to_text(collected.tree, aliases)
    return StateFile(stored, {state_json.METADATA_KEY: text, **collected.metadata})


def _rank_state(collected: CollectedState, state: Any) -> RankState:
    layouts: dict[tuple[Splits, int | None, int], int] = {}
    shared: dict[str, RankTensorInfo] = {}
    own: dict[str, RankTensorInfo] = {}
    for name, tensor in collected.tensors.items():
        info = RankTensorInfo(
            tensor.info.dtype, tensor.info.shape, (), None, collected.tied_to[name]
        )
        if shard := collected.shards.get(name):
            layout = layouts.setdefault((shard.splits, shard.number, shard.mesh), len(layouts))
            shared[name] = info._replace(shape=shard.shape, splits=shard.splits, layout=layout)
        elif name in collected.own:
            own[name] = info
        else:
            shared[name] = info
    numbers, meshes = [number for _, number, _ in layouts], [mesh for _, _, mesh in layouts]
    parts = [(collected.tree, shared)]
    if type(state) is dict and shared:  # So a loader's state does not set the whole model apart.
        by_key: dict[Keys, dict[str, RankTensorInfo]] = {(plain_key(key),): {} for key in state}
        for name, info in shared.items():
            by_key[collected.top_keys[name]][name] = info
        parts = list(zip(state_json.split_dict(collected.tree), by_key.values(), strict=True))
    return RankState(list(map(json.dumps, parts)), numbers, meshes, collected.own_trees, own)
