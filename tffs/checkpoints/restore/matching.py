"""Pairs each tensor of `into=` with the saved tensor at its place, and checks that they fit."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy

from tffs.checkpoints.distributed.process_groups import Shard, shard_of
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.wrappers import DESCRIPTION, misfit, wrapper_parts
from tffs.checkpoints.formats.sharding import shard_box, shard_count
from tffs.checkpoints.frameworks.destination import is_jax_array
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.readers.checkpoint import Tree
from tffs.checkpoints.readers.rank_files import RanksTensor
from tffs.checkpoints.restore.differing import CopyChooser
from tffs.checkpoints.restore.fill import FillTarget
from tffs.checkpoints.restore.selection import prefixes
from tffs.checkpoints.restore.user_classes import pair_keys
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.references import search
from tffs.checkpoints.state.stored import TensorRef, TensorWithAttributes
from tffs.checkpoints.state.walk import ABSENT, Keys, Node, children, place, plain_key, walk
from tffs.checkpoints.tensors.entries import Entry


class _OwnValue:
    """The key that leads from a PerRank of `into=` to this rank's value."""

    def __repr__(self) -> str:
        return "PerRank"


_OWN = _OwnValue()

# Stands for the saved value below a PerRank that another number of ranks saved.
_OTHER_WORLD_SIZE = object()

# Places that DDP, torch.compile and `get_state_dict` name otherwise than a saved object does.
_RENAMED = re.compile(r"\b(module|_orig_mod)\.|\['state'\]")


@dataclass(frozen=True)
class IntoOptions:
    """What `keys=`, `strict=` and `cast=` ask of `into=`."""

    names: Sequence[str] | None
    strict: bool
    cast: bool

    def is_chosen(self, keys: Keys) -> bool:
        if self.names is None:
            return True
        return not self._wanted.isdisjoint(prefixes(".".join(str(plain_key(k)) for k in keys)))

    @cached_property
    def _wanted(self) -> set[str]:
        return set(map(str, self.names or ()))


