"""Every private name of torch that tffs relies on. Check these first against a new torch."""

import sys
from datetime import timedelta
from typing import Any


def is_wrapper_subclass(tensor: Any) -> bool:
    """Whether its data lies in other tensors, as a DTensor's does."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def local_tensor(dtensor: Any) -> Any:
    """This rank's part. `to_local` goes through autograd, which takes 20 times as long."""
    local = dtensor._local_tensor
    return local.wait() if hasattr(local, "wait") else local  # For a collective still running.


def split_factor(placement: Any) -> int | None:
    """1 for a plain Shard, more for a strided one, and None for any other placement."""
    is_shard = type(placement).__name__ in ("Shard", "_StridedShard")
    return getattr(placement, "split_factor", 1) if is_shard else None


def group_timeout(group: Any) -> timedelta:
    timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    return timeout


def dcp_file_prefix(prefix: str) -> Any:
    """The `storage_data` of a save plan, which starts the names of the plan's data files."""
    return sys.modules["torch.distributed.checkpoint.filesystem"]._StoragePrefix(prefix)
