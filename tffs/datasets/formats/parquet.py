"""Parquet rows, through pyarrow. It is handed a function that reads, and so makes no request."""

import contextlib
import io
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tffs._interpreter.forks import hold_forks
from tffs.formats.errors import DamagedAt, Refused

Read = Callable[[int, int], bytes | memoryview]
"""Takes an offset and a length."""

MAGIC = b"PAR1"

# How much of a column pyarrow reads at a time, and about how much is decoded at a time.
_STEP = 1 << 20
_MOST_ROWS_IN_STEP = 1024

# Columns up to this size in a row group are fetched in parallel. pyarrow would ask in turn.
_SMALL_COLUMN = 2 * _STEP


def read_footer(read: Read, size: int) -> Any:
    """pyarrow's metadata. Its own reader would fetch 64 KiB, however short the footer is."""
    parquet = load_pyarrow().parquet
    tail = bytes(read(max(size - 8, 0), min(size, 8)))
    if tail.endswith(b"PARE"):
        raise Refused("The Parquet file is encrypted")
    start = size - 8 - int.from_bytes(tail[:4], "little")
    if not tail.endswith(MAGIC) or start < len(MAGIC):
        raise DamagedAt("The Parquet footer is missing: the file is cut short", max(size - 8, 0))
    data = io.BytesIO(MAGIC + read(start, size - 8 - start) + tail)
    with pyarrow_errors("The Parquet footer is damaged", lambda: start, []):
        footer = parquet.read_metadata(data)
    if start == len(MAGIC) and footer.num_rows:  # The `_metadata` that Dask and Spark can write.
        raise Refused("The file only describes other Parquet files. Use a pattern like *.parquet")
    return footer


def columns_of(schema: Any) -> tuple[list[str], list[Any]]:
    """The names, and the `value_type` of each."""
    return list(schema.names), list(map(value_type, schema.types))


def value_type(kind: Any) -> Any:
    """What an Arrow type is in Python, as JSON: a name, a list or dict of such, or None if null."""
    types = load_pyarrow().types
    if types.is_null(kind):
        return None
    if types.is_struct(kind):
        return {field.name: value_type(field.type) for field in kind}
    if types.is_map(kind):
        return [{"key": value_type(kind.key_type), "value": value_type(kind.item_type)}]
    if types.is_dictionary(kind):
        return value_type(kind.value_type)
    if hasattr(kind, "storage_type"):
        return value_type(kind.storage_type)
    if hasattr(kind, "value_type"):
        return [value_type(kind.value_type)]
    if types.is_integer(kind) or types.is_floating(kind):
        return "number"
    return re.sub(r"large_|fixed_size_|_view|[\d\[(].*", "", str(kind))


def row_groups(footer: Any) -> list[tuple[int, int]]:
    """The rows of each, and its bytes once decompressed."""
    groups = map(footer.row_group, range(footer.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def small_columns(footer: Any, group: int, columns: Sequence[str] | None) -> list[tuple[int, int]]:
    """The offset and length of the columns that are best fetched whole, with neighbours joined."""
    row_group = footer.row_group(group)
    prefixes = tuple(f"{name}." for name in columns or ())
    ranges: list[tuple[int, int]] = []
    for chunk in map(row_group.column, range(row_group.num_columns)):
        is_wanted = columns is None or f"{chunk.path_in_schema}.".startswith(prefixes)
        if is_wanted and chunk.total_compressed_size <= _SMALL_COLUMN:
            start = _start_of(chunk)
            end = start + chunk.total_compressed_size
            if ranges and sum(ranges[-1]) == start:
                start = ranges.pop()[0]
            ranges.append((start, end - start))
    return ranges


def read_rows(
    read: Read, size: int, footer: Any, group: int, columns: Sequence[str] | None, first: int
) -> Iterator[dict[str, Any]]:
    """A row group's rows from the `first` on. Only a little of it is in memory at a time."""
    row_group, file = footer.row_group(group), Input(read, size)
    step = _STEP * row_group.num_rows // max(row_group.total_byte_size, 1)
    step = min(max(step, 1), _MOST_ROWS_IN_STEP)
    offset = _start_of(row_group.column(0))
    with pyarrow_errors(f"Row group {group} is damaged", lambda: offset, file.failures):
        reader = load_pyarrow().parquet.ParquetFile(
            file,
            metadata=footer,
            buffer_size=_STEP,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        for batch in reader.iter_batches(step, [group], columns, use_threads=False):
            if first < len(batch):
                yield from batch.slice(first).to_pylist()
            first = max(first - len(batch), 0)
    raise DamagedAt(f"Row group {group} has fewer rows than the footer says", offset)


def _start_of(chunk: Any) -> int:
    return int(chunk.dictionary_page_offset or chunk.data_page_offset)


class Input(io.RawIOBase):
    """A file for pyarrow to read."""

    def __init__(self, read: Read, size: int) -> None:
        self.failures: list[Exception] = []
        self._read, self._size, self.position = read, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self._size)[whence]
        return self.position

    def read(self, size: int = -1) -> Any:
        try:
            data = self._read(self.position, max(min(size, self._size - self.position), 0))
        except Exception as error:
            self.failures.append(error)
            raise
        self.position += len(data)
        return data


@contextlib.contextmanager
def pyarrow_errors(
    cause: str, offset: Callable[[], int], failures: list[Exception]
) -> Iterator[None]:
    """Translates pyarrow's errors. Its damage is OSError too, so `failures` has failed reads."""
    try:
        yield
    except (OSError, ValueError, OverflowError, NotImplementedError) as error:
        if failures:
            raise failures.pop() from None
        if isinstance(error, OSError | UnicodeError | load_pyarrow().ArrowInvalid):
            raise DamagedAt(f"{cause}: {str(error).strip()}", offset()) from None
        # Such as a time that no `datetime` can hold, which `skip_damaged` must not pass over.
        raise Refused(f"pyarrow cannot read the file: {error}") from None


def load_pyarrow() -> Any:
    try:
        with hold_forks():
            import pyarrow.parquet
    except ImportError:
        raise Refused("Parquet and Arrow need pyarrow: pip install 'tffs[parquet]'") from None
    return pyarrow
