"""What a dataset needs from torch, taken only if the program has imported it."""

import sys
from typing import Any


def distributed_rank() -> tuple[int, int] | None:
    """(rank, world size), if this process belongs to a process group."""
    is_initialized = _loaded("torch.distributed", "is_initialized")
    if is_initialized is None or not is_initialized():
        return None
    distributed = sys.modules["torch.distributed"]
    return distributed.get_rank(), distributed.get_world_size()


def loader_worker() -> tuple[int, int] | None:
    """(worker, number of workers), if this process is a DataLoader's worker."""
    get_worker_info = _loaded("torch.utils.data", "get_worker_info")
    info = get_worker_info and get_worker_info()
    return None if info is None else (info.id, info.num_workers)


def register_as_iterable(kind: type) -> None:
    iterable = _loaded("torch.utils.data", "IterableDataset")
    if iterable is not None:
        iterable.register(kind)


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
