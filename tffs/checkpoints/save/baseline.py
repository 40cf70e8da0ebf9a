"""A rank's copy of the step that it saved last, and the delta that leads from it to the next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy

from tffs.checkpoints.formats.native import checksums, delta, patches
from tffs.checkpoints.formats.native.delta import DeltaHeader, DeltaTensor, EarlierFile
from tffs.checkpoints.frameworks.live_sums import take_sums
from tffs.checkpoints.frameworks.live_tensor import LiveTensor
from tffs.checkpoints.save.state_file import HostMemory, StateFile
from tffs.checkpoints.save.upload import FileContents
from tffs.checkpoints.tensors.batch import view_of
from tffs.checkpoints.tensors.entries import TensorInfo
from tffs.core.runtime import TaskGroup
from tffs.formats.arrays import Array, dtype_named


@dataclass(frozen=True, slots=True)
class DeltaFile(StateFile):
    """Stands for the whole `tensors`, but stores only `pieces`."""

    step: int = 0
    described: Mapping[str, DeltaTensor] = field(default_factory=dict)
    pieces: Mapping[str, list[Array]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(tensor.stored_bytes for tensor in self.described.values())

    @property
    def earlier_steps(self) -> set[int]:
        histories = {tensor.history for tensor in self.described.values()}
        return {file.step for file in chain.from_iterable(histories)}

    def _contents(self, sums: Mapping[str, checksums.ChunkSums]) -> FileContents:
        metadata = {**self.metadata, **checksums.encode(sums, with_digests=True)}
        header = delta.build(DeltaHeader(self.step, dict(self.described), metadata))
        infos = {n: TensorInfo.of("uint8", (t.stored_bytes,)) for n, t in self.described.items()}

        def fetch(names: object) -> Iterator[LiveTensor]:
            for piece in chain.from_iterable(self.pieces.values()):
                yield LiveTensor(piece, TensorInfo.of("uint8", piece.shape), is_torch=False)

        return FileContents(header, infos, fetch)


@dataclass(slots=True)
class _Held:
    info: TensorInfo
    memory: Array
    history: tuple[EarlierFile, ...] = ()
    patch_bytes: int = 0
    """Of all the patches in its history."""


class Baseline:
    """Call `update` and then `stored`. After a failure between them, do not use it again."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}

    def update(
        self, tasks: TaskGroup, step: int, file: StateFile, *, compare: bool
    ) -> tuple[StateFile, DeltaFile]:
        """Become a copy of `file`. Returns the two ways to store it, which share that memory."""
        infos = {name: tensor.info for name, tensor in file.tensors.items()}
        self._held = {n: held for n, held in self._held.items() if infos.get(n) == held.info}
        for name in infos.keys() - self._held.keys():
            self._held[name] = _Held(infos[name], HostMemory().take(infos[name].nbytes))
        for held in () if compare else self._held.values():
            held.history = ()
        found: dict[str, dict[int, Array]] = {name: {} for name in infos}

        def visit(name: str, offset: int, block: memoryview) -> memoryview:
            held, new = self._held[name], numpy.frombuffer(block, numpy.uint8)
            old = held.memory[offset : offset + len(new)]
            if held.history:
                found[name][offset] = patches.update(
                    old, new, dtype_named(held.info.dtype).itemsize
                )
            else:
                old[:] = new
            return view_of(old)

        sums = take_sums(tasks, file.tensors, visit)
        copies, described, pieces = {}, {}, {}
        for name, info in infos.items():
            held, blocks = self._held[name], [found[name][at] for at in sorted(found[name])]
            copy = held.memory.view(dtype_named(info.dtype)).reshape(info.shape)
            copies[name] = LiveTensor(copy, info, is_torch=False)
            size = sum(map(len, blocks))
            # So a load never fetches more than twice a tensor, however long the chain.
            if held.history and held.patch_bytes + size < info.nbytes:
                lengths = tuple(map(len, blocks)) if size else ()
                described[name] = DeltaTensor(info.dtype, info.shape, held.history, lengths)
                pieces[name] = blocks
            else:
                described[name], pieces[name] = DeltaTensor(info.dtype, info.shape), [held.memory]
        whole = replace(file, tensors=copies, is_copy=True, sums=sums, has_digests=True)
        return whole, DeltaFile(copies, file.metadata, True, sums, True, step, described, pieces)

    def stored(self, file: StateFile, place: EarlierFile) -> None:
        """Note which of the two was committed, and where."""
        for name, held in self._held.items():
            tensor = file.described[name] if isinstance(file, DeltaFile) else None
            if tensor is None or not tensor.history:
                held.history, held.patch_bytes = (place,), 0
            elif tensor.blocks:
                held.history += (place,)
                held.patch_bytes += tensor.stored_bytes
