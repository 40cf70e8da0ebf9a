"""Tar archives (V7, ustar, GNU and PAX), and the samples that WebDataset makes of them.

`tarfile` is not used because it takes a cut or damaged header for the end of the archive.
"""

import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tffs.formats.chunks import MAX_SAMPLE, ChunkReader, parse_maybe_compressed
from tffs.formats.errors import DamagedAt, Refused

Sample = dict[str, Any]

MAX_FILES_IN_SAMPLE = 100_000

# For the PAX headers and long names of one member, which may hold its extended attributes.
MAX_EXTENSIONS = 16 << 20

# An archive that is out of order shows it early, so only its first samples are remembered.
_REMEMBERED_KEYS = 100_000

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
    size: int | None
    """None for a link."""


def read_samples(chunks: Iterable[bytes], warn: Callable[[str], object]) -> Iterator[Sample]:
    """Group neighbouring files whose names agree up to the first dot of the base name."""
    return parse_maybe_compressed(
        chunks, lambda plain: _samples(ChunkReader(plain), warn), is_plain=_is_header
    )


def _samples(reader: ChunkReader, warn: Callable[[str], object]) -> Iterator[Sample]:
    sample: Sample = {}
    held = 0
    first_extensions: dict[int, int] | None = {}  # As hashes, since a name can be huge.
    for name, offset, size in _members(reader):
        directory, slash, base = name.rpartition("/")
        stem, dot, extension = base.partition(".")
        if not (stem and dot) or _METADATA.match(name):
            continue
        if size is None:
            raise Refused(
                f"{name!r} is a link. Make the archive with `tar --dereference --hard-dereference`"
            )
        key, extension = directory + slash + stem, extension.lower()
        if key != sample.get("__key__"):
            if sample:
                yield sample
            sample, held = {"__key__": key}, 0
            if first_extensions is not None and _is_split(first_extensions, key, extension):
                first_extensions = None
                warn(
                    f"The files of {key!r} are not next to each other, so they make separate "
                    "samples. Make the archive with `tar --sort=name`"
                )
        if extension in sample:
            raise DamagedAt(f"The sample {key!r} has {extension!r} twice", offset)
        held += size + len(extension)
        if held > MAX_SAMPLE or len(sample) > MAX_FILES_IN_SAMPLE:
            limit = f"{MAX_SAMPLE} bytes" if held > MAX_SAMPLE else f"{MAX_FILES_IN_SAMPLE} files"
            raise DamagedAt(f"The sample {key!r:.200} is over the limit of {limit}", offset)
        sample[extension] = reader.read(size)
    if sample:
        yield sample


def _is_split(first_extensions: dict[int, int], key: str, extension: str) -> bool:
    """Whether a sample of this key came before, and began with another extension."""
    if len(first_extensions) < _REMEMBERED_KEYS:
        first_extensions.setdefault(hash(key), hash(extension))
    return first_extensions.get(hash(key), hash(extension)) != hash(extension)


def _members(reader: ChunkReader) -> Iterator[Member]:
    """Each file and link. The caller may read a file's data before it asks for the next."""
    extended: dict[bytes, bytes] = {}
    extended_size = 0
    for offset, header in _headers(reader):
        kind = header[156:157]
        size = _number(header[124:136])
        if kind in _FILES and b"size" in extended:
            text = extended[b"size"]
            size = int(text) if text.isdigit() and len(text) < 20 else None
        if size is None:
            raise DamagedAt("A tar header's size is not a number", offset)
        if kind in _WITHOUT_DATA:
            size = 0
        end = reader.offset + size + -size % _BLOCK
        name, data = "", b""
        if kind == _LONG_NAME or kind in _PAX:
            extended_size += size
            if extended_size > MAX_EXTENSIONS:
                cause = f"PAX headers or long names are over the limit of {MAX_EXTENSIONS} bytes"
                raise DamagedAt(cause, offset)
            data = reader.read(size)
        elif kind not in b"Kg":  # A link's long target, and settings for the whole archive.
            name = _name(header, extended)
            if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
                raise Refused(f"{name!r} is stored sparse. Make the archive without `--sparse`")
            if kind in _FILES or kind in _LINKS:
                yield Member(name, offset, size if kind in _FILES else None)
            extended, extended_size = {}, 0
        reader.skip(end - reader.offset)
        if reader.offset < end:
            shown = name or _name(header, extended)
            raise DamagedAt(f"The archive ends inside {shown!r:.200}", offset)
        if kind == _LONG_NAME:
            extended[b"path"] = data.partition(b"\0")[0]
        elif kind in _PAX:
            extended.update(_pax_records(data, offset))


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
            raise DamagedAt(f"The archive is cut short{hint}", offset)
        if zero_blocks:
            # Another archive may follow a proper end, as `cat` leaves it. Other zeros are a hole.
            if zero_blocks == 1 or (zero_blocks > 2 and (offset - archive_start) % _RECORD):
                raise DamagedAt(
                    "Zeros stand in place of a tar header", offset - zero_blocks * _BLOCK
                )
            archive_start, zero_blocks = offset, 0
        if not _is_header(header):
            hint = "" if offset else ", so this may not be a tar file"
            raise DamagedAt(f"A tar header fails its checksum{hint}", offset)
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
            raise DamagedAt("A PAX header is malformed", offset)
        yield match[2], data[match.end() : end - 1]
        start = end
