"""Reading a file that arrives as a run of chunks."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain

# A sample is held whole, and a small compressed file can claim any size. This is protobuf's limit.
MAX_SAMPLE = 2 << 30

_SKIP_STEP = 1 << 20

# A tar header, the longest start of a file that a format asks to see.
_HEAD_SIZE = 512


class ChunkReader:
    """Exact reads. Memory grows with the bytes that really come, never with the size asked for."""

    def __init__(self, chunks: Iterable[bytes | memoryview]) -> None:
        self._chunks = iter(chunks)
        self._chunk: bytes | memoryview = b""
        self._start = 0
        self.offset = 0

    def read(self, size: int) -> bytes:
        """`size` bytes, or fewer at the end."""
        end = self._start + size
        if end <= len(self._chunk):
            data = self._chunk[self._start : end]
            self._start = end
        else:
            data = self._gather(size)
        self.offset += len(data)
        return data if type(data) is bytes else bytes(data)  # The call would slow small records.

    def skip(self, size: int) -> None:
        """Pass over `size` bytes, or fewer at the end."""
        while size and (data := self.read(min(size, _SKIP_STEP))):
            size -= len(data)

    def _gather(self, size: int) -> bytes:
        gathered = io.BytesIO()
        size -= gathered.write(memoryview(self._chunk)[self._start :])
        self._chunk, self._start = b"", 0
        for chunk in self._chunks:
            count = gathered.write(memoryview(chunk)[:size])
            size -= count
            if not size:
                self._chunk, self._start = chunk, count
                break
        return gathered.getvalue()


def peek(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """The start of the data, and all of its chunks."""
    rest = iter(chunks)
    head = b""
    while len(head) < _HEAD_SIZE and (chunk := next(rest, None)) is not None:
        head += chunk
    return head[:_HEAD_SIZE], chain([head], rest)
