"""Windows of tokens, from flat files."""

import math
import re
from functools import partial
from itertools import repeat
from typing import Any

import numpy
from numpy.typing import DTypeLike, NDArray

from tffs.core import FileSystem
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.datasets.checks import at_least
from tffs.datasets.files.finder import Paths
from tffs.datasets.files.pinned import PinnedFiles
from tffs.datasets.files.reads import read_range
from tffs.datasets.formats import megatron, signatures
from tffs.datasets.order.ranges import Integers
from tffs.datasets.sources.map_dataset import MapDataset
from tffs.datasets.sources.source import RawSample, Run, SampleSource
from tffs.formats import npy
from tffs.formats.arrays import Undecodable
from tffs.formats.errors import Damaged, Refused, errors_with_path
from tffs.formats.urls import base_name

# Tokens can look like a short signature, so the name counts too.
_PACKED = re.compile(r"\.(gz|zstd?|xz|bz2|lz4|zip|npz|tar)$")
_NOT_FLAT = re.compile(r"\.(pth?|safetensors|parquet|arrow|idx|jsonl?)$")
_UNPACK = "Tokens are read in place, so the file must be unpacked first"

# Enough for a tar header, and for the 128 bytes that NumPy writes before a flat array.
_HEAD = 512

# llm.c and modded-nanogpt write 256 int32 first: one of these, a version, the count, and zeros.
_LLMC_DTYPES = {(20240520).to_bytes(4, "little"): "<u2", (20240801).to_bytes(4, "little"): "<u4"}
_LLMC_HEADER = 1024


class TokenDataset(MapDataset):
    """Maps an index to a NumPy array of `length` tokens. No window overlaps or spans two files.

    `.npy`, llm.c and modded-nanogpt files give their dtype in a header, and Megatron's in the
    `.idx` beside them. Compressed files and other formats are refused.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        length: int,
        dtype: DTypeLike | None = None,
        fs: FileSystem | None = None,
    ) -> None:
        """List the files, and pin each at its present version.

        Args:
            paths: A pattern, or a list of paths, whose order is kept.
            length: The tokens in a window.
            dtype: How tokens are stored, such as "uint16". A file with a header or an `.idx`
                needs none.
            fs: The FileSystem to read through (None: the one behind `tffs.open` now).
        """
        length = at_least(1, length, "length")
        stored = None if dtype is None else numpy.dtype(dtype)
        if stored is not None and stored.kind not in "iuf":
            raise ValueError(f"dtype must be a type of number, such as 'uint16', not {dtype!r}")
        self._source_of = partial(_TokenSource, length=length, dtype=stored)
        self._pin(PinnedFiles(paths, fs, keep_order=True))


class _TokenSource(SampleSource):
    def __init__(self, files: PinnedFiles, length: int, dtype: numpy.dtype[Any] | None) -> None:
        found = files.core.tasks.map(partial(_describe, files, dtype), range(len(files.paths)))
        self._starts, tokens, self._dtypes = zip(*found, strict=True)
        first = self._dtypes[0]
        for path, other in zip(files.paths, self._dtypes, strict=True):
            if other.name != first.name:
                raise ValueError(f"{path!r} holds {other}, but {files.paths[0]!r} holds {first}")
        self._size = length * first.itemsize
        counts = [count // length for count in tokens]
        if not any(counts):
            raise ValueError(f"No file has a window of {length} tokens: {files.paths[0]!r}")
        # Only files that are shorter than a window can lose so much.
        if 2 * sum(counts) * length < sum(tokens):
            raise ValueError(
                f"Most tokens are in files too short for a window of {length}, such as "
                f"{files.paths[counts.index(0)]!r}. Join the files, or lower length"
            )
        super().__init__(files, counts, f"{files.fingerprint} {length} {first.name}")

    def bytes_between(self, starts: Integers, stops: Integers) -> Integers:
        return numpy.asarray((stops - starts) * self._size)

    def fetch(self, run: Run, memory: memoryview, tasks: TaskGroup) -> list[RawSample]:
        file = run.segment
        offsets = self._starts[file] + (run.numbers - self.bounds[file]) * self._size
        spans = zip(offsets.tolist(), repeat(self._size))
        return self._fetch_ranges(file, spans, partial(_tokens, self._dtypes[file]), memory, tasks)


def _describe(
    files: PinnedFiles, dtype: numpy.dtype[Any] | None, file: int
) -> tuple[int, int, numpy.dtype[Any]]:
    """Where a file's tokens start, how many there are, and their type."""
    path, size = files.paths[file], files.sizes[file]
    name = base_name(path).lower()
    with errors_with_path(path):
        if _PACKED.search(name):
            raise Refused(_UNPACK)
        if _NOT_FLAT.search(name):
            raise Refused("The file is no flat array of tokens. Use a pattern like *.bin or *.npy")
        with files.open(file) as snapshot:
            head = bytes(read_range(snapshot, 0, min(_HEAD, size)))
            # The content decides, since Dolma gives the ending .npy to files with no header.
            if not head.startswith(npy.MAGIC):
                return _describe_raw(files, file, head, dtype)
            if (end := min(npy.data_offset(head), size)) > len(head):
                head = bytes(read_range(snapshot, 0, end))
        layout = npy.parse(head, size)
        if isinstance(layout, Undecodable) or layout.dtype.kind not in "iuf":
            raise Refused(f"The array holds {layout.dtype}, and not tokens")
        steps = [step for step, n in zip(layout.strides, layout.shape, strict=True) if n > 1]
        if steps != sorted(steps, reverse=True):
            raise Refused("The array is in Fortran order. Save it flat, as array.ravel()")
    if dtype is not None and dtype.name != layout.dtype.name:
        raise ValueError(f"dtype is {dtype}, but the file holds {layout.dtype}: {path!r}")
    stored = layout.dtype.newbyteorder() if layout.swapped else layout.dtype
    return npy.data_offset(head), math.prod(layout.shape), stored


