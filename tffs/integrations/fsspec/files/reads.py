"""`cat`, `cat_file` and `cat_ranges`: whole files and slices of them, many at a time."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from tffs.core import Components
from tffs.core.read import Snapshot, Snapshots, read_bytes
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location


def read_slice(snapshots: Snapshots, location: Location, part: slice) -> bytes:
    if _needs_size(part):
        return _read_slices(snapshots, location, [part])[0]
    return read_bytes(snapshots, location, *_offset_and_length(part))


def read_ranges(
    core: Components,
    locate: Callable[[str], Location],
    names: list[str],
    starts: Any,
    ends: Any,
    on_error: str,
) -> list[Any]:
    """Each name's slice, or its error. `starts` and `ends` hold a value for each, or are one."""
    starts, ends = (
        list(edges) if isinstance(edges, Iterable) else [edges] * len(names)
        for edges in (starts, ends)
    )
    if not len(names) == len(starts) == len(ends):
        raise ValueError("paths, starts and ends must have the same length")
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[name].append(position)

    def read(name: str) -> list[bytes]:
        slices = [slice(starts[at], ends[at]) for at in positions[name]]
        return _read_slices(core.snapshots, locate(name), slices)

    results: list[Any] = [None] * len(names)
    for name, outcome in _attempt_each(core.tasks, read, positions, on_error).items():
        for index, position in enumerate(positions[name]):
            results[position] = outcome if isinstance(outcome, Exception) else outcome[index]
    return results


def read_files(
    tasks: TaskGroup,
    read: Callable[[str], bytes],
    names: list[str],
    must_be_files: set[str],
    on_error: str,
) -> dict[str, Any]:
    """Each file's bytes, or its error, by name. Directories are left out."""

    def read_if_file(name: str) -> bytes | None:
        try:
            return read(name)
        except IsADirectoryError:
            if name in must_be_files:
                raise
            return None

    return {
        name: outcome
        for name, outcome in _attempt_each(tasks, read_if_file, names, on_error).items()
        if isinstance(outcome, bytes) or (outcome is not None and on_error == "return")
    }


def _attempt_each(
    tasks: TaskGroup, work: Callable[[str], Any], names: Iterable[str], on_error: str
) -> dict[str, Any]:
    """Each name's result, or unless `on_error` is "raise", its error."""

    def attempt(name: str) -> tuple[str, Any]:
        try:
            return name, work(name)
        except Exception as error:
            if on_error == "raise":
                raise
            return name, error

    return dict(tasks.map(attempt, names))


def _read_slices(snapshots: Snapshots, location: Location, slices: list[slice]) -> list[bytes]:
    def read(snapshot: Snapshot) -> list[bytes]:
        spans = (part.indices(snapshot.stat.size) for part in slices)
        return snapshot.read_ranges([(start, max(end - start, 0)) for start, end, _ in spans])

    wanted = [_offset_and_length(part) for part in slices if not _needs_size(part)]
    return snapshots.read(location, read, wanted or [(0, 1)])


def _needs_size(part: slice) -> bool:
    return (part.start or 0) < 0 or (part.stop or 0) < 0


def _offset_and_length(part: slice) -> tuple[int, int]:
    """The range that a slice with no negative end covers."""
    start = int(part.start or 0)
    return start, sys.maxsize if part.stop is None else max(int(part.stop) - start, 0)
