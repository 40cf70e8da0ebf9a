"""Three ranks restore, in place, the 400 MB of row shards that two saved."""

import itertools
from collections.abc import Callable
from functools import partial

import xxhash

from benchmarks import clients
from benchmarks.floor import Floor
from benchmarks.row import Row, Work
from benchmarks.rows import _ranks
from benchmarks.targets import AtMost, Faster
from benchmarks.venue import Venue

THREADS = 32
LOOKUPS = 4  # The listing, the manifest, the index and a header: each names the next.
LIBRARIES = {
    "tffs": _ranks.tffs_library,
    "tffs-dcp": _ranks.tffs_dcp_library,
    "s3torchconnector": _ranks.s3torchconnector_library,
    "s3fs": _ranks.s3fs_library,
}


def restoring(make: Callable[[Venue], _ranks.Library], venue: Venue) -> tuple[Work, _ranks.Check]:
    library, state = make(venue), _ranks.sharded_state(zeros=True)
    url = venue.url("tffs" if make is _ranks.tffs_library else "dcp")
    library.restore(f"{url}-warm-up/1", _ranks.sharded_state(1, zeros=True))
    return partial(library.restore, f"{url}/1", state), partial(_ranks.holds_the_state, state)


def receiving(venue: Venue, *, checked: bool = False) -> tuple[Work, _ranks.Check]:
    """Bare threads fetch exactly the rank's rows.

    `checked` adds the round trips that find them and one checksum of them, but parses nothing.
    """
    from torch.distributed import get_rank

    floor, row_bytes = Floor(venue, THREADS), _ranks.SIDE * 4
    urls = [floor.sign(f"plain/{saver}") for saver in range(_ranks.SAVERS)]
    held, share = _ranks.SIDE // _ranks.SAVERS, -(-_ranks.SIDE // _ranks.RESTORERS)
    ranges = []
    for index, (saver, url) in itertools.product(range(_ranks.TENSORS), enumerate(urls)):
        start = get_rank() * share - saver * held
        if rows := range(max(start, 0), min(start + share, held)):
            ranges.append((url, (index * held + rows.start) * row_bytes, len(rows) * row_bytes))
    into = bytearray(b"\xff") * sum(length for _, _, length in ranges)  # Its pages exist already.
    small = floor.sign(clients.WARM_UP), 0, 1

    def work() -> None:
        for _ in range(LOOKUPS if checked else 0):
            floor.receive([small])
        floor.receive(ranges, memoryview(into))
        if checked:
            xxhash.xxh3_64_digest(into)

    return work, lambda: into == _ranks.own_bytes()


row = Row(
    title="Three ranks restore 400 MB that two saved",
    prepare=_ranks.put_checkpoints,
    check=lambda check, venue: check(),
    targets=[
        Faster(2, ["s3torchconnector", "s3fs"]),
        AtMost("bytes_down", 1.1 * _ranks.STATE_BYTES, "fetches at most 1.1x the state"),
        AtMost("memory_growth", 128 * 2**20, "takes at most 128 MiB beside a rank's part"),
    ],
    contenders={
        name: partial(_ranks.on_ranks, _ranks.RESTORERS, partial(restoring, make))
        for name, make in LIBRARIES.items()
    },
)
for name, set_up in ("floor", receiving), ("floor-checked", partial(receiving, checked=True)):
    row.contender(name)(partial(_ranks.on_ranks, _ranks.RESTORERS, set_up))
