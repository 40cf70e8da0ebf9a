"""A shuffle buffer that can be rebuilt from a few numbers, rather than saved."""

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class ShuffleBuffer(Generic[Item]):
    """Its choices depend only on the seed and on how many items it has taken."""

    def __init__(self, capacity: int, draw: Callable[[], float]) -> None:
        self._capacity = capacity
        self._draw = draw
        self._numbers: list[int] = []  # For each item held, how many came before it.

    def oldest(self) -> int | None:
        """The number of the earliest item that is still held."""
        return min(self._numbers, default=None)

    def mix(self, items: Iterable[Item]) -> Iterator[Item]:
        held: list[Item] = []
        numbers, draw, capacity = self._numbers, self._draw, self._capacity
        for number, item in enumerate(items):
            if number < capacity:
                held.append(item)
                numbers.append(number)
            else:
                slot = int(draw() * capacity)
                chosen, held[slot], numbers[slot] = held[slot], item, number
                yield chosen
        while held:
            slot = int(draw() * len(held))
            held[slot], held[-1], numbers[slot] = held[-1], held[slot], numbers[-1]
            numbers.pop()
            yield held.pop()
