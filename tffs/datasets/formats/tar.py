"""Tar archives (V7, ustar, GNU and PAX), and the samples that WebDataset makes of them.

`tarfile` is not used because it takes a cut or damaged header for the end of the archive, and
because it needs 25 µs for each member where this parser needs 8.
"""

import posixpath
import re
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple, TypeVar

from tffs.datasets.formats.signatures import refuse_pointer
from tffs.formats.chunks import MAX_SAMPLE, ChunkReader
from tffs.formats.compression import parse_maybe_compressed
from tffs.formats.errors import DamagedAt, NeedsWholeFile, Refused

Item = TypeVar("Item")
Sample = dict[str, Any]

MAX_FILES_IN_SAMPLE = 100_000

# For the PAX headers and long names of one member, which may hold its extended attributes.
MAX_EXTENSIONS = 16 << 20

# An archive that is out of order shows it early, so only its first samples are remembered.
_REMEMBERED_KEYS = 100_000
_REMEMBERED_EXTENSIONS = 256

_BLOCK = 512
_ZEROS = bytes(_BLOCK)

# Most writers pad an archive to a multiple of this.
_RECORD = 20 * _BLOCK

_FILES = b"0\x007"
_LINKS = b"12"
_WITHOUT_DATA = b"123456"
_SYMLINK, _PAX, _SPARSE = b"2", b"xX", b"S"
_LONG_NAMES = {b"L": b"path", b"K": b"linkpath"}  # GNU's kinds, and PAX's keys for the same.
_NO_CONTENT = b"3456DV"  # Devices, directories, pipes, and GNU's directory lists and labels.

_MOST_LINKS_IN_A_ROW = 40  # As on Linux.
_DEREFERENCE = "Make the archive with `tar --dereference --hard-dereference`"

_OCTAL = re.compile(rb" *([0-7]*)[ \0]*")
_PAX_RECORD = re.compile(rb"(\d{1,18}) ([^=]*)=")
_METADATA = re.compile(r"(\./)?(__[^/]*__($|/)|__MACOSX/)")


class TarMember(NamedTuple):
    name: str
    start: int
    """Of its first header, which may hold a long name or PAX records."""
    offset: int
    """Of its own header."""
    size: int
    kind: bytes
    target: str = ""
    """Of a link, as it is stored."""


def read_samples(chunks: Iterable[bytes]) -> Iterator[Sample]:
    """Group neighbouring files whose names agree up to the first dot of the base name.

    If a sample has a link, `chunks` is iterated again from the start, to find its bytes.
    """
    linked = cache(lambda: _read_linked(chunks))
    return _parse(chunks, lambda reader: _samples(reader, linked))


def _parse(
    chunks: Iterable[bytes], parse: Callable[[ChunkReader], Iterator[Item]]
) -> Iterator[Item]:
    return parse_maybe_compressed(
        chunks, lambda plain: parse(ChunkReader(plain)), is_plain=is_header
    )


def locate_samples(chunks: Iterable[bytes]) -> Iterator[tuple[int, int]]:
    """The offset and size of each sample of a plain archive, for `parse_sample`."""
    files = _files_of_samples(ChunkReader(chunks))
    for key, group in groupby(files, itemgetter(0)):
        start = end = -1
        for _, _, member in group:
            if member.kind in _LINKS:
                raise NeedsWholeFile
            start = member.start if start < 0 else start
            end = member.offset + _BLOCK + member.size + -member.size % _BLOCK
            if end - start > MAX_SAMPLE + MAX_EXTENSIONS:
                cause = f"The sample {key!r:.200} is over the limit of {MAX_SAMPLE} bytes"
                raise DamagedAt(cause, member.offset)
        yield start, end - start


def parse_sample(data: bytes | memoryview) -> Sample:
    reader = ChunkReader([data, _ZEROS])
    samples = list(_samples(reader, dict))
    if len(samples) != 1:
        raise DamagedAt("The sample's tar headers are damaged", 0)
    return samples[0]


def _samples(reader: ChunkReader, linked: Callable[[], dict[int, bytes]]) -> Iterator[Sample]:
    sample: Sample = {}
    held = 0
    for key, extension, (name, _, offset, size, kind, target) in _files_of_samples(reader):
        if key != sample.get("__key__"):
            if sample:
                yield sample
            sample, held = {"__key__": key}, 0
        if extension in sample:
            raise DamagedAt(f"The sample {key!r} has {extension!r} twice", offset)
        held += size + len(extension)
        if held > MAX_SAMPLE or len(sample) > MAX_FILES_IN_SAMPLE:
            limit = f"{MAX_SAMPLE} bytes" if held > MAX_SAMPLE else f"{MAX_FILES_IN_SAMPLE} files"
            raise DamagedAt(f"The sample {key!r:.200} is over the limit of {limit}", offset)
        data = reader.read(size) if kind in _FILES else linked().get(offset)
        if data is None:
            cause = f"{name!r:.200} is a link to {target!r:.200}, which is no file in the archive"
            raise Refused(f"{cause}. {_DEREFERENCE}")
        sample[extension] = data
    if sample:
        yield sample


