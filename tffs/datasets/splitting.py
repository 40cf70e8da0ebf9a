"""Which samples go to which rank and worker. Each process works out its own share, unaided."""

import heapq
import operator
import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

Item = TypeVar("Item")


class Part(NamedTuple):
    """Of one file's samples, those at `first`, `first + step` and so on."""

    file: int
    size: int
    first: int = 0
    step: int = 1

    def shared(self, index: int, count: int) -> "Part":
        return Part(self.file, self.size, self.first + index * self.step, self.step * count)


def whole_files(sizes: Iterable[int]) -> list[Part]:
    return [Part(file, size) for file, size in enumerate(sizes)]


def size_of(parts: Iterable[Part]) -> float:
    """The bytes that the parts' samples take."""
    return sum(part.size / part.step for part in parts)


def split(parts: Sequence[Part], index: int, count: int, *, evenly: bool = False) -> list[Part]:
    """The share of one of `count` readers. The shares together hold each sample once.

    Parts stay whole if there are enough to go round, so that no file is fetched twice. `evenly`
    has all readers share those that are left over instead.
    """
    if count == 1:
        return list(parts)
    filled = [part for part in parts if part.size]
    # An empty file is nobody's share, but someone must see whether its format allows it.
    empty = [] if index else [part for part in parts if not part.size]
    if evenly:
        whole = len(filled) - len(filled) % count
        left_over = [
            part.shared((index + turn) % count, count) for turn, part in enumerate(filled[whole:])
        ]
        return _deal(filled[:whole], index, count) + left_over + empty
    if len(filled) >= count or not filled:
        return _deal(filled, index, count) + empty
    return [_share(filled, index, count), *empty]


def shuffled(items: Iterable[Item], *seed: object) -> list[Item]:
    draw = new_random(*seed).random
    return sorted(items, key=lambda _: draw())


def new_random(*seed: object) -> random.Random:
    """Use only its `random()`, the one method that every Python release must keep the same."""
    return random.Random("/".join(map(str, seed)))


def at_least(least: int, value: int, name: str) -> int:
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be {least} or more, not {value!r}")
    return number


def check_rank(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("Pass rank and world_size together, or neither")
    if not 0 <= operator.index(rank) < operator.index(world_size):
        raise ValueError(f"rank must be from 0 to world_size - 1, not {rank} of {world_size}")
    return int(rank), int(world_size)


def _deal(parts: Sequence[Part], index: int, count: int) -> list[Part]:
    """Each part goes to whoever has the fewest bytes so far."""
    loads = [(0.0, reader) for reader in range(count)]
    share = []
    for part in parts:
        load, reader = loads[0]
        heapq.heapreplace(loads, (load + part.size / part.step, reader))
        if reader == index:
            share.append(part)
    return share


def _share(parts: Sequence[Part], index: int, count: int) -> Part:
    """Each part gets a reader, and each further reader joins where the load is greatest."""
    readers = [1] * len(parts)
    loads = sorted((-part.size / part.step, position) for position, part in enumerate(parts))
    for _ in range(count - len(parts)):
        position = loads[0][1]
        readers[position] += 1
        load = parts[position].size / parts[position].step / readers[position]
        heapq.heapreplace(loads, (-load, position))
    position = 0
    while index >= readers[position]:
        index -= readers[position]
        position += 1
    return parts[position].shared(index, readers[position])
