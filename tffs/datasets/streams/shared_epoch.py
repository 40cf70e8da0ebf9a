"""The epoch that a program chose, shared with DataLoader workers which are already running."""

import ctypes
import os
import weakref
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawValue
from typing import Any

from tffs.datasets.pytorch import loader_worker

_epochs: "weakref.WeakValueDictionary[int, SharedEpoch]" = weakref.WeakValueDictionary()

_NONE = -1


class _Cell(ctypes.Structure):
    _fields_ = (("chosen", ctypes.c_int64), ("begun", ctypes.c_int64))


class SharedEpoch:
    """A process that starts workers shares a cell of memory with them, and with nobody else.

    Ranks that got one dataset from a common parent thus cannot move each other's epoch.
    """

    def __init__(self, value: int | None = None, cell: _Cell | None = None) -> None:
        self._chosen = _NONE if value is None else value
        self._cell = cell or _Cell(self._chosen, _NONE)
        # The process that shared the cell: 0 if it is not shared, and -1 for a spawning parent.
        self._owner = 0 if cell is None else -1
        self._reader = 0  # The process that last began an epoch.
        _epochs[id(self)] = self

    @property
    def value(self) -> int | None:
        """None until `set` is called."""
        return _or_none(self._chosen)

    @property
    def latest(self) -> int | None:
        """Like `value`, but in a worker it follows the parent at once."""
        return _or_none(self._own_cell().chosen)

    @property
    def begun(self) -> int | None:
        """The epoch of the last iteration since `set`, here or in a worker."""
        return _or_none(self._own_cell().begun)

    @begun.setter
    def begun(self, epoch: int) -> None:
        self._own_cell().begun = epoch

    def set(self, value: int) -> None:
        self._chosen = value
        if self._owner == os.getpid():
            self._cell.chosen, self._cell.begun = value, _NONE
        else:
            self._cell, self._owner = _Cell(value, _NONE), 0

    def begin(self) -> int | None:
        """The epoch to run now. A worker's first is the one that it was started with."""
        if self._reader == os.getpid():
            self._chosen = self._own_cell().chosen
        self._reader = os.getpid()
        return self.value

    def share(self) -> _Cell:
        """The cell for a process that is about to be started."""
        if self._owner != os.getpid() and not loader_worker():
            self._cell = RawValue(_Cell, self._chosen, self._own_cell().begun)
            self._owner = os.getpid()
        return self._cell

    def _own_cell(self) -> _Cell:
        """The cell. A child process that is not a worker first replaces its parent's."""
        if self._owner not in (0, os.getpid()) and not loader_worker():
            self._cell, self._owner = _Cell(self._chosen, _NONE), 0
        return self._cell

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory pickles only for a process that is being started. Other copies share none.
        return SharedEpoch, (self.value, self.share() if get_spawning_popen() else None)


def _or_none(number: int) -> int | None:
    return None if number == _NONE else number


def _share_all() -> None:
    for reference in _epochs.valuerefs():  # A copy, so other threads may add to it meanwhile.
        if (epoch := reference()) is not None:
            epoch.share()


os.register_at_fork(before=_share_all)
