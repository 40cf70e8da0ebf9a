"""Keeps `os.fork()` safe while other threads are at work."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Protocol

from tffs._interpreter.signals import hold_signals

if not hasattr(os, "register_at_fork"):
    raise ImportError("tffs needs Linux or macOS, and does not support Windows. It runs in WSL.")

# A fork goes ahead after this long whatever other threads do: waiting on is a hang too.
_LONGEST_HOLD_SECONDS = 10.0


class _ForkAware(Protocol):
    def _after_fork(self) -> None: ...


_watched: dict[int, "weakref.ref[_ForkAware]"] = {}
_holders: dict[object, int] = {}  # The thread of each hold.
_forkers: dict[int, float] = {}  # When each thread stops waiting to fork.
_abandoned: list[object] = []


def repair_after_fork(target: _ForkAware) -> None:
    """Call `target._after_fork()` in every forked child, for as long as `target` lives."""
    key, forget = id(target), _watched.pop
    _watched[key] = weakref.ref(target, lambda _: forget(key, None))


def abandon(leftover: object) -> None:
    """Keep a parent's object alive in the child, where its finalizer might wait on a lock."""
    _abandoned.append(leftover)


@contextlib.contextmanager
def hold_forks() -> Iterator[None]:
    """Make a fork in another thread, and a signal handler in this one, wait until this block ends.

    For short work that takes a process-wide lock which a child could inherit taken: an import,
    a name lookup, a TLS handshake. A handler that used tffs could meet the same lock.
    """
    with hold_signals():
        me, hold = threading.get_ident(), object()
        may_wait = me not in _holders.copy().values() and me not in _forkers
        try:  # Ctrl-C may strike between any two of these lines.
            _holders[hold] = me
            while may_wait and _is_fork_due():
                del _holders[hold]
                time.sleep(0.001)
                _holders[hold] = me
            yield
        finally:
            _holders.pop(hold, None)


def _is_fork_due() -> bool:
    """Ctrl-C during a fork can stop `_in_parent`, so an entry counts only for a while."""
    return any(time.monotonic() < deadline + 1 for deadline in _forkers.copy().values())


def _before_fork() -> None:
    me = threading.get_ident()
    _forkers[me] = deadline = time.monotonic() + _LONGEST_HOLD_SECONDS
    while set(_holders.copy().values()) - {me} and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_parent() -> None:
    _forkers.pop(threading.get_ident(), None)


def _in_child() -> None:
    me = threading.get_ident()
    _forkers.clear()
    for hold, thread in _holders.copy().items():
        if thread != me:
            del _holders[hold]
    for reference in _watched.copy().values():
        target = reference()
        if target is not None:
            target._after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
