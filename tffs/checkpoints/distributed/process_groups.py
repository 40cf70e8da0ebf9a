"""What tffs needs of torch.distributed: a link between a group's ranks, and a DTensor's shard."""

import contextlib
import sys
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.sharding import Splits, from_placements, shard_box
from tffs.checkpoints.frameworks import torch_internals
from tffs.formats.arrays import Shape

_shared: "weakref.WeakKeyDictionary[Any, Ranks]" = weakref.WeakKeyDictionary()
_mesh_ids: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()


class Shard:
    """What this rank holds of a tensor of `shape`. `number` is None outside the tensor's mesh.

    `mesh` is the same on the ranks of one mesh.
    It is no dataclass, so that a test can put one in a state, in place of a DTensor.
    """

    def __init__(
        self, local: Any, shape: Shape, splits: Splits, number: int | None, mesh: int = 0
    ) -> None:
        self.local, self.shape, self.splits, self.number = local, shape, splits, number
        self.mesh = mesh


def ranks_of(group: Any, *, own: bool = False) -> Ranks:
    """Calls with one group share a link. A caller that talks in the background needs its `own`.

    That one connects at once, so that a job hears of a wrong network before it has trained.
    """
    if group is None:
        return Ranks()
    if isinstance(group, Ranks):
        return group
    dist = sys.modules.get("torch.distributed")
    if dist is None or not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            "group must be a process group that has this rank in it, such as "
            f"torch.distributed.group.WORLD, not {group!r}"
        )
    torch_internals.require_supported("group=")
    # A group that is kept alive past `destroy_process_group` can abort the process at exit.
    ranks = Ranks(group.rank(), group.size(), partial(_GlooLink, weakref.ref(group)))
    if not own:
        return _shared.setdefault(group, ranks)
    ranks.connect()
    return ranks


def shard_of(value: Any) -> Shard | None:
    """None if the value is no DTensor. Raises TypeError for one that has no plain shards."""
    if isinstance(value, Shard):
        return value
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or not isinstance(value, module.DTensor):
        return None
    mesh, shape = value.device_mesh, tuple(value.shape)
    coordinate, cuts = mesh.get_coordinate(), []
    for dimension, placement in enumerate(value.placements):
        if (factor := torch_internals.split_factor(placement)) is not None:
            index = coordinate[dimension] if coordinate else 0
            cuts.append((placement.dim % len(shape), mesh.size(dimension), index, factor))
        elif not placement.is_replicate():
            raise TypeError(f"its placement {placement!r} has no final values. Redistribute it")
    splits, number = from_placements(cuts)
    local = torch_internals.local_tensor(value)
    expected = tuple(map(len, shard_box(shape, splits, number)))
    if coordinate is not None and local.shape != expected and (local.numel() or all(expected)):
        raise TypeError(
            f"its local shape is {list(local.shape)}, but its placements give {list(expected)}"
        )
    if (mesh_id := _mesh_ids.get(mesh)) is None:
        mesh_id = _mesh_ids[mesh] = hash(tuple(mesh.mesh.flatten().tolist()))
    return Shard(local, shape, splits, None if coordinate is None else number, mesh_id)


class _GlooLink:
    """Connections of tffs's own, so that training may use its group, of any backend, meanwhile.

    Each pair of ranks that talk is a gloo group of two, since one group would connect all pairs.
    They meet through the group's store. A collective would need `torch.cuda.set_device` with NCCL.
    """

    def __init__(self, reference: "weakref.ref[Any]") -> None:
        if (group := reference()) is None:
            raise RuntimeError("The process group has been destroyed")
        self._rank: int = group.rank()
        self._pairs: dict[int, Any] = {}
        self._store = torch_internals.group_store(group)
        with _connecting():
            # The ranks make their links in one order, so the nth of each belong together.
            self._number = self._store.add(f"tffs/links/{self._rank}", 1)
            self._options = torch_internals.gloo_options(torch_internals.group_timeout(group))
        self.reach([0] if self._rank else range(1, group.size()))

    def reach(self, ranks: Iterable[int]) -> None:
        dist = sys.modules["torch.distributed"]
        for rank in sorted(set(ranks) - self._pairs.keys()):  # In order, so none waits for ever.
            low, high = sorted((rank, self._rank))
            store = dist.PrefixStore(f"tffs/{self._number}/{low}-{high}", self._store)
            with _connecting():
                position = int(self._rank == high)
                self._pairs[rank] = dist.ProcessGroupGloo(store, position, 2, self._options)

    def send(self, rank: int, data: memoryview) -> None:
        self._move("send", rank, data)

    def receive(self, rank: int, data: memoryview) -> None:
        self._move("recv", rank, data)

    def close(self) -> None:
        self._pairs.clear()  # No frame holds them, so this closes their sockets.

    def _move(self, operation: str, rank: int, data: memoryview) -> None:
        torch = sys.modules["torch"]
        try:
            tensor = torch.frombuffer(data, dtype=torch.uint8)
            getattr(self._pairs[rank], operation)([tensor], int(rank > self._rank), 0).wait()
        except RuntimeError as error:
            raise ConnectionError(
                f"Lost rank {rank}. It died, did not make the same call in time, or lost another"
            ) from error


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"Cannot reach the other ranks: {error}. Every rank of the group must make this call. "
            "If they all did, set GLOO_SOCKET_IFNAME to the interface that joins their machines"
        ) from error
