"""An epoch number that reaches DataLoader workers which are already running."""

import os
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

from tffs.datasets.pytorch import loader_worker

_epochs: "weakref.WeakValueDictionary[int, Epoch]" = weakref.WeakValueDictionary()


class Epoch:
    """A process that starts workers shares a cell of memory with them, and with nobody else.

    Ranks that got one dataset from a common parent thus cannot move each other's epoch.
    """

    def __init__(self, value: int = 0, cell: Any = None) -> None:
        self.value = value
        self._cell = cell
        self._owner = 0  # The process that made the cell.
        self._reader = 0  # The process that last began an epoch.
        _epochs[id(self)] = self

    def set(self, value: int) -> None:
        self.value = value
        if self._owner == os.getpid():
            self._cell.value = value
        else:
            self._cell = None

    def begin(self) -> int:
        """The epoch to run now. A worker's first is the one that it was started with."""
        if self._reader == os.getpid() and self._cell is not None and loader_worker():
            self.value = self._cell.value
        self._reader = os.getpid()
        return self.value

    def share(self) -> Any:
        """The cell for a process that is about to be started."""
        if self._owner != os.getpid() and not loader_worker():
            self._cell, self._owner = RawValue("q", self.value), os.getpid()
        return self._cell

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can travel only to a process that is being started. Other copies go alone.
        return Epoch, (self.value, self.share() if get_spawning_popen() else None)


def _share_all() -> None:
    for reference in _epochs.valuerefs():  # A copy, so other threads may add to it meanwhile.
        if (epoch := reference()) is not None:
            epoch.share()


os.register_at_fork(before=_share_all)
