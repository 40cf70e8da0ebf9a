"""Reading a file that arrives as a run of chunks, and may be compressed as a whole."""

import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import TypeVar

from tffs.formats.errors import DamagedAt, Refused

Item = TypeVar("Item")

GZIP, ZLIB = 31, 15  # As zlib's `wbits`.

# A sample is held whole, and a small compressed file can claim any size. This is protobuf's limit.
MAX_SAMPLE = 2 << 30

# The most that one step of decompression yields, however well the data was compressed.
_INFLATED_CHUNK = 256 << 10

_SKIP_STEP = 1 << 20

# A tar header, the longest start of a file that a format asks to see.
_HEAD_SIZE = 512

# Never decompressed. They are recognised so that the error names the cause.
_OTHER_COMPRESSIONS = {
    "Zstandard": rb"\x28\xb5\x2f\xfd",
    "xz": rb"\xfd7zXZ\x00",
    "bzip2": rb"BZh[1-9]1AY&SY",
    "LZ4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04",
}


class _StreamDamage(DamagedAt):
    """Damage to the compressed stream itself, whose offset counts stored bytes."""


class ChunkReader:
    """Exact reads. Memory grows with the bytes that really come, never with the size asked for."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._chunk = b""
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
        return data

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


def parse_maybe_compressed(
    chunks: Iterable[bytes],
    parse: Callable[[Iterator[bytes]], Iterator[Item]],
    *,
    is_plain: Callable[[bytes], bool] = lambda head: False,
    may_be_zlib: bool = False,
) -> Iterator[Item]:
    """Run `parse` on the data, decompressed if it starts as a compressed stream does.

    `is_plain` is asked first, since a format's own first bytes can look like a signature.
    """
    head, chunks = peek(chunks)
    kind = None if is_plain(head) else _compression(head, may_be_zlib)
    if kind is None:
        yield from parse(chunks)
        return
    try:
        yield from parse(_inflate(chunks, kind))
    except _StreamDamage:
        raise
    except DamagedAt as damage:
        raise DamagedAt(damage.cause, damage.offset, inflated=True) from None


def _compression(head: bytes, may_be_zlib: bool) -> int | None:
    if head.startswith(b"\x1f\x8b"):
        return GZIP
    if may_be_zlib and head and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return ZLIB
    for name, signature in _OTHER_COMPRESSIONS.items():
        if re.match(signature, head):
            raise Refused(f"The file is compressed with {name}. Unpack it, or use gzip")
    return None


def _inflate(chunks: Iterator[bytes], kind: int) -> Iterator[bytes]:
    """Streams may follow one another, as `cat` and bgzip leave them, and be padded with zeros.

    `gzip.GzipFile` is not used because it cannot read TFRecord's ZLIB, and does not say where
    the damage is.
    """
    stream = zlib.decompressobj(kind)
    end = 0
    for chunk in chunks:
        end += len(chunk)
        while True:
            if stream.eof:
                if not (chunk := chunk.lstrip(b"\0")):
                    break
                stream = zlib.decompressobj(kind)
            try:
                data = stream.decompress(chunk, _INFLATED_CHUNK)
            except zlib.error as error:
                cause = f"The compressed data is damaged here or soon after: {error}"
                raise _StreamDamage(cause, end - len(chunk)) from None
            chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
            if data:
                yield data
            elif not chunk:
                break
    if not stream.eof:
        raise _StreamDamage("The compressed data is cut short", end)
