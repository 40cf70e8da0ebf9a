"""A small value that a process shares with its DataLoader's workers, and with nobody else."""

import contextlib
import fcntl
import functools
import itertools
import os
import pickle
import tempfile
from collections.abc import Iterator
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import Any, Generic, TypeVar

from tffs.datasets.pytorch import loader_worker

Value = TypeVar("Value")

_SLOT_SIZE = 4096


class _SlotFile:
    """A nameless file. Unlike a semaphore, its lock is released when a worker is killed."""

    def __init__(self, inherited: Any = None) -> None:
        self.owner = os.getpid() if inherited is None else None
        self.offsets = itertools.count(0, _SLOT_SIZE)
        if inherited is None:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())
        else:
            self.descriptor = inherited.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        return _SlotFile, (DupFd(self.descriptor),)


@functools.cache
def _file_of(process: int) -> _SlotFile:
    """One file serves all of a process's values, so many datasets take one descriptor."""
    return _SlotFile()


class SharedValue(Generic[Value]):
    """Any other child, such as a rank, gets a copy of the value as it was when it was started."""

    def __init__(self, value: Value, slot: tuple[_SlotFile, int] | None = None) -> None:
        self.last_seen = value
        self._slot = slot

    @contextlib.contextmanager
    def locked(self) -> Iterator[Value]:
        """The current value, to be read or changed in place."""
        if self._slot is None or not self._may_use(self._slot[0]):
            yield self.last_seen
            return
        file, offset = self._slot
        try:
            fcntl.lockf(file.descriptor, fcntl.LOCK_EX, _SLOT_SIZE, offset)
            self.last_seen = pickle.loads(os.pread(file.descriptor, _SLOT_SIZE, offset))
            try:
                yield self.last_seen
            finally:
                os.pwrite(file.descriptor, pickle.dumps(self.last_seen), offset)
        finally:
            fcntl.lockf(file.descriptor, fcntl.LOCK_UN, _SLOT_SIZE, offset)

    def get(self) -> Value:
        with self.locked() as value:
            return value

    def share(self) -> None:
        """Call this before starting a process that may become a worker."""
        value = self.get()
        if self._slot is None or not self._may_use(self._slot[0]):
            file = _file_of(os.getpid())
            offset = next(file.offsets)
            os.pwrite(file.descriptor, pickle.dumps(value), offset)
            self._slot = file, offset

    def __reduce__(self) -> tuple[Any, ...]:
        # A descriptor pickles only for a process that is being started. Other copies share nothing.
        if get_spawning_popen():
            self.share()
            return SharedValue, (self.last_seen, self._slot)
        return SharedValue, (self.get(),)

    @staticmethod
    def _may_use(file: _SlotFile) -> bool:
        return file.owner == os.getpid() or loader_worker() is not None