def _files_of_samples(reader: ChunkReader) -> Iterator[tuple[str, str, TarMember]]:
    """The members that belong to a sample, each with its key and extension."""
    name = last_key = ""
    # Each key's extensions as bits. Names are held as hashes, since one can be huge.
    seen: dict[int, int] = {}
    bit_of: dict[int, int] = {}
    bits = 0
    for member in _members(reader):
        name, kind = member.name, member.kind
        key, extension = key_and_extension(name)
        if not key:
            continue
        if kind not in _FILES and kind not in _LINKS:
            raise Refused(f"{name!r:.200} has the tar type {kind!r}, not a file's. Pack it again")
        if key != last_key:
            _check_whole(seen, last_key, bits)
            last_key, bits = key, 0
        if not (bit := bit_of.get(hash(extension))):
            bit = 1 << min(len(bit_of), _REMEMBERED_EXTENSIONS)
            if len(bit_of) < _REMEMBERED_EXTENSIONS:
                bit_of[hash(extension)] = bit
        bits |= bit
        yield key, extension, member
    _check_whole(seen, last_key, bits)
    if name and not last_key:
        raise Refused(
            f"The archive has files, such as {name!r:.200}, but none is named `key.extension`, so "
            "it has no samples. Rename them, or leave the archive out"
        )


def key_and_extension(name: str) -> tuple[str, str]:
    """The key is empty for a file that is no part of a sample."""
    directory, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    if not (stem and dot) or _METADATA.match(name):
        return "", ""
    return directory + slash + stem, extension.lower()


def _read_linked(chunks: Iterable[bytes]) -> dict[int, bytes]:
    """The bytes that each sample's link stands for, by the link's offset.

    It takes two more passes, so that an archive with no links need remember nothing.
    """
    if isinstance(chunks, Iterator):
        raise Refused(f"The archive has links, and can be read only once. {_DEREFERENCE}")
    files = dict(_resolve_links(list(_parse(chunks, _members))))
    sizes = {file.offset: file.size for file in files.values()}
    if sum(sizes.values()) > MAX_SAMPLE:
        raise Refused(f"The archive's links lead to over {MAX_SAMPLE} bytes. {_DEREFERENCE}")

    def read(reader: ChunkReader) -> Iterator[tuple[int, bytes]]:
        for member in _members(reader):
            if member.offset in sizes:
                yield member.offset, reader.read(member.size)

    data = dict(islice(_parse(chunks, read), len(sizes)))
    return {offset: data[file.offset] for offset, file in files.items()}


def _resolve_links(members: list[TarMember]) -> Iterator[tuple[int, TarMember]]:
    """The offset of each sample's link that leads to a file, and that file."""
    by_name = defaultdict(list)
    for member in members:
        by_name[posixpath.normpath(member.name)].append(member)
    for link in members:
        if link.kind not in _LINKS or not key_and_extension(link.name)[0]:
            continue
        member = link
        for _ in range(_MOST_LINKS_IN_A_ROW):
            directory = posixpath.dirname(member.name) if member.kind == _SYMLINK else ""
            named = by_name.get(posixpath.normpath(posixpath.join(directory, member.target)))
            if not named:
                break
            # Joined archives repeat names. Take the last before the link, or else the first.
            member = named[max(bisect_left(named, member.offset, key=attrgetter("offset")) - 1, 0)]
            if member.kind in _FILES:
                yield link.offset, member
            if member.kind not in _LINKS:
                break


def _check_whole(seen: dict[int, int], key: str, extensions: int) -> None:
    """A key may come again, as in joined archives, but then some extension does too."""
    if not key:
        return
    if not seen.get(hash(key), extensions) & extensions:
        raise Refused(
            f"The files of {key!r:.200} are not next to each other, so they would make partial "
            "samples. Make the archive with `tar --sort=name`"
        )
    if len(seen) < _REMEMBERED_KEYS:
        seen[hash(key)] = extensions


def _members(reader: ChunkReader) -> Iterator[TarMember]:
    """All but directories and the like. The caller may read one's data before the next."""
    extended: dict[bytes, bytes] = {}
    extended_size = start = 0
    for offset, header in _headers(reader):
        if not extended_size:
            start = offset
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
        if kind in _LONG_NAMES or kind in _PAX:
            extended_size += size
            if extended_size > MAX_EXTENSIONS:
                cause = f"PAX headers or long names are over the limit of {MAX_EXTENSIONS} bytes"
                raise DamagedAt(cause, offset)
            data = reader.read(size)
        elif kind != b"g":  # Settings for the whole archive.
            name = _name(header, extended)
            if kind == _SPARSE or any(key.startswith(b"GNU.sparse.") for key in extended):
                raise Refused(f"{name!r} is stored sparse. Make the archive without `--sparse`")
            if kind in _LINKS:
                target = extended.get(b"linkpath") or header[157:257].partition(b"\0")[0]
                link = target.decode("utf-8", "surrogateescape")
                yield TarMember(name, start, offset, size, kind, link)
            elif kind not in _NO_CONTENT:
                yield TarMember(name, start, offset, size, kind)
            extended, extended_size = {}, 0
        reader.skip(end - reader.offset)
        if reader.offset < end:
            shown = name or _name(header, extended)
            raise DamagedAt(f"The archive ends inside {shown!r:.200}", offset)
        if kind in _LONG_NAMES:
            extended[_LONG_NAMES[kind]] = data.partition(b"\0")[0]
        elif kind in _PAX:
            extended.update(_pax_records(data, offset))
    if extended:
        raise DamagedAt("A long name or PAX header has no member after it", offset)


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
            refuse_pointer(header)
            hint = "" if offset else ", or this is not a tar file"
            raise DamagedAt(f"The archive is cut short{hint}", offset)
        if zero_blocks:
            # Another archive may follow a proper end, as `cat` leaves it. Other zeros are a hole.
            if zero_blocks == 1 or (zero_blocks > 2 and (offset - archive_start) % _RECORD):
                raise DamagedAt(
                    "Zeros stand in place of a tar header", offset - zero_blocks * _BLOCK
                )
            archive_start, zero_blocks = offset, 0
        if not is_header(header):
            hint = "" if offset else ", so this may not be a tar file"
            raise DamagedAt(f"A tar header fails its checksum{hint}", offset)
        yield offset, header


def is_header(block: bytes) -> bool:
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
