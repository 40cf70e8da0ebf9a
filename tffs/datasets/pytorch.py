"""What a dataset needs from torch, taken only if the program has imported it."""

import contextlib
import inspect
import json
import multiprocessing
import os
import sys
from collections.abc import Mapping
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


def check_ranks_agree(site: str, share: tuple[int, int], facts: Mapping[str, object]) -> None:
    """Raises ValueError if another rank gave other `facts` for the object made at `site`.

    It never waits: the first rank leaves its facts in the group's store, and the rest compare.
    Only a `share`, or (rank, world size), that is the whole group's own is checked.
    """
    if share[1] == 1 or loader_worker() or share != distributed_rank():
        return
    key = f"tffs/datasets/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{site}"
    own = json.dumps([share[0], facts])
    # The store may have gone with a rank that has finished, and torch's name for it is private.
    with contextlib.suppress(RuntimeError, AttributeError):
        store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
        rank, theirs = json.loads(store.compare_set(key, "", own))
        for name, value in json.loads(own)[1].items():
            if theirs[name] != value:
                raise ValueError(
                    f"Rank {share[0]} has {name}={value!r}, but rank {rank} has {theirs[name]!r}, "
                    "so their shares would lose and repeat samples. Give every rank the same "
                    "files, arguments and state. For data of its own, pass rank=0, world_size=1"
                )


def loader_seed() -> int:
    """A number that the workers of one DataLoader iterator have in common."""
    info = _loaded("torch.utils.data", "get_worker_info")()
    return int(getattr(info, "seed", info.id) - info.id)


def is_single_use_worker() -> bool:
    """Whether this is a DataLoader's worker that will exit at the end of the epoch."""
    # torch tells a worker only through the arguments of its process.
    process = vars(multiprocessing.current_process())
    if not loader_worker() or "_target" not in process:
        return False
    names = inspect.signature(process["_target"]).parameters
    return not dict(zip(names, process["_args"], strict=False)).get("persistent_workers", True)


def become_worker(number: int, count: int, seed: int, dataset: object) -> None:
    """Sets this process up as torch does its own workers, for `get_worker_info` too."""
    import torch
    from torch.utils.data._utils import worker

    torch.set_num_threads(1)
    torch.default_generator.manual_seed(seed)
    worker._worker_info = worker.WorkerInfo(
        id=number, num_workers=count, seed=seed, dataset=dataset
    )


def pinning_device() -> int | None:
    """This thread's accelerator. None if there is none that pinned memory serves."""
    accelerator = _loaded("torch", "accelerator")
    if accelerator is None or not accelerator.is_available():
        return None
    is_apple = accelerator.current_accelerator().type == "mps"
    return None if is_apple else int(accelerator.current_device_index())


def pinned(batch: Any, device: int) -> Any:
    import torch
    from torch.utils.data._utils.pin_memory import pin_memory

    torch.accelerator.set_device_index(device)  # Or a new thread would take memory on GPU 0.
    return pin_memory(batch)


def is_grad_enabled() -> bool:
    is_enabled = _loaded("torch", "is_grad_enabled")
    return is_enabled is None or bool(is_enabled())


def register_as_iterable(kind: type) -> None:
    iterable = _loaded("torch.utils.data", "IterableDataset")
    if iterable is not None:
        iterable.register(kind)


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)
