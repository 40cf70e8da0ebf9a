"""What changed in one block of a tensor's bytes. docs/stored-formats.md defines a patch."""

import numpy

from tffs.formats.arrays import Array
from tffs.formats.compression import import_zstd
from tffs.formats.errors import Damaged

BLOCK = 1 << 20

_GAP_BYTES = 3
_ZSTD_LEVEL = 1


def update(old: Array, new: Array, itemsize: int) -> Array:
    """Make the bytes `old` equal to `new`, and return the patch. Where none pays, that is `old`."""
    before, after = old.view(f"i{itemsize}"), new.view(f"i{itemsize}")
    differs = before != after
    if 2 * numpy.count_nonzero(differs) > len(differs):  # Compressing would outlast sending.
        old[:] = new
        return old
    if not len(places := numpy.flatnonzero(differs)):
        return old[:0]
    # `new` is read once, so that the patch fits `old` even if another thread is changing it.
    values = after[places]
    moves, before[places] = values - before[places], values
    zigzag = (moves << 1) ^ (moves >> (8 * itemsize - 1))  # A small move down is small too.
    planes = _planes(numpy.diff(places, prepend=0), _GAP_BYTES) + _planes(zigzag, itemsize)
    zstd = import_zstd().ZstdCompressor(_ZSTD_LEVEL)
    # A zstd block for each plane gives it a Huffman table of its own.
    packed = (
        b"".join(zstd.compress(each.copy(), zstd.FLUSH_BLOCK) for each in planes) + zstd.flush()
    )
    return numpy.frombuffer(packed, numpy.uint8) if len(packed) < len(old) else old


def apply(patch: Array, size: int, itemsize: int, target: Array, start: int) -> None:
    """`target` is the bytes from `start` on, of a block that has `size`."""
    if len(patch) == size:
        target[:] = patch[start : start + len(target)]
        return
    zstd, width = import_zstd(), _GAP_BYTES + itemsize
    try:
        data = zstd.ZstdDecompressor().decompress(patch, size // itemsize * width)
        planes = numpy.frombuffer(data, numpy.uint8).reshape(width, -1)
        values = target.view(f"u{itemsize}")
    except (zstd.ZstdError, ValueError) as error:
        raise Damaged(f"A patch is damaged: {error}") from None
    places = _joined(planes[:_GAP_BYTES], "i8").cumsum() - start // itemsize
    inside = slice(*places.searchsorted([0, len(values)]))
    zigzag = _joined(planes[_GAP_BYTES:, inside], f"u{itemsize}")
    values[places[inside]] += (zigzag >> 1) ^ -(zigzag & 1)


def _planes(numbers: Array, count: int) -> list[Array]:
    """The lowest byte of each number, then the next, and so on. High bytes are mostly zeros."""
    return [numbers.view(numpy.uint8)[at :: numbers.itemsize] for at in range(count)]


def _joined(planes: Array, dtype: str) -> Array:
    numbers = numpy.zeros(planes.shape[1], dtype)
    for target, plane in zip(_planes(numbers, len(planes)), planes, strict=True):
        target[:] = plane
    return numbers
