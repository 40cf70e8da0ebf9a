"""Objects that give and take their own state, such as modules, optimizers and loaders."""

import contextlib
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tffs.checkpoints.frameworks.torch_internals import COMPILED_MODULE
from tffs.checkpoints.state.walk import with_children


def is_stateful(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.nn.Module)


def is_optimizer(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.optim.Optimizer)


def changing(values: Iterable[Any]) -> Any:
    """torch changes a tensor that was made under `inference_mode` only under that mode."""
    torch = sys.modules.get("torch")
    if torch and any(isinstance(each, torch.Tensor) and each.is_inference() for each in values):
        return torch.inference_mode()
    return contextlib.nullcontext()


def state_of(value: Any) -> Any:
    """Its `state_dict()`. A module's names are the same whether or not it is wrapped."""
    state = value.state_dict()
    if not is_module(value):
        return state
    rename = name_unwrapper(value)
    result = with_children(state, {rename(name): part for name, part in state.items()})
    if metadata := getattr(state, "_metadata", None):
        result._metadata = with_children(metadata, {rename(n): v for n, v in metadata.items()})
    return result


def name_unwrapper(module: Any) -> Callable[[str], str]:
    """A function that takes out of a name what DDP and `torch.compile` have added to it."""
    nn = sys.modules["torch"].nn
    wrapped = {
        (*filter(None, name.split(".")), "module")
        for name, each in module.named_modules()
        if isinstance(each, nn.DataParallel | nn.parallel.DistributedDataParallel)
    }

    def rename(name: str) -> str:
        parts = tuple(name.split("."))
        kept = (part for end, part in enumerate(parts, 1) if parts[:end] not in wrapped)
        return ".".join(part for part in kept if part != COMPILED_MODULE)

    return rename


def first_state(optimizer: Any, group: dict[str, Any], parameter: Any) -> dict[str, Any]:
    """What a first step would keep for a parameter. Stand-ins take it, so nothing changes."""
    torch = sys.modules["torch"]
    while "param_groups" not in vars(optimizer):  # Accelerate's wrapper only forwards them.
        optimizer = optimizer.optimizer
    stand_in = torch.zeros_like(parameter, requires_grad=True)
    stand_in.grad = torch.zeros_like(parameter)
    trial = object.__new__(type(optimizer))
    groups = [{**group, "params": [stand_in]}]
    vars(trial).update(vars(optimizer), state=defaultdict(dict), param_groups=groups)
    with torch.no_grad():
        inspect.unwrap(type(trial).step)(trial)  # Its decorator would run the user's hooks.
    return dict(trial.state[stand_in])
