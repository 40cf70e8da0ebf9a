"""The memory of uploads: the part that each writer is filling, and those that are being sent."""

import contextlib
import threading
from collections import deque
from typing import Any

from tffs._interpreter.copies import copy_into
from tffs._interpreter.forks import repair_after_fork
from tffs.core.runtime import Task, new_memory

_LARGEST_SPARE = 8 << 20
_spares: deque[memoryview] = deque(maxlen=4)


class Part:
    """Gathers up to `capacity` bytes. Only a file known to be long gets a whole buffer at once."""

    def __init__(self, capacity: int, *, likely_to_fill: bool = False) -> None:
        self.capacity = capacity
        self.size = 0
        self.lasting = 0  # Of those bytes, the ones that would stay in memory without this part.
        self._likely_to_fill = likely_to_fill
        self._buffer: memoryview | None = None
        self._pieces: list[bytearray | memoryview] = []

    def add(self, data: memoryview, *, borrow: bool = False, lasting: bool = False) -> None:
        """Copy `data` in. With `borrow` it will not change, and may be kept as it is."""
        if self._likely_to_fill and not self.size and not borrow:
            self._buffer = _spare_memory(self.capacity)
        if self._buffer is not None:
            copy_into(self._buffer[self.size : self.size + len(data)], data)
        elif borrow:
            self._pieces.append(data)
            self.lasting += lasting * len(data)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        else:
            self._pieces.append(bytearray(data))
        self.size += len(data)

    def pieces(self) -> list[memoryview]:
        """All the bytes. No more can be added."""
        if self._buffer is not None:
            return [self._buffer[: self.size]]
        return [memoryview(piece) for piece in self._pieces]

    def whole(self) -> memoryview:
        pieces = self.pieces()
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    def release(self, *, recycle: bool) -> None:
        """Drop the bytes. `recycle` keeps their buffer: new pages cost more than filling them."""
        buffer, self._buffer, self._pieces = self._buffer, None, []
        if recycle and buffer is not None and len(buffer) <= _LARGEST_SPARE:
            _spares.append(buffer)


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

    def admit(self, task: Task[Any], size: int, limit: int) -> bool:
        """Whether `size` more bytes fit within `limit`. If so, they count until `task` ends."""
        with self._lock:
            self.drop_finished()
            held = sum(held for _, held in self._parts)
            if size and held and size + held > limit:
                return False
            self._parts.append((task, size))
            return True

    def drop_finished(self) -> None:
        """A failed task holds its error, whose traceback holds the caller's variables."""
        with self._lock:
            self._parts = [entry for entry in self._parts if not entry[0].done]

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # A signal handler may write too.
        self._parts = []


in_flight = InFlight()
