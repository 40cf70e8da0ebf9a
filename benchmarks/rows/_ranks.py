"""What the rows of sharded checkpoints share: the ranks, their state, and each library's calls.

The contender's own process is rank 0, so the memory and CPU time shown are those of one rank.
"""

import functools
import gc
import multiprocessing
import os
import pickle
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks import clients
from benchmarks.row import SelfTimed, Work
from benchmarks.venue import Venue

SAVERS, RESTORERS = 2, 3
TENSORS, SIDE = 100, 1000
STATE_BYTES = TENSORS * SIDE * SIDE * 4

Check = Callable[[], bool]
SetUp = Callable[[Venue], tuple[Work, Check]]
"""Runs on every rank, as then do the timed work and the check that it returns."""


@dataclass(frozen=True)
class Library:
    """Each takes a URL that ends in the step, and a state.

    `start_save` returns a function that waits for the save.
    """

    save: Callable[[str, Any], Any]
    start_save: Callable[[str, Any], Callable[[], Any]]
    restore: Callable[[str, Any], Any]


def tffs_library(venue: Venue) -> Library:
    from torch.distributed import group

    import tffs

    fs = clients.tffs_filesystem(venue)

    @functools.cache
    def manager(url: str) -> Any:
        return tffs.CheckpointManager(url, group=group.WORLD, fs=fs)

    def save(url: str, state: Any, wait: bool = True) -> Callable[[], Any]:
        directory, _, step = url.rpartition("/")
        manager(directory).save(int(step), state, wait=wait)
        return manager(directory).wait

    return Library(
        save,
        functools.partial(save, wait=False),
        lambda url, state: manager(url.rpartition("/")[0]).restore(into=state),
    )


def tffs_dcp_library(venue: Venue) -> Library:
    from tffs.integrations.dcp import StorageReader, StorageWriter

    fs = clients.tffs_filesystem(venue)
    return _dcp(StorageWriter(venue.url(""), fs=fs), StorageReader(venue.url(""), fs=fs))


def s3torchconnector_library(venue: Venue, threads: int = 1) -> Library:
    from s3torchconnector import S3ClientConfig
    from s3torchconnector.dcp import S3StorageReader, S3StorageWriter

    os.environ["AWS_ENDPOINT_URL"] = venue.endpoint  # These classes have no such argument.
    place = venue.region, venue.url(""), S3ClientConfig(force_path_style=True)
    return _dcp(S3StorageWriter(*place, thread_count=threads), S3StorageReader(*place))


def s3fs_library(venue: Venue, threads: int = 1) -> Library:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

    options = clients.s3fs_filesystem(venue).storage_options
    writer = FsspecWriter(venue.url(""), sync_files=False, thread_count=threads, **options)
    # Blocks of 2 MiB fetch less than its usual 50 MiB, but were slower.
    reader = FsspecReader(venue.url(""), **options)
    for storage in writer, reader:  # Its own `reset` would forget the options.
        storage.reset = lambda url, storage=storage: setattr(storage, "path", url)
    return _dcp(writer, reader)


def _dcp(writer: Any, reader: Any) -> Library:
    """One writer and one reader serve every call, so that their connections stay warm."""
    import torch.distributed.checkpoint as dcp

    return Library(
        lambda url, state: dcp.save(state, checkpoint_id=url, storage_writer=writer),
        lambda url, state: dcp.async_save(state, checkpoint_id=url, storage_writer=writer).result,
        lambda url, state: dcp.load(state, checkpoint_id=url, storage_reader=reader),
    )


def whole_tensor(index: int) -> Any:
    import torch

    return torch.rand(SIDE, SIDE, generator=torch.Generator().manual_seed(index))


def sharded_state(count: int = TENSORS, *, zeros: bool = False) -> dict[str, Any]:
    """DTensors that are cut into rows, as FSDP2's are."""
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    mesh = init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    return {
        f"layer{index}": distribute_tensor(
            torch.zeros(SIDE, SIDE) if zeros else whole_tensor(index),
            mesh,
            [Shard(0)],
            src_data_rank=None,
        )
        for index in range(count)
    }


def own_bytes() -> bytes:
    """This rank's shards, one after another."""
    return b"".join(each.to_local().numpy().tobytes() for each in sharded_state().values())


def holds_the_state(state: dict[str, Any]) -> bool:
    expected = sharded_state()
    return all(state[name].to_local().equal(each.to_local()) for name, each in expected.items())


def was_saved(venue: Venue, name: str) -> bool:
    """Reads `name`/1 back, and deletes `name` so that the next contender cannot pass on it."""
    import torch.distributed as dist

    import tffs

    if dist.get_rank():
        return True
    fs, url = clients.tffs_filesystem(venue.direct()), venue.url(name)
    manager = tffs.CheckpointManager(url, fs=fs)
    path = manager.path(1) if manager.steps() else f"{url}/1"
    loaded = tffs.load_tensors(path, framework="torch", fs=fs)
    fs.rmtree(url)
    return all(loaded[f"layer{index}"].equal(whole_tensor(index)) for index in range(TENSORS))


def on_ranks(count: int, set_up: SetUp, venue: Venue) -> Work:
    """The time is that of the slowest rank. The result is a function that checks them all."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint  # Before the fork, so that it is imported once.

    meeting = f"file://{venue.scratch}/ranks-{uuid.uuid4()}"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # As torchrun sets it.

    def highest(value: float) -> float:
        values = torch.tensor([value], dtype=torch.float64)
        dist.all_reduce(values, dist.ReduceOp.MAX)
        return values.item()

    def join(rank: int) -> Work:
        dist.init_process_group("gloo", meeting, rank=rank, world_size=count)
        work, check = set_up(venue)
        gc.collect()  # The worker does this only for rank 0, and torch's objects make it slow.
        dist.barrier()

        def timed() -> SelfTimed:
            dist.barrier()
            start = time.perf_counter()
            then = work()
            seconds = time.perf_counter() - start
            if callable(then):  # A background save may be using the group.
                then()
            return SelfTimed(highest(seconds), checked)

        def checked() -> bool:
            dist.barrier()  # The others' checks must not add to the traffic that rank 0 counts.
            return not highest(not check())

        return timed

    context = multiprocessing.get_context("fork")
    for rank in range(1, count):
        context.Process(target=lambda rank=rank: join(rank)().result(), daemon=True).start()
    return join(0)


def put_checkpoints(venue: Venue) -> None:
    """Saves the state as `tffs` and `dcp`, each with a small `-warm-up`, and as `plain` bytes."""
    command = [sys.executable, "-m", __name__]
    subprocess.run(command, input=pickle.dumps(venue.direct()), check=True)


def _save_all(venue: Venue) -> tuple[Work, Check]:
    from torch.distributed import get_rank

    for name, library in ("tffs", tffs_library(venue)), ("dcp", s3fs_library(venue)):
        library.save(venue.url(f"{name}/1"), sharded_state())
        library.save(venue.url(f"{name}-warm-up/1"), sharded_state(1))
    clients.tffs_filesystem(venue).write_bytes(venue.url(f"plain/{get_rank()}"), own_bytes())
    return lambda: None, lambda: True


if __name__ == "__main__":
    on_ranks(SAVERS, _save_all, pickle.load(sys.stdin.buffer))().result()
    os._exit(0)
