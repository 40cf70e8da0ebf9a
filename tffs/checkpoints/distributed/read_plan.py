"""Which rank reads the bytes that several want, and how it passes them on."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from tffs.checkpoints.distributed.save_plan import spread


class ReadRequest(NamedTuple):
    """Bytes that a rank wants. Ranks that want the same bytes give them the same `key`."""

    key: Hashable
    nbytes: int
    writer: int | None
    """The rank whose own file has them."""
    copy_number: int = 0


class RankTransfer(NamedTuple):
    """A rank gets the bytes from `source` (None: the store), and passes them on."""

    key: Hashable
    source: int | None
    targets: Sequence[int]


def plan_reads(needs: Sequence[Iterable[ReadRequest]]) -> list[list[RankTransfer]]:
    """Each rank's transfers. They are in one order on all ranks, so that none waits for ever."""
    takers: defaultdict[ReadRequest, list[int]] = defaultdict(list)
    for rank, own in enumerate(needs):
        for need in own:
            takers[need].append(rank)
    by_takers: defaultdict[tuple[int, ...], list[ReadRequest]] = defaultdict(list)
    for need, ranks in takers.items():
        if len(ranks) > 1:
            by_takers[tuple(ranks)].append(need)
    transfers: list[list[RankTransfer]] = [[] for _ in needs]
    for group, shared in by_takers.items():
        positions = {rank: position for position, rank in enumerate(group)}
        sizes = [0 if need.writer in positions else need.nbytes for need in shared]
        for need, choice in zip(shared, spread(sizes, len(group)), strict=True):
            # Its writer has that file open anyway, so no rank opens more files in a larger job.
            first = choice if need.writer is None else positions.get(need.writer, choice)
            heap = group[first:] + group[:first]  # Each passes it on to two more.
            for at, rank in enumerate(heap):
                source = heap[(at - 1) // 2] if at else None
                transfers[rank].append(
                    RankTransfer(need.key, source, heap[2 * at + 1 : 2 * at + 3])
                )
    return transfers
