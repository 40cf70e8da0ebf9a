"""Where blocks come from when memory lacks them: the disk tier, and then the store."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tffs.cache.blocks import FileKey
from tffs.core.buffers import NewBytes
from tffs.core.cancellation import Scope
from tffs.core.pool import Task
from tffs.core.stores import Location
from tffs.core.streams import RangeStream
from tffs.errors import FileChangedError, path_error
from tffs.plugin import Stat

if TYPE_CHECKING:
    from tffs.core.engine import Engine

# Another process's download that brings no block for this long is stopped or stalled.
PATIENCE_SECONDS = 3.0

Deliver = Callable[[int, bytes], object]
Destination = Callable[[int], Sequence[memoryview]]
"""The views that make up a block, in order, or none if it is to be delivered as `bytes`."""
Room = Callable[[int], NewBytes | None]
"""Memory that was set aside for a block that is to be delivered, if any was."""


def _no_room(index: int) -> None:
    return None


class BlockSource:
    """One version of one file, below the memory tier."""

    def __init__(self, engine: Engine, location: Location, file: FileKey, stat: Stat) -> None:
        self.engine = engine
        self.location = location
        self.file = file
        self.stat = stat
        self.block_size = engine.blocks.block_size

        self.current: Task[Stat | None] | None = None
        """Asks the store what is there now, if this version is a guess."""

    def check_guess(self, *, wait: bool) -> None:
        if self.current is not None and (wait or self.current.done):
            now = self.current.result()
            if now is None or (now.version, now.size) != (self.file.version, self.file.size):
                raise path_error(FileChangedError, self.location.path, "The file has changed")

    def block_length(self, index: int) -> int:
        return min(self.block_size, self.file.size - index * self.block_size)

    def new_block(self, index: int) -> NewBytes:
        return NewBytes(self.block_length(index))

    def receive(
        self, offset: int, end: int, scope: Scope, use: Callable[[RangeStream], None]
    ) -> None:
        """Have `use` consume a range, straight from the store."""
        # Read-ahead that outlives a test's `mock_aws` must not go on to the real store.
        if self.location.store.plugin.store_id() != self.file.name[0]:
            raise path_error(FileChangedError, self.location.path, "The store is another one now")
        try:
            with RangeStream(self.location, self.stat, offset, end, scope) as stream:
                use(stream)
        except FileChangedError:
            self.engine.stats.invalidate(self.file.name)
            raise

    def fetch(
        self,
        indices: range,
        scope: Scope,
        deliver: Deliver,
        *,
        destination: Destination = lambda index: (),
        room: Room = _no_room,
        insist: bool = False,
    ) -> None:
        """Deliver each block in order. One from disk goes to its `destination`, if it has one."""
        disk = self.engine.disk
        entries = None if disk is None else disk.entries(self.file, self.block_size)
        if disk is None or entries is None:
            self._download(indices, scope, deliver, room)
            return
        index, waited = indices.start, 0.0
        while index < indices.stop:
            rest = range(index, indices.stop)
            stop = self.read_from_disk(rest, scope, deliver, destination, room)
            if stop > index:
                index, waited = stop, 0.0
                continue
            with disk.claim(entries, index, indices.stop - index, insist=insist) as claim:
                if claim is not None:
                    run = range(index, index + claim.count)
                    self._download(run, scope, deliver, room, claim.store)
                    index = run.stop
                elif waited >= PATIENCE_SECONDS:
                    self._download(rest, scope, deliver, room)
                    return
                else:
                    pause = min(0.002 + waited / 4, 0.02)
                    time.sleep(pause)
                    waited += pause

    def _download(
        self,
        indices: range,
        scope: Scope,
        deliver: Deliver,
        room: Room,
        store: Callable[[bytes], None] | None = None,
    ) -> None:
        def use(stream: RangeStream) -> None:
            for index in indices:
                block = room(index) or self.new_block(index)
                stream.fill(block.view)
                data = block.finish()
                if store is not None:
                    store(data)  # First, since a worker may exit as soon as it has its last block.
                deliver(index, data)

        end = min(indices.stop * self.block_size, self.file.size)
        self.receive(indices.start * self.block_size, end, scope, use)

    def read_from_disk(
        self,
        indices: range,
        scope: Scope,
        deliver: Deliver,
        destination: Destination,
        room: Room = _no_room,
    ) -> int:
        """Like `fetch`, as far as the disk tier has the blocks. Returns the first that it lacks."""
        disk = self.engine.disk
        entries = None if disk is None else disk.entries(self.file, self.block_size)
        if disk is None or entries is None:
            return indices.start
        for run in entries.split(indices):
            blocks = list(map(destination, run))
            new: dict[int, NewBytes] = {}
            for index, views in zip(run, blocks, strict=True):
                if not views:
                    if not new and not entries.may_have(index):
                        return run.start
                    new[index] = room(index) or self.new_block(index)
                    blocks[index - run.start] = [new[index].view]
            stop = run.start + scope.write(entries.read_into, run.start, blocks, disk.clock())
            size = min(stop * self.block_size, self.file.size) - run.start * self.block_size
            self.engine.counters.bytes_from_disk += size
            for index, block in new.items():
                if index < stop:
                    deliver(index, block.finish())
            if stop < run.stop:
                return stop
        return indices.stop
