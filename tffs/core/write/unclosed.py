"""Ends the writers that the program never closes: when they are collected, or else at exit."""

import _thread
import contextlib
import gc
import os
import time
import weakref
from collections.abc import Sequence
from functools import partial
from types import FrameType
from typing import Any, Protocol

from tffs._interpreter.holders import Holders
from tffs._interpreter.shutdown import after_exit_hooks
from tffs.core.runtime import Task, log
from tffs.core.write.endings import Ending, Opening

# A collection ends at once, unless another finalizer hangs.
_COLLECTION_SECONDS = 10.0


class _Writer(Protocol):
    name: str
    mode: str
    _opening: Opening

    @property
    def _is_unsettled(self) -> bool: ...

    def _end_unclosed(self, ending: Ending, wrappers: Sequence[Any] = ()) -> None: ...


_writers: dict[int, "weakref.ref[_Writer]"] = {}
_latest: dict[str, Opening] = {}  # Of the writers in mode "w", by name.
_collected: dict[int, Task[None]] = {}
_unjudged: set[int] = set()


def watch(writer: _Writer) -> None:
    _writers[id(writer)] = weakref.ref(writer, partial(_writers.pop, id(writer)))
    if writer.mode == "wb":
        if earlier := _latest.get(writer.name):
            earlier.successor = writer._opening
        _latest[writer.name] = writer._opening


def finalize(writer: _Writer, frame: FrameType | None) -> None:
    """For the writer's finalizer, which `frame` has set off."""
    if _latest.get(writer.name) is writer._opening:
        _latest.pop(writer.name, None)
    if not writer._is_unsettled:
        return
    if id(writer) in _writers:  # Only the cycle collector clears weak references before that.
        writer._opening.at_drop(frame, writer._end_unclosed)
        return
    # The collector may run under any lock, and it finalizes the writer's wrappers in any order.
    # So a thread goes on afterwards, and the garbage is kept to show it what held the writer.
    _unjudged.add(id(writer))
    gc.set_debug(gc.get_debug() | gc.DEBUG_SAVEALL)
    task = _collected[id(writer)] = Task(partial(_end_collected, writer, gc.get_stats()))
    with contextlib.suppress(RuntimeError):  # If no thread can start, exit does the work.
        _thread.start_new_thread(task.run, ())


def _end_collected(writer: _Writer, collections: object) -> None:
    deadline = time.monotonic() + _COLLECTION_SECONDS
    while gc.get_stats() == collections and time.monotonic() < deadline:
        time.sleep(0.001)
    try:
        ending = writer._opening.at_collection(writer, Holders(gc.garbage.copy()))
    finally:
        _unjudged.discard(id(writer))
        if not _unjudged:
            _release_garbage()
    writer._end_unclosed(ending)
    del _collected[id(writer)]


def _release_garbage() -> None:
    gc.set_debug(gc.get_debug() & ~gc.DEBUG_SAVEALL)
    gc.garbage.clear()


@after_exit_hooks
def _end_at_exit() -> None:
    writers = [reference() for reference in _writers.copy().values()]
    if left_open := [writer for writer in writers if writer and writer._is_unsettled]:
        log.propagate = False  # The root's handlers are closed, so report to standard error.
        holders = Holders(gc.get_objects())
        for writer in left_open:
            ending = writer._opening.at_exit(writer, holders)
            writer._end_unclosed(ending, holders.wrappers_of(writer))
    for task in _collected.copy().values():
        task.result()


def _after_fork() -> None:
    _collected.clear()
    if _unjudged:
        _unjudged.clear()
        _release_garbage()


os.register_at_fork(after_in_child=_after_fork)
