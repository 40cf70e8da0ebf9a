"""Reads that are one call: a range, or many ranges of one file."""

import operator
import sys
from collections.abc import Iterable
from typing import Any

from tffs.core.read.local import NotRegularFile
from tffs.core.read.pinning import Snapshots
from tffs.core.runtime import byte_view
from tffs.core.store import Location


def read_bytes(
    snapshots: Snapshots, location: Location, offset: int = 0, length: int | None = None
) -> bytes:
    offset = _not_negative(offset, "offset", location)
    limit = sys.maxsize if length is None else _not_negative(length, "length", location)
    try:
        return snapshots.read(
            location, lambda file: file.read(offset, limit), [(offset, limit)], may_stream=True
        )
    except NotRegularFile as error:
        with error.as_stream() as pipe:
            return pipe.read(None if length is None else offset + limit)[offset:]


def read_into(snapshots: Snapshots, location: Location, buffer: Any, offset: int) -> int:
    view = byte_view(buffer, writable=True)
    offset = _not_negative(offset, "offset", location)
    wanted = [(offset, len(view))]
    return snapshots.read(location, lambda file: file.read_into([(offset, view)]), wanted)


def read_ranges(
    snapshots: Snapshots, location: Location, ranges: Iterable[tuple[int, int]]
) -> list[bytes]:
    checked = [
        (_not_negative(offset, "offset", location), _not_negative(length, "length", location))
        for offset, length in ranges
    ]
    return snapshots.read(location, lambda file: file.read_ranges(checked), checked)


def _not_negative(value: int, name: str, location: Location) -> int:
    number = operator.index(value)
    if number < 0:
        raise ValueError(f"The {name} must not be negative, but is {number}: {location.path!r}")
    return number
