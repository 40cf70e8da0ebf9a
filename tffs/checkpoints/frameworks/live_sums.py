"""One parallel pass over live tensors that takes their checksums, and may work on each block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.formats.native.patches import BLOCK
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.core.runtime import TaskGroup

Key = TypeVar("Key")

# A few cores use up the memory's bandwidth. More threads wait together for a busy interpreter.
_TASKS_AT_ONCE = 12
_TASK_BYTES = 8 * BLOCK


def take_sums(
    tasks: TaskGroup,
    tensors: Mapping[Key, LiveTensor],
    visit: Callable[[Key, int, memoryview], memoryview] = lambda key, offset, block: block,
) -> dict[Key, checksums.ChunkSums]:
    """Of what `visit` gives for each block, which is summed while the processor's cache has it."""
    hashes: dict[Key, dict[int, bytes]] = {key: {} for key in tensors}

    def add(key: Key, offset: int, pieces: Iterable[memoryview]) -> None:
        nbytes = tensors[key].info.nbytes
        for block in _blocks(pieces, nbytes - offset):
            hashes[key][offset] = checksums.hash_chunks(visit(key, offset, block), nbytes)
            offset += len(block)

    runs = [
        (key, start, [memory[start : start + _TASK_BYTES]])
        for key, tensor in tensors.items()
        for memory in (tensor.chunks() if tensor.has_lasting_chunks else ())
        for start in range(0, len(memory), _TASK_BYTES)
    ]
    tasks.run_all(lambda _, run: add(*run), runs, at_once=_TASKS_AT_ONCE)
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
