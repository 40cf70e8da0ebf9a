"""The LevelDB-style table in which TensorFlow keeps a checkpoint's index."""

from collections.abc import Iterator

import cramjam

from tffs.formats.crc import masked_crc32c
from tffs.formats.errors import Damaged

MAGIC = bytes.fromhex("57fb808b247547db")

_FOOTER = 48
_BEST_SNAPPY_RATIO = 22
_BEST_KEY_RATIO = 32  # Writers spell out every 16th key.


def items(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each key and value, with the keys ascending."""
    if len(data) < _FOOTER or not data.endswith(MAGIC):
        raise Damaged("The index is truncated, or is not a TensorFlow index")
    footer = data[-_FOOTER:]
    _, _, position = _handle(footer, 0)
    index_offset, index_size, _ = _handle(footer, position)
    previous, end = None, 0
    for _, handle in _entries(_block(data, index_offset, index_size)):
        offset, size, _ = _handle(handle, 0)
        if offset < end:
            raise Damaged("Blocks of the index overlap")
        end = offset + size + 5
        for key, value in _entries(_block(data, offset, size)):
            if previous is not None and key <= previous:
                raise Damaged("The keys of the index are out of order")
            previous = key
            yield key, value


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """A number, and the position after it. The protobuf library has no public reader of these."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    raise Damaged("A varint is truncated or too long")


def _handle(data: bytes, position: int) -> tuple[int, int, int]:
    offset, position = read_varint(data, position)
    return offset, *read_varint(data, position)


def _block(data: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + 5 > len(data) - _FOOTER:
        raise Damaged("A block lies outside the index")
    if masked_crc32c(data[offset : end + 1]) != int.from_bytes(data[end + 1 : end + 5], "little"):
        raise Damaged("A block of the index fails its CRC check")
    block, compression = data[offset:end], data[end]
    if compression == 0:
        return block
    if compression != 1:
        raise Damaged(f"A block of the index has the unknown compression {compression}")
    if read_varint(block, 0)[0] > size * _BEST_SNAPPY_RATIO:
        raise Damaged("A Snappy block claims more bytes than it can hold")
    try:
        return bytes(cramjam.snappy.decompress_raw(block))
    except cramjam.DecompressionError as error:
        raise Damaged(f"A Snappy block is damaged: {error}") from None


def _entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    if end < 0:
        raise Damaged("A block of the index is malformed")
    key, position, budget = b"", 0, _BEST_KEY_RATIO * len(block)
    while position < end:
        shared, position = read_varint(block, position)
        unshared, position = read_varint(block, position)
        length, position = read_varint(block, position)
        start = position + unshared
        budget -= shared
        if shared > len(key) or start + length > end or budget < 0:
            raise Damaged("A block of the index is malformed")
        key = key[:shared] + block[position:start]
        position = start + length
        yield key, block[start:position]
