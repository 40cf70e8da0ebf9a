"""Finds the chunks of a Parquet column that pyarrow will read next, so as to fetch them early.

pyarrow makes one read at a time of a Python file object, so each chunk would cost a round trip.
"""

import bisect
import io
import sys
from collections.abc import Iterator
from typing import Any

from tffs.core.read import Snapshot

# How far ahead to fetch, for each read. This is also the most that a reader of one row group
# wastes. A larger chunk is fetched in parallel anyway, so its round trip matters little.
_AHEAD_BYTES = 4 << 20
_AHEAD_GROUPS = 8

# Parsing a larger footer a second time would take longer than the round trips that it saves.
_LARGEST_FOOTER = 1 << 20


def is_read_by_pyarrow(path: str) -> bool:
    return path.endswith((".parquet", ".pq")) and "pyarrow.parquet" in sys.modules


def read_footer(file: Snapshot) -> Any:
    """pyarrow's metadata, or None. Whatever is wrong with the file is for its reader to report."""
    size = file.stat.size
    try:
        length = int.from_bytes(file.read(max(size - 8, 0), 4), "little")
        if length > min(_LARGEST_FOOTER, size - 8):
            return None
        footer = io.BytesIO(file.read(size - 8 - length, length + 8))
        return sys.modules["pyarrow.parquet"].read_metadata(footer)
    except Exception:
        return None


def next_chunks(metadata: Any, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The (offset, length) in later row groups of the columns that a read holds whole."""

    def span(group: int, column: int) -> tuple[int, int]:
        chunk = metadata.row_group(group).column(column)
        first = chunk.dictionary_page_offset or chunk.data_page_offset
        return first, first + chunk.total_compressed_size

    groups, columns = range(metadata.num_row_groups), range(metadata.num_columns)
    if not columns or (group := bisect.bisect(groups, start, key=lambda g: span(g, 0)[0]) - 1) < 0:
        return
    low = bisect.bisect_left(columns, start, key=lambda column: span(group, column)[0])
    high = bisect.bisect(columns, end, key=lambda column: span(group, column)[1]) - 1
    if low > high or span(group, low)[0] != start:
        return
    room = _AHEAD_BYTES
    for later in groups[group + 1 :][:_AHEAD_GROUPS]:
        first, last = span(later, low)[0], span(later, high)[1]
        room -= last - first
        if room < 0 or not 0 <= first < last:
            return
        yield first, last - first
