"""Keeps the idle connections of all hosts and stores from taking every descriptor."""

import os
import weakref
from typing import Protocol


class _Pool(Protocol):
    def count_idle(self) -> int: ...

    def close_oldest_idle(self) -> None: ...


_pools: "weakref.WeakValueDictionary[int, _Pool]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_pools.clear)  # A child leaves its parent's connections alone.


def register(pool: _Pool) -> None:
    _pools[id(pool)] = pool


def make_room() -> None:
    """Close one idle connection, if they hold over an eighth of the descriptors."""
    counts = {pool: pool.count_idle() for each in _pools.valuerefs() if (pool := each())}
    if 0 < os.sysconf("SC_OPEN_MAX") < 8 * sum(counts.values()):
        max(counts, key=counts.__getitem__).close_oldest_idle()
