"""Two ranks save 400 MB of row shards, as a run's second step.

The peers are storage for torch.distributed.checkpoint. In `tffs-replicated`, both ranks hold all
of the state, as under DDP, so each hashes all of it to find what differs.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import clients
from benchmarks.floor import Floor
from benchmarks.row import Row, Work
from benchmarks.rows import _ranks
from benchmarks.targets import Faster
from benchmarks.venue import Venue

NAME = "saved"
THREADS, FLOOR_THREADS = 8, 32
LIBRARIES = {
    "tffs": _ranks.tffs_library,
    "tffs-dcp": _ranks.tffs_dcp_library,
    "s3torchconnector": _ranks.s3torchconnector_library,
    "s3torchconnector-threads": partial(_ranks.s3torchconnector_library, threads=THREADS),
    "s3fs-threads": partial(_ranks.s3fs_library, threads=THREADS),
}


def replicated_state() -> dict[str, Any]:
    return {f"layer{index}": _ranks.whole_tensor(index) for index in range(_ranks.TENSORS)}


def saving(
    make: Callable[[Venue], _ranks.Library],
    venue: Venue,
    make_state: Callable[[], dict[str, Any]] = _ranks.sharded_state,
) -> tuple[Work, _ranks.Check]:
    library, state = make(venue), make_state()
    library.save(venue.url(f"{NAME}/0"), _ranks.sharded_state(1))
    return (
        partial(library.save, venue.url(f"{NAME}/1"), state),
        partial(_ranks.was_saved, venue, NAME),
    )


def sending(venue: Venue) -> tuple[Work, _ranks.Check]:
    """Bare threads upload the rank's bytes with no checksum, and one more request commits them."""
    import torch.distributed as dist

    floor, name = Floor(venue, FLOOR_THREADS), f"floor/{dist.get_rank()}"
    data, manifest = _ranks.own_bytes(), floor.sign("floor/manifest", "put_object")

    def work() -> None:
        floor.upload(name, memoryview(data))
        dist.barrier()
        if not dist.get_rank():
            floor.send([manifest], [memoryview(b"{}")])

    def check() -> bool:
        fs = clients.tffs_filesystem(venue.direct())
        stored = fs.read_bytes(venue.url(name))
        fs.remove(venue.url(name))
        return bool(stored == data)

    return work, check


row = Row(
    title="Two ranks save 400 MB",
    prepare=lambda venue: None,
    check=lambda check, venue: check(),
    targets=[Faster(1.5, [name for name in LIBRARIES if not name.startswith("tffs")])],
    contenders={
        name: partial(_ranks.on_ranks, _ranks.SAVERS, partial(saving, make))
        for name, make in LIBRARIES.items()
    },
)
replicated = partial(saving, _ranks.tffs_library, make_state=replicated_state)
row.contender("tffs-replicated")(partial(_ranks.on_ranks, _ranks.SAVERS, replicated))
row.contender("floor")(partial(_ranks.on_ranks, _ranks.SAVERS, sending))