def _describe_raw(
    files: PinnedFiles, file: int, head: bytes, dtype: numpy.dtype[Any] | None
) -> tuple[int, int, numpy.dtype[Any]]:
    path, size = files.paths[file], files.sizes[file]
    signatures.refuse_pointer(head)
    if signatures.is_surely_compressed(head):
        raise Refused(_UNPACK)
    if other := signatures.binary_format(head):
        raise Refused(f"The file is {other}, and not tokens. Write them with array.tofile")
    if head[:4] in _LLMC_DTYPES and not any(head[12:256]):
        dtype = numpy.dtype(_LLMC_DTYPES[head[:4]]) if dtype is None else dtype
        count = int.from_bytes(head[8:12], "little")
        if size != _LLMC_HEADER + count * dtype.itemsize:
            raise Damaged(f"Its llm.c header and {count} {dtype} tokens are not {size} bytes")
        return _LLMC_HEADER, count, dtype
    if described := _describe_by_index(files, file):
        dtype, expected = described
        if size != expected:
            raise Damaged(f"Its .idx describes {expected} bytes, but it has {size}. Copy both anew")
    if dtype is None:
        raise ValueError(f"Pass the tokens' dtype=, such as 'uint16'. {path!r} has no header")
    if size % dtype.itemsize:
        raise Damaged(f"{size} bytes are no whole number of {dtype} tokens")
    return 0, size // dtype.itemsize, dtype


def _describe_by_index(files: PinnedFiles, file: int) -> tuple[numpy.dtype[Any], int] | None:
    store, path = files.locate(file)
    if not path.endswith(".bin"):
        return None
    index = Location(store, f"{path.removesuffix('.bin')}.idx")
    try:
        stat = index.find(fresh=True)
    except PermissionError:  # S3 denies a missing key to those who may not list.
        return None
    if stat is None or stat.is_dir:
        return None
    with errors_with_path(index.path), files.core.snapshots.pin(index, stat=stat) as snapshot:
        return megatron.describe(partial(read_range, snapshot), stat.size)


def _tokens(dtype: numpy.dtype[Any], data: bytes | memoryview) -> NDArray[Any]:
    """A copy, which is writable and does not keep its whole run in memory."""
    return numpy.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
