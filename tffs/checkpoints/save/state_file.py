"""One file of saved state: its copy for a background save, its checksums and its write."""

import contextlib
import mmap
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from tffs.checkpoints.formats.native import checksums
from tffs.checkpoints.frameworks.live_sums import take_sums
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.save.upload import FileContents, contents_of, write_file
from tffs.checkpoints.tensors.batch import allocate
from tffs.core import Components
from tffs.core.runtime import Progress, Task, memory_per_rank
from tffs.core.store import Location
from tffs.formats.arrays import Array

_CACHE_LINE = 64

# Linux's advice that a forked child gets zeros. With MADV_DONTFORK it would get a hole instead,
# and would later unmap whatever else had come to lie there.
_MADV_WIPEONFORK = 18


class HostMemory:
    """The memory that background saves copy to. It is reused, as new pages are slow to fault in."""

    def __init__(self) -> None:
        self._spare: list[Array] = []

    def take(self, size: int) -> Array:
        if self._spare and len(self._spare[-1]) >= size:
            return self._spare.pop()
        self.clear()
        memory = allocate(size)
        # Or else the next save would write new pages, while loader workers kept the old ones.
        mapping = getattr(memory.base, "obj", None)
        if sys.platform == "linux" and isinstance(mapping, mmap.mmap):
            with contextlib.suppress(OSError):
                mapping.madvise(_MADV_WIPEONFORK)
        return memory

    def give_back(self, memory: Array) -> None:
        self._spare = [memory]

    def clear(self) -> None:
        self._spare = []


@dataclass(frozen=True, slots=True)
class StateFile:
    """The tensors and metadata of one file of saved state."""

    tensors: Mapping[str, LiveTensor]
    metadata: Mapping[str, str]
    is_copy: bool = False
    sums: Mapping[str, checksums.ChunkSums] = field(default_factory=dict)
    """The checksums that have been taken already, to compare the ranks' tensors."""
    has_digests: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.info.nbytes for tensor in self.tensors.values())

    def copied(self, host: HostMemory) -> tuple[Self, Array]:
        """A copy that later training steps cannot change, and its memory, to be given back."""
        memory, copies, done = host.take(self.nbytes + _CACHE_LINE * len(self.tensors)), {}, 0
        for name, tensor in self.tensors.items():
            copies[name] = tensor.snapshot(memory[done : done + tensor.info.nbytes])
            done += -(-tensor.info.nbytes // _CACHE_LINE) * _CACHE_LINE
        return replace(self, tensors=copies, is_copy=True, sums={}), memory

    def write(self, core: Components, location: Location, progress: Progress | None) -> None:
        """If a tensor changes meanwhile, the file fails its checksums, so a copy replaces it."""
        if self._is_better_copied():
            self.copied(HostMemory())[0].write(core, location, progress)
            return
        tasks, write = core.tasks, partial(write_file, core.uploads, location)
        rest = {name: tensor for name, tensor in self.tensors.items() if name not in self.sums}
        sums = {**self.sums, **take_sums(tasks, rest)}
        if self.is_copy:
            write(self._contents(sums), progress)
            return
        in_place = {name: each for name, each in self.tensors.items() if each.has_lasting_chunks}
        others = {name: each for name, each in self.tensors.items() if name not in in_place}
        with tasks.child() as group:
            again = Task(partial(take_sums, group, in_place))  # While the store publishes.
            contents = replace(self._contents(sums), on_sent=partial(tasks.pool.start, again))
            try:
                write(contents, progress)
            except OSError:  # S3 refuses bytes that change while they are being sent.
                if take_sums(group, others) | again.result() == sums:
                    raise
            else:
                if take_sums(group, others) | again.result() == sums:
                    return
        self.copied(HostMemory())[0].write(core, location, None)

    def _is_better_copied(self) -> bool:
        """Or else a device's bytes cross three times: to be summed, sent and summed again."""
        is_on_device = any(tensor.is_on_device for tensor in self.tensors.values())
        return is_on_device and self.nbytes <= memory_per_rank() // 2

    def _contents(self, sums: Mapping[str, checksums.ChunkSums]) -> FileContents:
        tensors = self.tensors
        metadata = {
            checksums.HEADER_KEY: checksums.UNSEALED,
            **self.metadata,
            **checksums.encode({n: sums[n] for n in tensors}, with_digests=self.has_digests),
        }
        infos = {name: tensor.info for name, tensor in tensors.items()}
        contents = contents_of(infos, metadata, lambda names: map(tensors.__getitem__, names))
        return replace(contents, header=checksums.seal(contents.header))