class Matching:
    """The result of walking `into` beside a stored tree. All places are those of the tree."""

    def __init__(
        self,
        into: Any,
        tree: Tree,
        options: IntoOptions,
        ranks: Ranks,
        path: str,
        copies: CopyChooser,
        lenient: Collection[int],
    ) -> None:
        self.tensors: dict[Keys, Any] = {}
        """The user's own object for each place that it fills."""
        self.shared_places: list[Keys] = []
        """Those of the places that are not inside a PerRank."""
        self.containers: set[Keys] = set()
        """The places where `into` has anything else."""
        self.used: set[Hashable] = set()
        """The keys of the entries that fill those tensors."""
        self.targets: dict[Hashable, FillTarget] = {}
        """What to read. A key means the same bytes on every rank."""
        self.by_place: dict[Keys, FillTarget] = {}
        """The same by its place in `into`, and with each tied tensor that was saved apart."""
        self._tree, self._ranks, self._path = tree, ranks, path
        self._copies, self._options, self._lenient = copies, options, lenient
        self._by_memory: dict[Hashable, Entry] = {}
        self._unpaired: list[tuple[Keys, Any]] = []
        self._unsaved: list[tuple[Keys, Hashable]] = []
        self._has_shards = False
        self._fresh_optimizers: list[Keys] = []
        walk(into, self._visit, ((), tree.root))
        if self._has_shards and self._fresh_optimizers:
            raise ValueError(
                f"Cannot restore {place(self._fresh_optimizers[0])} of {path!r}: the dict of a "
                "fresh optimizer does not show how to shard its state. Put the optimizer itself "
                "at that place of into="
            )
        for keys, identity in self._unsaved:
            if identity not in self._by_memory:  # Hugging Face saves one name of a tied tensor.
                self._saved_entry(keys, ABSENT)

    def check_complete(self, used_by_any: Collection[Hashable]) -> None:
        """Raise if a part that `into` covers has a saved tensor that no rank fills."""
        entries = self._tree.entries
        filled = {entries[key] for key in used_by_any if key in entries} if self._unpaired else ()

        def is_left(ref: TensorRef) -> bool:
            return ref.kind != "bytes" and entries[ref.key] not in filled

        if places := [
            place(keys)
            for keys, saved in self._unpaired
            if any(map(is_left, search(saved, (TensorRef,))[0]))
        ]:
            raise KeyError(
                f"into= has no tensor for {first_few(places)} of {self._path!r}. Choose parts with "
                "keys=, or pass strict=False to get such tensors as new ones"
            )

    def _visit(self, node: Node) -> None:
        """The context is the place and the value in the stored tree."""
        like, (keys, saved) = node.value, node.context
        if type(saved) is TensorWithAttributes:
            node.context = keys, (saved := saved.args)
        if isinstance(like, PerRank):
            is_usable = len(like.values) == like._world_size
            own = like.value if is_usable else like.values[0]
            saved = self._own_value(saved) if is_usable else _OTHER_WORLD_SIZE
            node.visit_child(_OWN, own, ((*keys, self._ranks.rank), saved))
            return
        if parts := children(like):
            stored, before = children(saved), len(self.tensors)
            pairs = pair_keys(like, saved, node.keys, has_str_keys=self._tree.has_str_keys)
            missing = saved if saved is _OTHER_WORLD_SIZE else ABSENT
            unpaired = len(self._unpaired)
            for key, part in parts.items():
                saved_key = pairs.get(key, ABSENT)
                node.visit_child(key, part, ((*keys, saved_key), stored.get(saved_key, missing)))
            if id(like) in self._lenient and self._lacks_sharded_state(parts, stored):
                self._fresh_optimizers.append(node.keys)
            # An optimizer makes its state as it steps, and takes new tensors.
            if _is_optimizer(saved) or id(like) in self._lenient:
                del self._unpaired[unpaired:]
            elif self._options.strict and len(pairs) < len(stored) and len(self.tensors) > before:
                self._note_unpaired(keys, stored, set(pairs.values()))
        elif (saved is not ABSENT and saved is not None) or self._options.is_chosen(node.keys):
            self._match_leaf(node)
        if keys not in self.tensors:
            self.containers.add(keys)

    def _lacks_sharded_state(self, own: Mapping[Any, Any], stored: Mapping[Any, Any]) -> bool:
        """Whether it is an optimizer's dict that would get whole tensors for sharded ones."""
        held, saved = children(own.get("state")), children(stored.get("state"))
        groups = map(children, children(own.get("param_groups")).values())
        keys = [key for group in groups for key in group.get("params", ())]
        refs, _ = search([saved.get(key) for key in keys if key not in held], (TensorRef,))
        entries = (self._tree.entries[ref.key] for ref in refs)
        return any(isinstance(each, RanksTensor) and each.sharded.splits for each in entries)

    def _note_unpaired(self, keys: Keys, stored: Mapping[Any, Any], paired: set[Any]) -> None:
        """Note the saved children that `into` should have too.

        At the top of a state, `into` may leave out whole parts, such as the optimizer. But a tensor
        beside its own tensors is no such part, and nor is "layer2" beside its "layer1".
        """
        has_tensors = not keys and any((key,) in self.tensors for key in paired)
        stems = set() if keys else set(map(_without_numbers, paired))
        for key, part in stored.items():
            if key in paired or _is_optimizer(part):
                continue
            if keys or (has_tensors and type(part) is TensorRef) or _without_numbers(key) in stems:
                self._unpaired.append(((*keys, key), part))

    def _own_value(self, saved: Any) -> Any:
        if not isinstance(saved, PerRank):
            return ABSENT
        is_same_size = len(saved.values) == self._ranks.size
        return saved.values[self._ranks.rank] if is_same_size else _OTHER_WORLD_SIZE

    def _match_leaf(self, node: Node) -> None:
        value, (keys, saved) = node.value, node.context
        if isinstance(value, numpy.generic) or is_jax_array(value):  # These cannot be changed.
            return
        try:
            if hasattr(value, "state_dict"):
                raise TypeError("it has no load_state_dict(). Pass its state_dict()")
            shard = shard_of(value) if self._ranks.is_group else None
            self._has_shards |= shard is not None
            if (parts := wrapper_parts(value, shard)) is None:
                is_filled = self._match_tensor(node.keys, shard or value, keys, saved)
            else:
                is_filled = self._match_wrapper(node, shard.local if shard else value, parts)
        except TypeError as error:
            raise TypeError(f"Cannot restore {place(node.keys)}: {error}") from None
        if is_filled:
            self.tensors[keys] = value
            if _OWN not in node.keys:
                self.shared_places.append(keys)

    def _match_wrapper(self, node: Node, wrapper: Any, parts: dict[str, Any]) -> bool:
        keys, saved = node.context
        if saved is ABSENT or saved is _OTHER_WORLD_SIZE:
            return self._saved_entry(node.keys, saved) is not None
        stored, description = children(saved), parts.pop(DESCRIPTION)
        if (other := misfit(wrapper, description, stored)) or not stored.keys() >= set(parts):
            raise ValueError(
                f"Cannot restore {place(node.keys)}: it is a {description}, and "
                f"{other or 'another kind of value'} in {self._path!r}. Build and "
                "shard it as it was saved, or leave it out of into= to get its inner tensors"
            )
        for name, part in parts.items():
            self._match_tensor((*node.keys, name), part, (*keys, name), stored[name])
        return True

    def _match_tensor(self, own_keys: Keys, value: Any, keys: Keys, saved: Any) -> bool:
        """Returns whether the value, which may be a Shard, is a tensor that is to be filled."""
        is_shard = isinstance(value, Shard)
        if (tensor := LiveTensor.of(value.local if is_shard else value)) is None:
            return False
        if not tensor.is_writable:
            raise TypeError("it is read-only, or its elements share memory")
        if saved is ABSENT:
            # An empty shard has no address that would show a tie, so other ranks judge it.
            if not is_shard or tensor.info.nbytes or 0 in value.shape:
                self._unsaved.append((own_keys, tensor.identity))
            return False
        if (entry := self._saved_entry(own_keys, saved)) is None:
            return False
        shard, info = value if is_shard else Shard(value, tensor.info.shape, (), 0), entry.info
        is_cast = info.dtype != tensor.info.dtype
        if info.shape != shard.shape or (is_cast and not self._options.cast):
            raise ValueError(
                f"Cannot restore {place(own_keys)}: it is {tensor.info.dtype} of shape "
                f"{list(shard.shape)}, and {info.dtype} of shape {list(info.shape)} "
                f"in {self._path!r}{'. cast=True converts it' * (info.shape == shard.shape)}"
            )
        self.used.add(saved.key)
        if shard.number is None:  # This rank is outside the tensor's mesh.
            return True
        entry = self._copies.for_shard(entry, shard.splits, own_keys)
        box = shard_box(shard.shape, shard.splits, shard.number)
        is_sole = _OWN in own_keys or shard_count(shard.splits) == self._ranks.size
        cast_name = f"{place(own_keys)} of {self._path!r}" if is_cast else None
        target, identity = FillTarget(entry, box, tensor, is_sole, cast_name), tensor.identity
        if identity not in self._by_memory:
            self._by_memory[identity] = entry
            self.targets[keys, saved.key, box, tensor.info.dtype] = self.by_place[own_keys] = target
        elif self._by_memory[identity] != entry:
            self.by_place[own_keys] = target
        return True

    def _saved_entry(self, keys: Keys, saved: Any) -> Entry | None:
        """None if the checkpoint has no tensor there, and that is allowed."""
        if type(saved) is TensorRef and saved.kind != "bytes":
            if not (problem := self._tree.entries[saved.key].problem):
                return self._tree.entries[saved.key]
            raise KeyError(
                f"Cannot restore the tensor {place(keys)}: {self._path!r} has a tensor that cannot "
                f"be loaded ({problem}) there"
            )
        if not self._options.strict:
            return None
        if saved is _OTHER_WORLD_SIZE:
            raise ValueError(
                f"Cannot restore the tensor {place(keys)}: {self._path!r} was saved at another "
                "world size. Leave the PerRank out of into=, or pass strict=False, and then choose "
                "from the .values of the one that is returned"
            )
        has = "bytes" if type(saved) is TensorRef else f"a {type(saved).__name__}"
        advice = "strict=False leaves it as it is"
        if saved is ABSENT and _RENAMED.search(place(keys)):
            advice = f"Put the module or optimizer itself in into=, not its dict. Or {advice}"
        raise KeyError(
            f"Cannot restore the tensor {place(keys)}: {self._path!r} has "
            f"{'nothing' if saved is ABSENT else has} there. {advice}"
        )


def _is_optimizer(saved: Any) -> bool:
    """Whether it is the `state_dict()` of one of torch's optimizers."""
    return isinstance(saved, dict) and "param_groups" in saved


def _without_numbers(key: Any) -> str:
    return re.sub(r"\d+", "0", str(key))
