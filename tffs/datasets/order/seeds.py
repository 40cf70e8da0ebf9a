"""Random numbers that are the same in every process and every release of Python."""

import random
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def seeded_random(*seed: object) -> Callable[[], float]:
    """A generator's `random`, the only method whose results Python promises never to change."""
    return random.Random("/".join(map(str, seed))).random


def shuffled(items: Iterable[Item], *seed: object) -> list[Item]:
    draw = seeded_random(*seed)
    return sorted(items, key=lambda _: draw())
