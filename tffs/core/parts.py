"""The memory of uploads: the part that each writer is filling, and those that are being sent."""

import contextlib
import threading
from collections import deque
from typing import Any

from tffs._forks import repair_after_fork
from tffs.core.buffers import new_memory
from tffs.core.pool import Task

# 24 parts of 8 MiB, each on a connection of 90 MB/s. In a sweep, 16 and 32 were both slower.
IN_FLIGHT_BYTES = 192 << 20

_LARGEST_SPARE = 8 << 20
_spares: deque[memoryview] = deque(maxlen=4)


class Part:
    """Gathers up to `capacity` bytes. Only a file known to be long takes the room at once."""

    def __init__(self, capacity: int, *, likely_to_fill: bool = False) -> None:
        self.capacity = capacity
        self.size = 0
        self._likely_to_fill = likely_to_fill
        self._memory: bytearray | memoryview = bytearray()

    def add(self, data: memoryview) -> None:
        if self._likely_to_fill and not self.size:
            self._memory = _spare_memory(self.capacity)
        self._memory[self.size : self.size + len(data)] = data
        self.size += len(data)

    def take(self) -> memoryview:
        """All the bytes. The part is finished."""
        memory, self._memory = self._memory, bytearray()
        return memoryview(memory)[: self.size]


def recycle(sent: memoryview) -> None:
    """Keep the memory of a `Part` that has been sent: new pages cost more than filling them."""
    if len(sent) <= _LARGEST_SPARE:
        _spares.append(sent)


def drop_spares() -> None:
    _spares.clear()


def _spare_memory(size: int) -> memoryview:
    with contextlib.suppress(IndexError):
        if len(memory := _spares.pop()) == size:
            return memory
    return new_memory(size)


class InFlight:
    """The parts that all writers of the process are sending."""

    _parts: list[tuple[Task[Any], int]]

    def __init__(self) -> None:
        self._after_fork()
        repair_after_fork(self)

    def admit(self, task: Task[Any], size: int) -> bool:
        """Whether there is room to send `size` bytes. The room is free again once `task` ends."""
        with self._lock:
            flying = self._parts = [entry for entry in self._parts if not entry[0].done]
            if flying and size + sum(held for _, held in flying) > IN_FLIGHT_BYTES:
                return False
            flying.append((task, size))
            return True

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # A signal handler may write too.
        self._parts = []


in_flight = InFlight()
