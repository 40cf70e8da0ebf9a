"""TFRecord: a run of `length | CRC of the length | payload | CRC of the payload`."""

import struct
import zlib
from collections.abc import Iterable, Iterator

from tffs.datasets.formats.signatures import refuse_pointer
from tffs.formats.chunks import MAX_SAMPLE, ChunkReader, peek
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.crc import masked_crc32c
from tffs.formats.errors import DamagedAt

_HEADER = struct.Struct("<QI")
_CRC_SIZE = 4


def read_records(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Each payload, once its CRC has been checked. A compression is told from the content."""
    return parse_maybe_compressed(chunks, _records, is_plain=starts_a_record, may_be_zlib=True)


def frame(payload: bytes) -> bytes:
    """The record that holds a payload."""
    if len(payload) > MAX_SAMPLE:
        raise ValueError(f"The record has {len(payload)} bytes, over the limit of {MAX_SAMPLE}")
    header = _HEADER.pack(len(payload), masked_crc32c(len(payload).to_bytes(8, "little")))
    return b"".join((header, payload, masked_crc32c(payload).to_bytes(_CRC_SIZE, "little")))


def locate_records(chunks: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    """The offset and size of each record of a plain file, for `parse_record`."""
    reader = ChunkReader(chunks)
    offset = 0
    while header := reader.read(_HEADER.size):
        length = _length(header, offset)
        reader.skip(length + _CRC_SIZE)
        if reader.offset < offset + _HEADER.size + length + _CRC_SIZE:
            raise DamagedAt(f"The file ends inside a record of {length} bytes", offset)
        yield offset, reader.offset - offset
        offset = reader.offset


def parse_record(data: bytes | memoryview) -> bytes:
    return _checked(bytes(data[_HEADER.size : -_CRC_SIZE]), data[-_CRC_SIZE:], 0)


def starts_a_record(head: bytes) -> bool:
    return len(head) >= _HEADER.size and masked_crc32c(head[:8]) == _HEADER.unpack_from(head)[1]


def is_zlib(head: bytes) -> bool:
    """Whether this starts a ZLIB file of records. zlib's signature alone also fits some text."""
    stream = zlib.decompressobj()
    try:
        return starts_a_record(stream.decompress(head, _HEADER.size)) or stream.eof
    except zlib.error:
        return False


def _records(chunks: Iterator[bytes]) -> Iterator[bytes]:
    head, chunks = peek(chunks)
    refuse_pointer(head)
    read = ChunkReader(chunks).read
    offset = 0
    while header := read(_HEADER.size):
        length = _length(header, offset)
        payload = read(length)
        crc = read(_CRC_SIZE)
        if len(crc) < _CRC_SIZE:
            raise DamagedAt(f"The file ends inside a record of {length} bytes", offset)
        yield _checked(payload, crc, offset)
        offset += _HEADER.size + length + _CRC_SIZE


def _length(header: bytes, offset: int) -> int:
    if len(header) < _HEADER.size:
        raise DamagedAt("The file ends inside a record's header", offset)
    length, length_crc = _HEADER.unpack(header)
    if masked_crc32c(header[:8]) != length_crc:
        hint = "" if offset else ", so this may not be a TFRecord file"
        raise DamagedAt(f"A record's length fails its CRC{hint}", offset)
    if length > MAX_SAMPLE:
        raise DamagedAt(f"A record has {length} bytes, over the limit of {MAX_SAMPLE}", offset)
    return int(length)


def _checked(payload: bytes, crc: bytes | memoryview, offset: int) -> bytes:
    if masked_crc32c(payload) != int.from_bytes(crc, "little"):
        raise DamagedAt("A record fails its CRC", offset)
    return payload
