"""One parallel pass over live tensors that takes their checksums, and may work on each block."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.native.patches import BLOCK
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.core.runtime import TaskGroup

Key = TypeVar("Key")

# A few cores use up the memory's bandwidth. More threads wait together for a busy interpreter.
_HASHING_THREADS = 12

# Work on a block takes many short calls, which threads beyond the cores only slow down.
WORKING_THREADS = min(os.cpu_count() or 1, _HASHING_THREADS)

_TASK_BYTES = 8 * BLOCK


def take_sums(
    tasks: TaskGroup,
    tensors: Mapping[Key, LiveTensor],
    visit: Callable[[Key, int, memoryview], memoryview] | None = None,
) -> dict[Key, checksums.ChunkSums]:
    """Of what `visit` gives for each block, which is summed while the processor's cache has it."""
    hashes: dict[Key, dict[int, bytes]] = {key: {} for key in tensors}

    def add(key: Key, offset: int, pieces: Iterable[memoryview]) -> None:
        nbytes = tensors[key].info.nbytes
        for block in _blocks(pieces, nbytes - offset):
            data = block if visit is None else visit(key, offset, block)
            hashes[key][offset] = checksums.hash_chunks(data, nbytes)
            offset += len(block)

    runs = [
        (key, start, [memory[start : start + _TASK_BYTES]])
        for key, tensor in tensors.items()
        for memory in (tensor.chunks() if tensor.has_lasting_chunks else ())
        for start in range(0, len(memory), _TASK_BYTES)
    ]
    at_once = _HASHING_THREADS if visit is None else WORKING_THREADS
    tasks.run_all(lambda _, run: add(*run), runs, at_once=at_once)
    for key, tensor in tensors.items():
        if not tensor.has_lasting_chunks:  # Its copy is made in this thread, on its CUDA stream.
            add(key, 0, tensor.chunks())
    return {
        key: checksums.sums_of(
            b"".join(map(own.__getitem__, sorted(own))), tensors[key].info.nbytes
        )
        for key, own in hashes.items()
    }


def _blocks(pieces: Iterable[memoryview], left: int) -> Iterator[memoryview]:
    """The bytes, which have `left` to their tensor's end. A block that spans pieces is copied."""
    begun = bytearray()
    for piece in pieces:
        while piece:
            size = min(BLOCK, left)
            block, piece = piece[: size - len(begun)], piece[size - len(begun) :]
            if len(block) < size:
                begun += block
                if len(begun) < size:
                    break
                block, begun = memoryview(begun), bytearray()
            left -= size
            yield block
