"""Reads that are one call: a range, or many ranges of one file."""

import operator
import sys
from collections.abc import Iterable
from typing import Any

from tffs.core.buffers import byte_view
from tffs.core.engine import Engine, NotRegularFile
from tffs.core.opening import open_pipe
from tffs.core.stores import Location


def read_bytes(engine: Engine, location: Location, offset: int, length: int | None) -> bytes:
    offset = _not_negative(offset, "offset", location)
    limit = sys.maxsize if length is None else _not_negative(length, "length", location)
    try:
        return engine.read_one_version(
            location, lambda snapshot: snapshot.read(offset, limit), wanted=(offset, limit)
        )
    except NotRegularFile as error:
        with open_pipe(error) as pipe:
            return pipe.read(None if length is None else offset + limit)[offset:]


def read_into(engine: Engine, location: Location, buffer: Any, offset: int) -> int:
    view = byte_view(buffer, writable=True)
    offset = _not_negative(offset, "offset", location)
    return engine.read_one_version(
        location, lambda snapshot: snapshot.read_into(offset, view), wanted=(offset, len(view))
    )


def read_ranges(
    engine: Engine, location: Location, ranges: Iterable[tuple[int, int]]
) -> list[bytes]:
    checked = [
        (_not_negative(offset, "offset", location), _not_negative(length, "length", location))
        for offset, length in ranges
    ]
    return engine.read_one_version(
        location,
        lambda snapshot: snapshot.read_ranges(checked),
        wanted=checked[0] if checked else (0, 0),
    )


def _not_negative(value: int, name: str, location: Location) -> int:
    number = operator.index(value)
    if number < 0:
        raise ValueError(f"The {name} must not be negative, but is {number}: {location.path!r}")
    return number
