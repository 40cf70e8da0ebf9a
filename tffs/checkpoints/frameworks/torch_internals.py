"""Every private name of torch that tffs relies on. Check these first against a new torch."""

import os
import re
import sys
from datetime import timedelta
from typing import Any

_OLDEST = 2, 6

COMPILED_MODULE = "_orig_mod"
"""The child of a `torch.compile` wrapper, which shows in the names of its weights."""

EXTRA_STATE = "_extra_state"
"""Ends the name of what a module's `get_extra_state` returns."""


def require_supported(what: str) -> None:
    """Raise if torch is older than the names here are."""
    version = str(sys.modules["torch"].__version__)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise ImportError(f"{what} needs torch {oldest} or later, not {version}. Upgrade torch")


def is_wrapper_subclass(tensor: Any) -> bool:
    """Whether its data lies in other tensors, as a DTensor's does."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def flatten_wrapper(value: Any) -> tuple[dict[str, Any], Any] | None:
    """A wrapper subclass's inner tensors by name, and its settings. None for any other value."""
    if not hasattr(type(value), "__tensor_flatten__"):
        return None
    # The inner tensors of these are not all of the value, or not yet.
    if type(value).__name__ in ("DTensor", "AsyncCollectiveTensor") or value.is_nested:
        return None
    names, context = value.__tensor_flatten__()
    return {name: getattr(value, name) for name in names}, context


def is_sharded_tensor(tensor: Any) -> bool:
    """Whether it is FSDP1's, which raises for most attributes."""
    return type(tensor).__name__ in ("ShardedTensor", "ShardedTensorBase")


def local_tensor(dtensor: Any) -> Any:
    """This rank's part. `to_local` goes through autograd, which takes 20 times as long."""
    local = dtensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local  # For a collective still running.


def split_factor(placement: Any) -> int | None:
    """1 for a plain Shard, more for a strided one, and None for any other placement."""
    is_shard = type(placement).__name__ in ("Shard", "_StridedShard")
    return getattr(placement, "split_factor", 1) if is_shard else None


def group_store(group: Any) -> Any:
    """`get_group_store` is new in torch 2.9."""
    return sys.modules["torch.distributed.distributed_c10d"]._get_process_group_store(group)


def gloo_options(timeout: timedelta) -> Any:
    """For groups that only send and receive. They share one listening socket and one thread."""
    gloo = sys.modules["torch.distributed"].ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    device = gloo.create_device(interface=interface) if interface else gloo.create_default_device()
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 0
    return options


def group_timeout(group: Any) -> timedelta:
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


def default_store() -> Any:
    return sys.modules["torch"].distributed.distributed_c10d._get_default_store()


def dcp_file_prefix(prefix: str) -> Any:
    """The `storage_data` of a save plan, which starts the names of the plan's data files."""
    return sys.modules["torch.distributed.checkpoint.filesystem"]._StoragePrefix(prefix)
