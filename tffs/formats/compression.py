"""Files that are compressed as a whole: which compression it is, and the data inside."""

import importlib
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

from tffs.formats.chunks import peek
from tffs.formats.errors import DamagedAt, Refused

Item = TypeVar("Item")

GZIP, ZLIB = 31, 15  # As zlib's `wbits`.

# The most that one step of decompression yields, however well the data was compressed.
_INFLATED_CHUNK = 256 << 10

# Zstandard and LZ4 share this kind of frame, which holds a length and bytes to pass over.
_SKIPPABLE = rb"[\x50-\x5f]\x2a\x4d\x18"

_LZ4 = b"\x04\x22\x4d\x18"


def _lz4() -> Any:
    return importlib.import_module("lz4.frame").LZ4FrameDecompressor()


def import_zstd() -> Any:
    name = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    return importlib.import_module(name)


def _zstd() -> Any:
    zstd = import_zstd()
    # Without this, what `zstd --long=31` wrote is refused.
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31})


# Each signature, and how to make its decompressor. The libraries are imported on first use, since
# Python can be built without bz2 or lzma.
_DECOMPRESSORS: dict[bytes, Callable[[], Any]] = {
    rb"\x1f\x8b": partial(zlib.decompressobj, GZIP),
    rb"\x28\xb5\x2f\xfd": _zstd,
    rb"\xfd7zXZ\x00": lambda: importlib.import_module("lzma").LZMADecompressor(),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": lambda: importlib.import_module("bz2").BZ2Decompressor(),
    _LZ4: _lz4,
}

# These are recognised so that the error names the cause.
_UNSUPPORTED = {b"PK\x03\x04": "zip", b"\x02\x21\x4c\x18": "LZ4's legacy format"}


class _StreamDamage(DamagedAt):
    """Damage to the compressed stream itself, whose offset counts stored bytes."""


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
    new_stream = None if is_plain(head) else _decompressor(head, may_be_zlib)
    if new_stream is None:
        yield from parse(chunks)
        return
    try:
        yield from parse(_inflate(chunks, new_stream))
    except _StreamDamage:
        raise
    except DamagedAt as damage:
        raise DamagedAt(damage.cause, damage.offset, inflated=True) from None


def is_compressed(head: bytes) -> bool:
    return _decompressor(head, may_be_zlib=False) is not None


def _decompressor(head: bytes, may_be_zlib: bool) -> Callable[[], Any] | None:
    if re.match(_SKIPPABLE, head):
        return _lz4 if head[8 + int.from_bytes(head[4:8], "little") :].startswith(_LZ4) else _zstd
    for signature, new_stream in _DECOMPRESSORS.items():
        if re.match(signature, head):
            return new_stream
    if name := _UNSUPPORTED.get(head[:4]):
        raise Refused(f"The file is compressed with {name}. Unpack it, or use gzip or Zstandard")
    if may_be_zlib and head and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0:
        return partial(zlib.decompressobj, ZLIB)
    return None


def _inflate(chunks: Iterator[bytes], new_stream: Callable[[], Any]) -> Iterator[bytes]:
    """Streams may follow one another, as `cat` and bgzip leave them, and be padded with zeros.

    The libraries' file classes are not used. They do not say where the damage is, and those of
    bz2 and lzma take a damaged second stream for the end of the file.
    """
    stream = new_stream()
    end = 0
    for chunk in chunks:
        end += len(chunk)
        while True:
            if stream.eof:
                if not (chunk := chunk.lstrip(b"\0")):
                    break
                stream = new_stream()
            try:
                data = stream.decompress(chunk, _INFLATED_CHUNK)
            except MemoryError:
                raise
            except Exception as error:  # Each library has its own kind, such as RuntimeError.
                cause = f"The compressed data is damaged near here: {error}"
                raise _StreamDamage(cause, end - len(chunk)) from None
            # zlib hands back the input that it has not come to yet. The others keep it.
            chunk = getattr(stream, "unused_data" if stream.eof else "unconsumed_tail", b"") or b""
            if data:
                yield data
            elif not chunk:
                break
    if not stream.eof:
        raise _StreamDamage("The compressed data is cut short", end)
