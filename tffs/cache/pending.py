"""A block of the memory tier, and the claim through which readers wait for one on its way."""

import threading
import time
from typing import Any, Protocol

from tffs.cache import guarded
from tffs.cache.names import FileKey, Part, hash_of
from tffs.cache.queues import Item
from tffs.cache.served import Source

# A claim that has no fetcher after this long never will: its claimant was interrupted.
_ORPHAN_SECONDS = 1.0


class Fetcher(Protocol):
    """The work that will fill a pending block."""

    def run(self) -> None:
        """Do the work in this thread, unless another has started it."""

    def runner(self) -> int | None:
        """The thread that is doing the work now."""


class Block(Item):
    __slots__ = ("buffer", "data", "file", "part", "pending", "read_up_to", "source")

    def __init__(self, file: FileKey, part: Part, charge: int) -> None:
        super().__init__(charge)
        self.file = file
        self.part = part
        self.data: bytes | None = None
        self.pending: PendingBlock | None = None
        self.source: Source = "memory"  # What the first read of its bytes is credited to.
        self.read_up_to = 0
        self.buffer: Any = None

    def history_key(self) -> int:
        return hash_of(self.file, self.part)


class PendingBlock:
    """A block on its way. Whoever claimed it sets `fetcher`, and then fills or fails it."""

    __slots__ = ("_claimed_at", "_gate", "block", "data", "done", "error", "fetcher", "index")

    def __init__(self, block: Block, index: int) -> None:
        self.block = block
        self.index = index
        self.fetcher: Fetcher | None = None
        self.data: bytes | None = None
        self.error: Exception | None = None
        self.done = False
        self._claimed_at = time.monotonic()
        self._gate = threading.Lock()
        self._gate.acquire()

    def keep_buffer(self, buffer: object) -> None:
        """Keep memory for the block while it is charged, so that an eviction frees it."""
        if self.block.pending is self:
            self.block.buffer = buffer

    def take_buffer(self) -> Any:
        buffer, self.block.buffer = self.block.buffer, None
        return buffer

    def wait(self) -> None:
        """Return once the block has come or failed, or nobody is left to bring it."""
        while not self.done:
            fetcher, age = self.fetcher, time.monotonic() - self._claimed_at
            if fetcher is not None:
                fetcher.run()
                if (runner := fetcher.runner()) in (None, threading.get_ident()):
                    return
                if runner == threading.main_thread().ident and age > guarded.MAIN_THREAD_SECONDS:
                    return
            elif age > _ORPHAN_SECONDS:
                return
            if self._gate.acquire(timeout=0.25):
                self._gate.release()

    def finish(self, data: bytes | None, error: Exception | None) -> None:
        if not self.done:  # With no call before it is set, only one thread gets past.
            self.data, self.error, self.done = data, error, True
            self._gate.release()
            self.fetcher = None
