"""The checksums of saved state. docs/stored-formats.md defines them."""

import base64
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import xxhash

from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.errors import Damaged

HEADER_KEY = "tffs.checksum"
CHUNKS_KEY = "tffs.chunks"
UNSEALED = "0" * 16

_SUM_BYTES = 4

# A slice is widened to whole chunks, so a tensor has at least this many if it is not small.
_LEAST_CHUNKS = 32
_SMALLEST_CHUNK, _LARGEST_CHUNK = 16 << 10, 1 << 20


class ChunkSums(NamedTuple):
    """The checksums of one tensor's bytes, `chunk` at a time."""

    chunk: int
    sums: bytes

    def mismatches(self, start: int, data: memoryview) -> list[tuple[int, memoryview]]:
        """The offset and bytes of each bad chunk, of the whole ones from the offset `start` on."""
        bad, size, at = [], self.chunk, start // self.chunk * _SUM_BYTES
        for offset in range(0, len(data), size):
            if _sum(chunk := data[offset : offset + size]) != self.sums[at : at + _SUM_BYTES]:
                bad.append((start + offset, chunk))
            at += _SUM_BYTES
        return bad


def sums_of(pieces: Iterable[memoryview], nbytes: int) -> ChunkSums:
    """`pieces` are a tensor's `nbytes` bytes, cut anywhere."""
    chunk = min(1 << max(nbytes // _LEAST_CHUNKS, _SMALLEST_CHUNK).bit_length() - 1, _LARGEST_CHUNK)
    sums, begun = bytearray(), bytearray()
    for piece in pieces:
        if begun:
            rest = chunk - len(begun)
            begun += piece[:rest]
            piece = piece[rest:]
            if len(begun) < chunk:
                continue
            sums += _sum(begun)
        end = len(piece) - len(piece) % chunk
        for start in range(0, end, chunk):
            sums += _sum(piece[start : start + chunk])
        begun = bytearray(piece[end:])
    return ChunkSums(chunk, bytes(sums + _sum(begun) if begun else sums))


def encode(sums: Mapping[str, ChunkSums]) -> str:
    listed = {
        name: (chunk, base64.b64encode(data).decode()) for name, (chunk, data) in sums.items()
    }
    return json.dumps(listed, separators=(",", ":"))


def parse(text: str, sizes: Mapping[str, int]) -> dict[str, ChunkSums]:
    """The sums of each tensor in `sizes`."""
    listed, found = parse_object(text, "The list of checksums"), {}
    for name, size in sizes.items():
        try:
            chunk, encoded = listed[name]
            data = base64.b64decode(encoded, validate=True)
            is_valid = type(chunk) is int and _SMALLEST_CHUNK <= chunk <= _LARGEST_CHUNK
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid or len(data) != -(-size // chunk) * _SUM_BYTES:
            raise Damaged(f"The checksums of tensor {name!r:.200} are missing or do not fit it")
        found[name] = ChunkSums(chunk, data)
    return found


def seal(header: bytes) -> bytes:
    """Put a header's own checksum in place of `UNSEALED`."""
    return header.replace(_field(UNSEALED), _field(xxhash.xxh3_64_hexdigest(header)), 1)


def is_sealed(header: bytes, checksum: object) -> bool:
    unsealed = header.replace(_field(str(checksum)), _field(UNSEALED), 1)
    return xxhash.xxh3_64_hexdigest(unsealed) == checksum


def check_seal(header: bytes, checksum: object, what: str) -> None:
    if not is_sealed(header, checksum):
        raise Damaged(f"{what} fails its checksum")


def _field(checksum: str) -> bytes:
    return f'"{HEADER_KEY}":{json.dumps(checksum)}'.encode()


def _sum(data: memoryview | bytearray) -> bytes:
    return xxhash.xxh3_64_digest(data)[-_SUM_BYTES:]
