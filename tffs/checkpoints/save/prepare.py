"""The first half of a save, which makes no request: from a state to the file that a rank writes."""

import json
import secrets
from typing import Any

import xxhash

from tffs.checkpoints.distributed.merge import RankTensorInfo
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.save_plan import RankState, check_replicas, plan_save
from tffs.checkpoints.formats.native import state_json
from tffs.checkpoints.formats.sharding import Splits
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.save.collect import CollectedState
from tffs.checkpoints.save.group_save import GroupSave
from tffs.checkpoints.save.state_file import StateFile
from tffs.core.runtime import log

# Copies of a larger tensor are compared by a sample, since every rank would have to read it all.
_COMPARED_WHOLE_BYTES = 1 << 20
_SAMPLE_ELEMENTS = 4096


def prepare_save(ranks: Ranks, state: Any, description: str) -> tuple[GroupSave | None, StateFile]:
    """The file that this rank is to write, and in a group, what the ranks have agreed on."""
    if not ranks.is_group:
        return None, _single_file(state)
    collected, plans = CollectedState(state, ranks.rank), []

    def plan_for_all(states: list[RankState]) -> list[tuple[Any, ...]]:
        plans.append(plan := plan_save(states))
        token, differing = secrets.token_hex(8), first_few(plan.differing)
        shared = token, differing, any(plan.compared)
        return [(*own, *shared) for own in zip(plan.writes, plan.compared, strict=True)]

    writes, compared, token, differing, must_compare = ranks.scatter(
        _rank_state(collected), plan_for_all
    )
    if must_compare:  # Two meshes hold replicas in data parallelism, but not in pipeline stages.
        own = {shard: _fingerprint(collected.tensors[name]) for name, shard in compared.items()}
        ranks.decide(own, check_replicas)
    if differing:
        log.warning(
            "The ranks have different values for %s, and %s gets the lowest rank's. "
            "To keep each rank's own, wrap it in tffs.PerRank",
            differing,
            description,
        )
    mine = ((writes[name], tensor) for name, tensor in collected.tensors.items() if name in writes)
    tensors = {name: tensor for name, tensor in mine if tensor.info.nbytes}
    group = GroupSave(ranks, token, next(iter(plans), None), collected.metadata)
    return group, StateFile(tensors, {})


def _single_file(state: Any) -> StateFile:
    """The file of a process that saves the whole state by itself."""
    collected = CollectedState(state, None)
    aliases = {name: first for name, first in collected.tied_to.items() if name != first}
    stored = {name: tensor for name, tensor in collected.tensors.items() if name not in aliases}
    text = state_json.to_text(collected.tree, aliases)
    return StateFile(stored, {state_json.METADATA_KEY: text, **collected.metadata})


def _rank_state(collected: CollectedState) -> RankState:
    layouts: dict[tuple[Splits, int | None, int], int] = {}
    shared: dict[str, RankTensorInfo] = {}
    own: dict[str, RankTensorInfo] = {}
    for name, tensor in collected.tensors.items():
        info = RankTensorInfo(
            tensor.info.dtype, tensor.info.shape, (), None, collected.tied_to[name], None
        )
        if shard := collected.shards.get(name):
            layout = layouts.setdefault((shard.splits, shard.number, shard.mesh), len(layouts))
            shared[name] = info._replace(shape=shard.shape, splits=shard.splits, layout=layout)
        elif name in collected.own:
            own[name] = info
        else:
            shared[name] = info._replace(fingerprint=_fingerprint(tensor))
    numbers, meshes = [number for _, number, _ in layouts], [mesh for _, _, mesh in layouts]
    return RankState(
        json.dumps([collected.tree, shared]), numbers, meshes, collected.own_trees, own
    )


def _fingerprint(tensor: LiveTensor) -> int:
    """A hash that shows when the ranks' copies of a tensor differ."""
    if tensor.info.nbytes > _COMPARED_WHOLE_BYTES:
        shape = tensor.info.shape
        each = round(_SAMPLE_ELEMENTS ** (1 / sum(size > 1 for size in shape)))
        sample = tuple(slice(None, None, -(-size // each)) for size in shape)
        tensor = LiveTensor.of(tensor.value[sample]) or tensor
    digest = xxhash.xxh3_64()
    for chunk in tensor.chunks():
        digest.update(chunk)
    return digest.intdigest()
