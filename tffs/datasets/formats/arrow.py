"""Arrow's IPC streams and files, through pyarrow. Record batches are read whole."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from tffs.datasets.formats.parquet import Input, Read, load_pyarrow, pyarrow_errors
from tffs.formats.chunks import ChunkReader
from tffs.formats.errors import DamagedAt

_FILE_MAGIC, _STREAM_MAGIC = b"ARROW1\0\0", b"\xff\xff\xff\xff"

# Small record batches are joined until they are worth a request.
_LEAST_SEGMENT = 256 << 10

_REQUEST_SIZE = 8 << 20
_ROWS_IN_STEP = 64

_DAMAGED = "The Arrow data is damaged or cut short, so copy it anew"


class Segment(NamedTuple):
    """Neighbouring record batches. They start and stop at a stream's bytes, or a file's batches."""

    rows: int
    size: int
    start: int
    stop: int


def is_arrow(head: bytes) -> bool:
    return head.startswith((_FILE_MAGIC, _STREAM_MAGIC))


def scan(head: bytes, chunks: Iterable[bytes], read: Read, size: int) -> tuple[Any, list[Segment]]:
    """The schema and the segments. A file's first starts at 0, and a stream's after its schema."""
    ipc, stream = load_pyarrow().ipc, ChunkReader(chunks)
    is_file = head.startswith(_FILE_MAGIC)
    file = Input(read if is_file else lambda _, length: stream.read(length), size)
    segments: list[Segment] = []
    start = 0
    with pyarrow_errors(_DAMAGED, lambda: file.position, file.failures):
        if is_file:
            reader = ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(file)
            start = stream.offset
        for batch in batches:
            stop = start + 1 if is_file else stream.offset
            own = Segment(len(batch), batch.get_total_buffer_size(), start, stop)
            # A stream's dictionaries lie between its batches, so it is read from its start.
            is_tied = not is_file and reader.stats.num_dictionary_batches
            if segments and (is_tied or segments[-1].size < _LEAST_SEGMENT):
                last = segments.pop()
                own = Segment(last.rows + own.rows, last.size + own.size, last.start, stop)
            segments.append(own)
            start = stop
    if not is_file and stream.offset < size:
        raise DamagedAt("More follows the Arrow stream. Save each in its own file", stream.offset)
    return reader.schema, segments


def read_rows(
    read: Read,
    size: int,
    schema: bytes,
    segment: Segment,
    columns: Sequence[str] | None,
    first: int,
) -> Iterator[dict[str, Any]]:
    """A segment's rows from the `first` on. `schema` is a stream's first message, or empty."""
    ipc, (_, _, start, stop) = load_pyarrow().ipc, segment
    chunks = (read(at, min(_REQUEST_SIZE, stop - at)) for at in range(start, stop, _REQUEST_SIZE))
    stream = ChunkReader(chain([schema], chunks))
    file = Input((lambda _, length: stream.read(length)) if schema else read, size)
    with pyarrow_errors(_DAMAGED, lambda: start if schema else file.position, file.failures):
        if schema:
            batches = ipc.open_stream(file)
        else:
            batches = map(ipc.open_file(file).get_batch, range(start, stop))
        for whole in batches:
            batch = whole if columns is None else whole.select(columns)
            batch.validate(full=True)  # Nothing else checks the offsets, and a bad one can crash.
            for row in range(first, len(batch), _ROWS_IN_STEP):
                yield from batch.slice(row, _ROWS_IN_STEP).to_pylist()
            first = max(first - len(batch), 0)
    raise DamagedAt("The Arrow data has fewer rows than its index says", start)
