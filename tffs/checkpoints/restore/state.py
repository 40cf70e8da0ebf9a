"""Loads part of a state, into tensors that exist, or together with other ranks.

The state is built twice, so that this works for every format. The first time, it has a stand-in
for each tensor, and all is checked against that before any tensor is read or changed.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from tffs.checkpoints.distributed.process_groups import Shard, shard_of
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.native import state_json as state_tree
from tffs.checkpoints.formats.native.sharding import shard_box, shard_count
from tffs.checkpoints.frameworks.destination import Destination, Wanted, is_jax_array
from tffs.checkpoints.frameworks.live_tensor import Outgoing
from tffs.checkpoints.progress import ProgressOption
from tffs.checkpoints.readers.checkpoint import Archive, Load, listed
from tffs.checkpoints.restore.fill import Fresh, Target, fill_and_load
from tffs.checkpoints.restore.selection import (
    Keys,
    Mark,
    children,
    choose,
    instances,
    is_chosen,
    leaves,
    replaced,
)
from tffs.checkpoints.restore.template import match_fields, match_keys
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.user_classes import place, rebuild
from tffs.checkpoints.tensors.entries import Entry
from tffs.core.runtime import TaskGroup, log
from tffs.formats.errors import errors_with_path


@dataclass(frozen=True, slots=True, eq=False)
class _StandIn:
    number: int
    entry: Entry
    saved_as: str


def restore_state(
    tasks: TaskGroup,
    archive: Archive,
    load_state: Callable[[Load], Any],
    ranks: Ranks,
    names: Sequence[str] | None,
    into: Any,
    destination: Destination,
    progress: ProgressOption,
) -> Any:
    numbers = itertools.count()

    def stand_ins(wanted: Wanted) -> list[Any]:
        return [_StandIn(next(numbers), *each) for each in wanted]

    if archive.named_tree is not None:
        with errors_with_path(archive.path):
            state_tree.decode(archive.named_tree, lambda _: None)  # Finds any damage.
        names = match_fields(archive.named_tree, into, names)

    def load_matched(load: Load) -> Any:
        state = load_state(load)
        return match_keys(state, into) if archive.has_str_keys else state

    reported = len(archive.left_out)
    outline = choose(load_matched(stand_ins), names, archive.path)
    del archive.left_out[reported:]  # The second time reports the same.
    changes, targets = _match(outline, into, names, ranks, archive.path)
    shared_places = [keys for keys in changes if Mark.OWN not in keys]
    filled = ranks.decide(shared_places, lambda all_places: set().union(*all_places))
    changes = dict.fromkeys(filled, Mark.ABSENT) | changes  # Other ranks' tensors are not read.

    def arranged(state: Any) -> Any:
        state = replaced(state, changes, into, ranks.rank)
        return None if state is Mark.ABSENT else state

    rebuild(into, result := arranged(outline))  # Raises if the data does not fit a class.
    unplaced, fresh = _left_to_load(outline, result)
    if unplaced and into is not None:
        log.warning(
            "into= has no tensor for %s of %s, so they are returned as new ones. keys= leaves "
            "them unread",
            listed([f"{name!r:.200}" for name in unplaced]),
            archive.path,
        )
    loaded = fill_and_load(tasks, archive, ranks, targets, fresh, destination, progress)
    state = load_matched(lambda wanted: [loaded.get(entry) for entry, _ in wanted])
    state = arranged(choose(state, names, archive.path))
    for _, each in instances(state, PerRank):
        each._rank, each._world_size = ranks.rank, ranks.size
    return rebuild(into, state)


def _left_to_load(saved: Any, arranged: Any) -> tuple[list[str], Fresh]:
    """The names of the tensors that could have been filled, and all that must be loaded.

    That includes this rank's own values, even if it fills them, as it reads them for the others.
    """
    left = [each for each in instances(arranged, _StandIn) if isinstance(each[1], _StandIn)]
    own = [each.values for _, each in instances(saved, PerRank)]
    fresh = {s.number: (s.entry, s.saved_as) for _, s in (*left, *instances(own, _StandIn))}
    return [name for name, each in left if each.saved_as in ("numpy", "torch")], fresh


def _match(
    outline: Any, into: Any, names: Sequence[str] | None, ranks: Ranks, path: str
) -> tuple[dict[Keys, Any], dict[Hashable, Target]]:
    """The tensors of `into` by their places, and what to fill them with."""
    changes: dict[Keys, Any] = {}
    by_memory: dict[Hashable, tuple[Keys, Target]] = {}
    unfilled = []
    for keys, value, shard, tensor in _tensors_in(into, names, ranks):
        if (saved := _saved_at(outline, keys, ranks, path)) is None:
            unfilled.append(place(keys))
            continue
        info = saved.entry.info
        if (info.dtype, info.shape) != (tensor.info.dtype, shard.shape):
            raise ValueError(
                f"Cannot restore {place(keys)}: it is {tensor.info.dtype} of shape "
                f"{list(shard.shape)}, and {info.dtype} of shape {list(info.shape)} in {path!r}"
            )
        changes[keys] = value
        if shard.number is not None:
            box = shard_box(shard.shape, shard.splits, shard.number)
            is_sole = Mark.OWN in keys or shard_count(shard.splits) == ranks.size
            target = Target(saved.entry, box, tensor, is_sole)
            first_keys, first = by_memory.setdefault(tensor.identity, (keys, target))
            if first.entry != target.entry and tensor.info.nbytes:
                log.warning(
                    "%s and %s share memory, but not in %s. Both get the values of the first",
                    place(first_keys),
                    place(keys),
                    path,
                )
    if unfilled:
        log.warning(
            "Did not fill %s: %s was saved at another world size. The returned PerRank has the "
            "saved ones in .values",
            listed(unfilled),
            path,
        )
    return changes, {(keys, target.box): target for keys, target in by_memory.values()}


def _tensors_in(
    into: Any, names: Sequence[str] | None, ranks: Ranks
) -> Iterator[tuple[Keys, Any, Shard, Outgoing]]:
    """Those that can be changed. NumPy's scalars and JAX's arrays come back as new ones."""
    for keys, value in leaves(into):
        if not is_chosen(keys, names) or isinstance(value, numpy.generic) or is_jax_array(value):
            continue
        try:
            if hasattr(value, "state_dict"):
                raise TypeError(f"it is a {type(value).__name__}. Pass its state_dict()")
            shard = shard_of(value) if ranks.is_group else None
            if (tensor := Outgoing.of(shard.local if shard else value)) is None:
                continue
            if not tensor.is_writable:
                raise TypeError("it is read-only, or its elements share memory")
        except TypeError as error:
            raise TypeError(f"Cannot restore {place(keys)}: {error}") from None
        yield keys, value, shard or Shard(value, tensor.info.shape, (), 0), tensor


def _saved_at(outline: Any, keys: Keys, ranks: Ranks, path: str) -> _StandIn | None:
    """None inside a PerRank of another world size, where no value is this rank's."""
    saved = outline
    for key in keys:
        if key is Mark.OWN and isinstance(saved, PerRank):
            if len(saved.values) != ranks.size:
                return None
            saved = saved.values[ranks.rank]
        elif isinstance(saved, list | tuple) and type(key) is int and key < len(saved):
            saved = saved[key]  # With no dict of all its items made for each of them.
        else:
            saved = (children(saved) or {}).get(key, Mark.ABSENT)
    if not isinstance(saved, _StandIn) or saved.saved_as == "bytes":
        kind = "bytes" if isinstance(saved, _StandIn) else type(saved).__name__
        has = "nothing" if saved is Mark.ABSENT else f"a {kind}"
        raise KeyError(f"Cannot restore the tensor {place(keys)}: {path!r} has {has} there")
    return saved
