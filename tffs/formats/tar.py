"""Tar archives (V7, ustar, GNU and PAX), and the samples that WebDataset makes of them.

`tarfile` is not used because it takes a cut or damaged header for the end of the archive.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tffs.formats.chunks import ChunkReader, Damage, Unreadable, parse_maybe_compressed

Sample = dict[str, Any]

_BLOCK = 512
_ZEROS = bytes(_BLOCK)

# Most writers pad an archive to a multiple of this.
_RECORD = 20 * _BLOCK

_FILES = b"0\x007"
_LINKS = b"12"
_WITHOUT_DATA = b"123456"
_LONG_NAME, _PAX, _SPARSE = b"L", b"xX", b"S"

_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
_PAX_RECORD = re.compile(rb"(\d{1,18}) ([^=]*)=")
_METADATA = re.compile(r"(\./)?(__[^/]*__($|/)|__MACOSX/)")


class Member(NamedTuple):
    name: str
    offset: int
    data: bytes | None
    """None for a link."""


def read_samples(chunks: Iterable[bytes], warn: Callable[[str], object]) -> Iterator[Sample]:
    """Group neighbouring files whose names agree up to the first dot of the base name."""
    return parse_maybe_compressed(
        chunks, lambda plain: _samples(_members(plain), warn), is_plain=_is_header
    )


def _samples(members: Iterator[Member], warn: Callable[[str], object]) -> Iterator[Sample]:
    sample: Sample = {}
    first_extensions: dict[str, str] | None = {}
    for name, offset, data in members:
        directory, slash, base = name.rpartition("/")
        stem, dot, extension = base.partition(".")
        if not (stem and dot) or _METADATA.match(name):
            continue
        if data is None:
            raise Unreadable(
                f"{name!r} is a link. Make the archive with `tar --dereference --hard-dereference`"
            )
        key, extension = directory + slash + stem, extension.lower()
        if key != sample.get("__key__"):
            if sample:
                yield sample
            sample = {"__key__": key}
            if first_extensions is not None and (
                first_extensions.setdefault(key, extension) != extension
            ):
                first_extensions = None
                warn(
                    f"The files of {key!r} are not next to each other, so they make separate "
                    "samples. Make the archive with `tar --sort=name`"
                )
        if extension in sample:
            raise Damage(f"The sample {key!r} has {extension!r} twice", offset)
        sample[extension] = data
    if sample:
        yield sample


def _members(chunks: Iterator[bytes]) -> Iterator[Member]:
    reader = ChunkReader(chunks)
    extended: dict[bytes, bytes] = {}
    for offset, header in _headers(reader):
        kind = header[156:157]
        size = _number(header[124:136])
        if kind in _FILES and b"size" in extended:
            text = extended[b"size"]
            size = int(text) if text.isdigit() and len(text) < 20 else None
        if size is None:
            raise Damage("A tar header's size is not a number", offset)
        if kind in _WITHOUT_DATA:
            size = 0
        data = reader.read(size)
        if len(data) + len(reader.read(-size % _BLOCK)) < size + -size % _BLOCK:
            raise Damage(f"The archive ends inside {_name(header, extended)!r}", offset)
        if kind == _LONG_NAME:
            extended[b"path"] = data.partition(b"\0")[0]
        elif kind in _PAX:
            extended.update(_pax_records(data, offset))
        elif kind not in b"Kg":  # A link's long target, and settings for the whole archive.
            name = _name(header, extended)
            if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
                raise Unreadable(f"{name!r} is stored sparse. Make the archive without `--sparse`")
            if kind in _FILES or kind in _LINKS:
                yield Member(name, offset, data if kind in _FILES else None)
            extended = {}


def _headers(reader: ChunkReader) -> Iterator[tuple[int, bytes]]:
    """Each header and its offset. The caller reads a member's data before it asks for the next."""
    archive_start = zero_blocks = 0
    while True:
        offset = reader.offset
        header = reader.read(_BLOCK)
        if header == _ZEROS:
            zero_blocks += 1
            continue
        if len(header) < _BLOCK:
            if zero_blocks and not any(header):
                return
            hint = "" if offset else ", or this is not a tar file"
            raise Damage(f"The archive is cut short{hint}", offset)
        if zero_blocks:
            # Another archive may follow a proper end, as `cat` leaves it. Other zeros are a hole.
            if zero_blocks == 1 or (zero_blocks > 2 and (offset - archive_start) % _RECORD):
                raise Damage("Zeros stand in place of a tar header", offset - zero_blocks * _BLOCK)
            archive_start, zero_blocks = offset, 0
        if not _is_header(header):
            hint = "" if offset else ", so this may not be a tar file"
            raise Damage(f"A tar header fails its checksum{hint}", offset)
        yield offset, header


def _is_header(block: bytes) -> bool:
    if len(block) < _BLOCK:
        return False
    stored = block[148:156]
    # Adler-32's low half is 1 plus the sum of up to 256 bytes, and far quicker than `sum`.
    total = (zlib.adler32(block[:256]) & 0xFFFF) + (zlib.adler32(block[256:]) & 0xFFFF) - 2
    total += 8 * ord(" ") - sum(stored)
    number = _number(stored)
    # Some old writers summed signed bytes.
    return number == total or number == total - 256 * sum(byte > 127 for byte in block)


def _number(field: bytes) -> int | None:
    if field[0] == 0x80:  # GNU's form for sizes of 8 GiB and more.
        return int.from_bytes(field[1:])
    match = _OCTAL.fullmatch(field)
    return None if match is None else int(match[1] or b"0", 8)


def _name(header: bytes, extended: dict[bytes, bytes]) -> str:
    name = extended.get(b"path")
    if not name:
        name = header[:100].partition(b"\0")[0]
        if header[345] and header[257:263] == b"ustar\0":
            name = header[345:500].partition(b"\0")[0] + b"/" + name
    return name.decode("utf-8", "surrogateescape")


def _pax_records(data: bytes, offset: int) -> Iterator[tuple[bytes, bytes]]:
    """Each is `length key=value` and a newline, where the length counts all of that."""
    start = 0
    while start < len(data) and data[start]:
        match = _PAX_RECORD.match(data, start)
        end = start + int(match[1]) if match else 0
        if match is None or end <= match.end() or data[end - 1 : end] != b"\n":
            raise Damage("A PAX header is malformed", offset)
        yield match[2], data[match.end() : end - 1]
        start = end
