"""The memory of uploads, bounded over all writers of the process.

A store takes no part under some size (5 MiB on S3), so a writer cannot be made to send early. When
the parts being gathered pass their bound, those that grew longest ago move to a temporary file.

A part's lock guards its bytes, and the ledger's guards the counts and the file's layout. Whoever
needs both takes the part's first.
"""

import logging
import os
import threading
from collections import defaultdict
from typing import IO, Any

from tffs._forks import hold_forks
from tffs.core.pool import Task

GATHERED_BYTES = 64 << 20
IN_FLIGHT_BYTES = 128 << 20

# A part reports its growth in steps of this size, which keeps small writes off the shared lock.
_UNCOUNTED_BYTES = 16 << 10


class Part:
    """Up to `capacity` bytes: the start may be in the overflow file, and the rest is in memory."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.is_counted = False
        self._ledger = ledger
        self._lock = threading.Lock()
        self._tail = bytearray()
        self._report_at = _UNCOUNTED_BYTES
        self._region: int | None = None

    def add(self, data: memoryview) -> None:
        with self._lock:
            self._tail += data
            self.size += len(data)
            if len(self._tail) < self._report_at:
                return
            self._report_at = len(self._tail) + _UNCOUNTED_BYTES
            self.is_counted = True
            self._ledger.count(self, len(self._tail))
        while (idle := self._ledger.next_to_move(self)) is not None:
            idle._move_to_disk()

    def take(self) -> memoryview:
        """All the bytes. The part is finished."""
        with self._lock:
            whole = self._tail
            if self._region is not None:
                moved = self.size - len(self._tail)
                whole = bytearray(self.size)
                whole[moved:] = self._tail
                self._ledger.read(self._region, memoryview(whole)[:moved])
            self._release()
        return memoryview(whole)

    def discard(self) -> None:
        with self._lock:
            self._release()

    def _release(self) -> None:
        self._tail = bytearray()
        if self.is_counted:
            self._ledger.count(self, 0)
        region, self._region = self._region, None
        if region is not None:
            self._ledger.free_region(region, self.capacity)

    def _move_to_disk(self) -> None:
        with self._lock:
            if not self._tail:
                return
            try:
                if self._region is None:
                    self._region = self._ledger.new_region(self.capacity)
                self._ledger.write(self._region + self.size - len(self._tail), self._tail)
            except OSError as error:  # Going over the bound is better than losing the write.
                self._ledger.warn_once(error)
            else:
                self._tail = bytearray()
                self._report_at = _UNCOUNTED_BYTES
            self._ledger.count(self, 0)


class Ledger:
    """Which parts hold memory, and the sparse, nameless file that takes the overflow."""

    def __init__(self) -> None:
        self.gathered = 0
        self._lock = threading.Lock()
        self._sizes: dict[Part, int] = {}  # The part that grew longest ago is first.
        self._in_flight: list[tuple[Task[Any], int]] = []
        self._file: IO[bytes] | None = None
        self._file_size = 0
        self._regions_in_use = 0
        self._free_regions: defaultdict[int, list[int]] = defaultdict(list)  # By size.
        self._warned = False

    def admit(self, task: Task[Any], size: int) -> bool:
        """Whether there is room to send `size` bytes. The room is free again once `task` ends."""
        with self._lock:
            flying = self._in_flight = [entry for entry in self._in_flight if not entry[0].done]
            if flying and size + sum(held for _, held in flying) > IN_FLIGHT_BYTES:
                return False
            flying.append((task, size))
            return True

    def count(self, part: Part, size: int) -> None:
        with self._lock:
            self.gathered += size - self._sizes.pop(part, 0)
            if size:
                self._sizes[part] = size

    def next_to_move(self, growing: Part) -> Part | None:
        with self._lock:
            if self.gathered <= GATHERED_BYTES:
                return None
            return next((part for part in self._sizes if part is not growing), None)

    def new_region(self, size: int) -> int:
        with hold_forks(), self._lock:
            if self._file is None:
                import tempfile  # Slow to import, and seldom needed.

                self._file = tempfile.TemporaryFile(buffering=0, prefix="tffs-")  # noqa: SIM115
            self._regions_in_use += 1
            if self._free_regions[size]:
                return self._free_regions[size].pop()
            self._file_size += size
            return self._file_size - size

    def free_region(self, offset: int, size: int) -> None:
        with self._lock:
            self._free_regions[size].append(offset)
            self._regions_in_use -= 1
            if not self._regions_in_use and self._file is not None:
                file, self._file, self._file_size = self._file, None, 0
                self._free_regions.clear()
                file.close()

    def write(self, offset: int, data: bytearray) -> None:
        assert self._file is not None
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), memoryview(data)[done:], offset + done)

    def read(self, offset: int, buffer: memoryview) -> None:
        assert self._file is not None
        while buffer:
            count = os.preadv(self._file.fileno(), [buffer], offset)
            if not count:
                raise OSError("The temporary file of an upload was cut short")
            offset, buffer = offset + count, buffer[count:]

    def warn_once(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            message = "Upload buffers stay in memory, past their bound: no temporary file (%s)"
            logging.getLogger("tffs").warning(message, str(error))


ledger = Ledger()


def _start_afresh() -> None:
    """A child never touches its parent's parts, so they keep the old ledger and its file."""
    global ledger
    ledger = Ledger()


os.register_at_fork(after_in_child=_start_afresh)
