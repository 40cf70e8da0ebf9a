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
_holders: list[int] = []
_forkers: list[int] = []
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
        me = threading.get_ident()
        nested = me in _holders
        _holders.append(me)
        try:
            while _forkers and not nested and me not in _forkers:
                _holders.remove(me)
                try:
                    time.sleep(0.001)
                finally:
                    _holders.append(me)
            yield
        finally:
            _holders.remove(me)


def _before_fork() -> None:
    me = threading.get_ident()
    _forkers.append(me)
    deadline = time.monotonic() + _LONGEST_HOLD_SECONDS
    while set(_holders) - {me} and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_parent() -> None:
    _forkers.remove(threading.get_ident())


def _in_child() -> None:
    me = threading.get_ident()
    _forkers.clear()
    _holders[:] = [holder for holder in _holders if holder == me]
    for reference in _watched.copy().values():
        target = reference()
        if target is not None:
            target._after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)
