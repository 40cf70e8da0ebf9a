"""The checksums of saved state. docs/stored-formats.md defines them."""

import base64
import json
from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.errors import Damaged

HEADER_KEY = "tffs.checksum"
CHUNKS_KEY = "tffs.chunks"
DIGESTS_KEY = "tffs.digests"
UNSEALED = "0" * 16

_HASH_BYTES, _SUM_BYTES = 8, 4

# A slice is widened to whole chunks, so a tensor has at least this many if it is not small.
_LEAST_CHUNKS = 32
_SMALLEST_CHUNK, _LARGEST_CHUNK = 16 << 10, 1 << 20


class ChunkSums(NamedTuple):
    """The checksums of one tensor's bytes, `chunk` at a time."""

    chunk: int
    sums: bytes
    digest: str = ""
    """Long enough to tell that two tensors are equal. Only a run with deltas stores it."""

    def mismatches(self, start: int, data: memoryview) -> list[tuple[int, memoryview]]:
        """The offset and bytes of each bad chunk, of the whole ones from the offset `start` on."""
        bad, size, at = [], self.chunk, start // self.chunk * _SUM_BYTES
        for offset in range(0, len(data), size):
            if _sum(chunk := data[offset : offset + size]) != self.sums[at : at + _SUM_BYTES]:
                bad.append((start + offset, chunk))
            at += _SUM_BYTES
        return bad


def hash_chunks(data: memoryview, nbytes: int) -> bytes:
    """The full hashes of some whole chunks of a tensor that has `nbytes`."""
    size = _chunk_size(nbytes)
    return b"".join(xxhash.xxh3_64_digest(data[at : at + size]) for at in range(0, len(data), size))


def sums_of(hashes: bytes, nbytes: int) -> ChunkSums:
    """From the hashes of all its chunks."""
    ends = range(_HASH_BYTES, len(hashes) + 1, _HASH_BYTES)
    sums = b"".join(hashes[end - _SUM_BYTES : end] for end in ends)
    return ChunkSums(_chunk_size(nbytes), sums, xxhash.xxh3_128_hexdigest(hashes))


def encode(sums: Mapping[str, ChunkSums], *, with_digests: bool) -> dict[str, str]:
    """The metadata that holds them."""
    chunks = {name: (s.chunk, base64.b64encode(s.sums).decode()) for name, s in sums.items()}
    metadata = {CHUNKS_KEY: json.dumps(chunks, separators=(",", ":"))}
    if with_digests:
        metadata[DIGESTS_KEY] = " ".join(each.digest for each in sums.values())
    return metadata


def take(metadata: dict[str, str], sizes: Mapping[str, int]) -> dict[str, ChunkSums]:
    """Take the sums of each tensor in `sizes` out of the metadata."""
    listed, found = parse_object(metadata.pop(CHUNKS_KEY, ""), "The list of checksums"), {}
    digests = dict(zip(listed, metadata.pop(DIGESTS_KEY, "").split(), strict=False))
    for name, size in sizes.items():
        try:
            chunk, encoded = listed[name]
            data = base64.b64decode(encoded, validate=True)
            is_valid = type(chunk) is int and _SMALLEST_CHUNK <= chunk <= _LARGEST_CHUNK
        except (KeyError, TypeError, ValueError):
            is_valid = False
        if not is_valid or len(data) != -(-size // chunk) * _SUM_BYTES:
            raise Damaged(f"The checksums of tensor {name!r:.200} are missing or do not fit it")
        found[name] = ChunkSums(chunk, data, digests.get(name, ""))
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


def _chunk_size(nbytes: int) -> int:
    return min(1 << max(nbytes // _LEAST_CHUNKS, _SMALLEST_CHUNK).bit_length() - 1, _LARGEST_CHUNK)


def _field(checksum: str) -> bytes:
    return f'"{HEADER_KEY}":{json.dumps(checksum)}'.encode()


def _sum(data: memoryview) -> bytes:
    return xxhash.xxh3_64_digest(data)[-_SUM_BYTES:]
