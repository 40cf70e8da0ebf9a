"""The objects in `into=`: their states stand in for them, and are handed back once filled."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from tffs.checkpoints.distributed.process_groups import shard_of
from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.distributed.wrappers import DESCRIPTION
from tffs.checkpoints.formats.torch.torch_save import WRAPPER_KEY
from tffs.checkpoints.frameworks import objects
from tffs.checkpoints.frameworks.torch_internals import EXTRA_STATE, flatten_wrapper
from tffs.checkpoints.readers.checkpoint import Tree
from tffs.checkpoints.restore.matching import IntoOptions
from tffs.checkpoints.restore.user_classes import pair_keys
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.stored import TensorRef
from tffs.checkpoints.state.walk import Keys, Node, children, place, walk, with_children
from tffs.checkpoints.tensors.entries import TensorInfo

_Load = Callable[[Any], object]


class Objects:
    """Changes no object until `load`.

    A module's tensors must match the saved ones. Any other object may make or resize tensors as it
    works, so it is *lenient*: it gets a new tensor wherever it has none that fits.
    """

    def __init__(
        self, into: Any, tree: Tree, options: IntoOptions, ranks: Ranks, path: str
    ) -> None:
        self.lenient: set[int] = set()
        """The ids of the containers in `template` that may lack saved tensors."""
        self._tree, self._options, self._path = tree, options, path
        self._rank, self._size = ranks.rank, ranks.size
        self._loads: list[tuple[Keys, _Load]] = []
        self.template = walk(into, self._visit, (tree.root, False))
        """`into`, with a state in place of each object."""

    def load(self, state: Any) -> None:
        """Give each object its part of the restored state."""
        for keys, load in self._loads:
            part = state
            for key in keys:
                part = part.value if isinstance(part, PerRank) else children(part)[key]
            try:
                load(part)
            except Exception as error:
                error.add_note(f"This is from restoring {place(keys)} of {self._path!r}")
                raise

    def _visit(self, node: Node) -> Any:
        """The context is the saved value or None, and whether the place is lenient."""
        value, (saved, is_lenient) = node.value, node.context
        if objects.is_stateful(value):
            return self._visit_object(node)
        if isinstance(value, PerRank) and len(value.values) == value._world_size:
            has_own = isinstance(saved, PerRank) and len(saved.values) == self._size
            context = saved.values[self._rank] if has_own else None, is_lenient
            own = node.visit_child(self._rank, value.value, context)
            return value if own is value.value else PerRank(own)
        if not (parts := children(value)):
            return None if is_lenient and self._is_misfit(value, saved) else value
        pairs = pair_keys(value, saved, node.keys, has_str_keys=self._tree.has_str_keys)
        stored, visited = children(saved), {}
        for key, part in parts.items():
            is_extra = type(key) is str and key.endswith(EXTRA_STATE)
            context = stored[pairs[key]] if key in pairs else None, is_lenient or is_extra
            visited[key] = node.visit_child(key, part, context)
        if any(visited[key] is not part for key, part in parts.items()):
            is_foreign = isinstance(value, Mapping) and not isinstance(value, dict)
            value = visited if is_foreign else with_children(value, visited)
        if is_lenient:
            self.lenient.add(id(value))
        return value

    def _visit_object(self, node: Node) -> Any:
        value, (saved, _) = node.value, node.context
        if saved is None:
            if self._options.strict and self._options.is_chosen(node.keys) and value.state_dict():
                raise KeyError(
                    f"Cannot restore the {type(value).__name__} {place(node.keys)}: {self._path!r} "
                    "has nothing there for this rank. strict=False leaves it as it is"
                )
            return None
        state, load = value.state_dict(), value.load_state_dict
        if is_module := objects.is_module(value):
            state, load = _module_state(value, state, children(saved))
        elif objects.is_optimizer(value) and {"state", "param_groups"} <= children(state).keys():
            state = self._optimizer_state(node, state)
        template = node.visit_as(state, (saved, not is_module))
        self._loads.append((node.keys, load))
        return template

    def _optimizer_state(self, node: Node, own: dict[str, Any]) -> dict[str, Any]:
        """Its state under the saved keys, for just the parameters that have a saved one."""
        optimizer, saved, state = node.value, children(node.context[0]), {}
        groups, stored = saved.get("param_groups", ()), children(saved.get("state"))
        sizes, saved_sizes = (
            [len(group["params"]) for group in each] for each in (own["param_groups"], groups)
        )
        if sizes != saved_sizes:
            raise ValueError(
                f"Cannot restore {place(node.keys)}: its groups have {sizes} parameters, and "
                f"{saved_sizes} in {self._path!r}. Build it as it was, or leave it out of into="
            )
        # As in torch, parameters are paired by their order. `get_state_dict` saves them by name.
        for at, group in enumerate(optimizer.param_groups):
            keys = zip(own["param_groups"][at]["params"], groups[at]["params"], strict=True)
            for parameter, (key, saved_key) in zip(group["params"], keys, strict=True):
                if parts := stored.get(saved_key):
                    held = own["state"].get(key)
                    state[saved_key] = held or self._new_state(optimizer, group, parameter, parts)
        return {**own, "state": state}

    def _new_state(self, optimizer: Any, group: Any, parameter: Any, saved: Any) -> Any:
        """Tensors that are laid out like the parameter. Others, such as `step`, are loaded anew."""
        torch, state, is_sharded = sys.modules["torch"], {}, shard_of(parameter) is not None
        for name, part in children(saved).items():
            info = self._info(part)
            is_wrapper = DESCRIPTION in children(part) or WRAPPER_KEY in children(part)
            if info and info.shape == parameter.shape and name != "step":
                dtype = getattr(torch, info.dtype)
                is_cast = self._options.cast and dtype.is_floating_point
                state[name] = torch.empty_like(parameter, dtype=None if is_cast else dtype)
            elif is_wrapper or (is_sharded and info and info.shape):
                # Only the optimizer knows how it quantizes or shards such a tensor.
                return objects.first_state(optimizer, group, parameter)
        return state

    def _info(self, saved: Any) -> TensorInfo | None:
        return self._tree.entries[saved.key].info if type(saved) is TensorRef else None

    def _is_misfit(self, value: Any, saved: Any) -> bool:
        """Whether it is a tensor that a new one must replace. None can replace a sharded one."""
        if not hasattr(value, "dtype") or not hasattr(value, "shape"):
            return False
        if saved is not None and (shard_of(value) or flatten_wrapper(value)):
            return False
        if (info := self._info(saved)) is None or info.shape != value.shape:
            return True
        return not self._options.cast and info.dtype != str(value.dtype).removeprefix("torch.")


def _module_state(module: Any, own: Any, saved: Mapping[Any, Any]) -> tuple[Any, _Load]:
    """Its state under the saved names, and how to load that."""
    unwrap = objects.name_unwrapper(module)
    names = {name: name if name in saved else unwrap(name) for name in own}

    def load(restored: Mapping[str, Any]) -> None:
        # What was not restored keeps its own value. So a tied weight needs only one saved name.
        values = {name: restored.get(names[name], part) for name, part in own.items()}
        with objects.changing(own.values()):
            module.load_state_dict(with_children(own, values))

    return {names[name]: part for name, part in own.items()}, load
