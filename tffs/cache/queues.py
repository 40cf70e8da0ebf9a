"""The order of eviction of a cache in memory, and the history that its admission rule needs.

Time is the number of misses so far. The caller holds a lock, except where a method says otherwise.
"""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Generic, TypeVar

from tffs.cache.admission import WINDOW_SHARE, Visits, displaces, has_room

# Refused data may take this share until it has arrived and been read. It must fit all read-ahead.
_ARRIVING_SHARE = 0.35

# The history has a slot for each 4 KiB of the capacity. Its first slots are not charged, so that a
# few blocks can fill a small cache exactly.
_BYTES_PER_SLOT = 4096
_UNCHARGED_SLOTS = 16384
_SLOT_BYTES = 24


class Item:
    __slots__ = ("charge", "last_use", "queue", "was_hit")

    queue: "Queue"

    def __init__(self, charge: int) -> None:
        self.charge = charge
        self.last_use = 0
        self.was_hit = False

    def history_key(self) -> int:
        """A hash of what the item holds. Only a full cache asks for it."""
        raise NotImplementedError


class Queue:
    """`order` has the least recently used first. A hit may call its `move_to_end` with no lock."""

    def __init__(self) -> None:
        self.order: OrderedDict[Item, None] = OrderedDict()
        self.size = 0

    def oldest(self) -> Item:
        return next(chain(self.order))  # `chain` makes it one step, so no hit lands in between.


Held = TypeVar("Held", bound=Item)


class Queues(Generic[Held]):
    """Admitted data is in `main`. Other data is in `arriving` at first, and then in `window`."""

    def __init__(self, budget: int) -> None:
        self._slots = max(budget // _BYTES_PER_SLOT, _UNCHARGED_SLOTS)
        self._history: memoryview | None = None
        self._full_capacity = budget - (self._slots - _UNCHARGED_SLOTS) * _SLOT_BYTES
        self._most_arriving = int(self._full_capacity * _ARRIVING_SHARE)
        self.capacity = self._full_capacity
        self.main, self.arriving, self.window = Queue(), Queue(), Queue()
        self.size = 0
        self.now = 0

    def reserve(self, size: int) -> None:
        """Leave this much of the budget to others, but keep the room that reads need."""
        self.capacity = max(self._full_capacity - size, self._most_arriving)

    def admits(self, item: Held) -> bool:
        """Note a miss of the item's data, and say whether it belongs in `main`."""
        self.now += 1
        if has_room(self.size, item.charge, self.capacity) or not self.main.order:
            return True
        visits, oldest = self._visit(item.history_key()), self.main.oldest()
        return displaces(visits, oldest.last_use, was_hit=oldest.was_hit)

    def victims(self, charge: int) -> Iterator[Held]:
        """What must go for `charge` to fit. The caller removes each before it takes the next."""
        while self.size + charge > self.capacity:
            if self.window.size > self.capacity * WINDOW_SHARE:
                victim = self.window.oldest()
            elif self.arriving.size > self._most_arriving:
                victim = self.arriving.oldest()
            else:
                queues = self.window, self.main, self.arriving
                oldest = (queue.oldest() for queue in queues if queue.order)
                victim = min(oldest, key=lambda item: item.last_use)
            yield victim  # type: ignore[misc]  # Only `add` fills the queues.

    def add(self, item: Held, queue: Queue) -> None:
        item.queue, item.last_use = queue, self.now
        queue.order[item] = None
        queue.size += item.charge
        self.size += item.charge

    def remove(self, item: Held) -> None:
        del item.queue.order[item]
        item.queue.size -= item.charge
        self.size -= item.charge

    def move(self, item: Held, queue: Queue) -> None:
        """Make an item the most recently used of a queue."""
        self.remove(item)
        self.add(item, queue)

    def _visit(self, key: int) -> Visits:
        """Returns the earlier visits. Keys that fall into one slot make each other forgotten."""
        if self._history is None:  # Most caches never fill.
            self._history = memoryview(bytearray(self._slots * _SLOT_BYTES)).cast("q")
        history, at = self._history, key % self._slots * 3
        visits = Visits(history[at + 1], history[at + 2]) if history[at] == key else Visits()
        history[at], history[at + 1], history[at + 2] = key, self.now, visits.last
        return visits
