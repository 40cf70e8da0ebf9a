"""Turns wanted byte ranges into requests: nearby ones merged, long ones split."""

from collections.abc import Iterable, Iterator, Mapping

Piece = tuple[int, memoryview]
"""An offset in a file, and the memory that the bytes there go to."""

# Skipping a gap this long takes about as much CPU as one more request, and a tenth of the time.
MAX_GAP = 128 << 10

# One connection moves 1 MiB in about half a round trip, so smaller parts gain nothing.
_SMALLEST_PART = 1 << 20

# AWS advises ranges of 8 to 16 MB. Evening the requests out can make them up to twice this.
_LARGEST_PART = 16 << 20

# A store verifies whole stripes, so two requests that share one make it do the work twice. Ending
# long requests on an edge took a twentieth off a load from MinIO. Short ones would grow too uneven.
_STRIPE = 1 << 20
_LEAST_STRIPES = 8


def part_size(total: int, at_once: int) -> int:
    """How much one request should carry, when `at_once` of them fetch `total` bytes."""
    # Whole waves of equal requests, since a last few would leave most connections idle.
    waves = total // (at_once * _LARGEST_PART) or 1
    count = waves * at_once
    if total <= count * _LEAST_STRIPES * _STRIPE:
        return max(_SMALLEST_PART, -(-total // count))
    # The first request may lose nearly a stripe, to end on an edge.
    return -(-(total + _STRIPE) // (count * _STRIPE)) * _STRIPE


def plan_pieces(pieces: Iterable[Piece], limit: int) -> Iterator[list[Piece]]:
    """Group pieces into requests that span at most `limit` bytes, each in order without overlap."""
    edge = _STRIPE if limit > _LEAST_STRIPES * _STRIPE else 1
    request: list[Piece] = []
    end = stop = 0
    for offset, view in sorted(pieces, key=lambda piece: piece[0]):
        while view:
            if request and not (end <= offset <= end + MAX_GAP and offset < stop):
                yield request
                request = []
            if not request:
                stop = (offset + limit) // edge * edge
            head, view = view[: stop - offset], view[stop - offset :]
            request.append((offset, head))
            end = offset = offset + len(head)
    if request:
        yield request


def plan_runs(indices: Iterable[int], limit: int) -> Iterator[range]:
    """Cut ascending block indices into unbroken runs of at most `limit`, and at least one."""
    start = stop = -1
    for index in indices:
        if index != stop or stop - start >= limit:
            if start >= 0:
                yield range(start, stop)
            start = index
        stop = index + 1
    if start >= 0:
        yield range(start, stop)


def copy_from_blocks(
    blocks: Mapping[int, bytes], block_size: int, pieces: list[Piece]
) -> tuple[list[Piece], int]:
    """Fill what `blocks` has of the pieces. Returns the rest, and how many bytes were filled."""
    if not blocks:
        return pieces, 0
    missing, copied, highest = [], 0, max(blocks)
    for offset, view in pieces:
        end, filled = offset + len(view), offset
        for index in range(offset // block_size, min((end - 1) // block_size, highest) + 1):
            if index in blocks:
                base = index * block_size
                start, stop = max(base, offset), min(base + block_size, end)
                if filled < start:
                    missing.append((filled, view[filled - offset : start - offset]))
                part = memoryview(blocks[index])[start - base : stop - base]
                view[start - offset : stop - offset] = part
                filled, copied = stop, copied + len(part)
        if filled < end:
            missing.append((filled, view[filled - offset :]))
    return missing, copied
