"""The tensors that a delta stands for, read as if one file held them whole and back to back."""

import bisect
import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy

from tffs.checkpoints.formats.native import patches
from tffs.checkpoints.formats.native.delta import DeltaHeader, DeltaTensor, EarlierFile
from tffs.checkpoints.formats.native.patches import BLOCK
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.tensors.batch import ReadBatch, allocate, view_of
from tffs.checkpoints.tensors.checked_region import CheckedRegion
from tffs.core.read import Piece, Snapshot
from tffs.core.runtime import Bulk, Progress, TaskGroup
from tffs.errors import CorruptFileError, path_error
from tffs.formats.arrays import Array, dtype_named
from tffs.formats.errors import Damaged

# One task patches about this much.
_TASK_BYTES = 8 * BLOCK


class StoredPart(NamedTuple):
    """What one file holds of a tensor: all of it, a patch, or nothing."""

    file: Snapshot
    offset: int
    tensor: DeltaTensor


@dataclass(frozen=True, slots=True)
class TensorPatches:
    """Patches of some blocks of one tensor: for each file, oldest first, by the block's number."""

    nbytes: int
    itemsize: int
    by_file: list[dict[int, Array]]

    def apply(self, offset: int, target: Array) -> None:
        """Patch the bytes from `offset` on. Damage is left for the tensor's checksums to find."""
        for number in _blocks_in(offset, len(target)):
            first = number * BLOCK
            size, part = min(BLOCK, self.nbytes - first), target[: first + BLOCK - offset]
            part, start = part[max(first - offset, 0) :], max(offset - first, 0)
            for patch in (each[number] for each in self.by_file if number in each):
                with contextlib.suppress(Damaged):
                    patches.apply(patch, size, self.itemsize, part, start)

    def tasks_for(self, offset: int, target: Array) -> list[Callable[[], None]]:
        starts = range(0, len(target), _TASK_BYTES) if self.by_file else ()
        return [partial(self.apply, offset + at, target[at : at + _TASK_BYTES]) for at in starts]


class PatchedFile(Snapshot):
    """No piece of a read may span two tensors. An earlier file is opened when it is first needed.

    Nothing is checked here, so it is read through PatchedRegions.
    """

    def __init__(
        self,
        tasks: TaskGroup,
        file: Snapshot,
        header: DeltaHeader,
        own_parts: Mapping[str, StoredPart],
        open_earlier: Callable[[EarlierFile], Mapping[str, StoredPart]],
    ) -> None:
        sizes = (tensor.nbytes for tensor in header.tensors.values())
        *self._starts, size = itertools.accumulate(sizes, initial=0)
        self.offsets = dict(zip(header.tensors, self._starts, strict=True))
        self.path, self.stat, self.buffer_size = file.path, replace(file.stat, size=size), 0
        self._tasks, self.tensors, self._names = tasks, header.tensors, list(header.tensors)
        self._own = own = EarlierFile(header.step, "")
        # One opener for each file, so that a batch can tell which tensors wait for the same one.
        self._opener = cache(
            lambda each: cache(lambda: own_parts if each == own else open_earlier(each))
        )

    def plan_patches(
        self, batch: ReadBatch, name: str, blocks: Collection[int], after: int = -1
    ) -> TensorPatches:
        """The patches of the steps above `after`. Empty if the tensor was stored whole since."""
        tensor, (whole, *later) = self.tensors[name], self._history(name)
        wanted = [] if 0 <= after < whole.step else [each for each in later if each.step > after]
        found = TensorPatches(tensor.nbytes, dtype_named(tensor.dtype).itemsize, [])

        def plan(source: EarlierFile, patch_of: dict[int, Array]) -> None:
            file, offset, stored = self._part(source, name, is_patch=True)
            starts = list(itertools.accumulate(stored.blocks, initial=offset))
            for number in blocks:
                if size := stored.blocks[number]:
                    patch_of[number] = allocate(size)
                    batch.file_pieces[file].append((starts[number], view_of(patch_of[number])))

        for source in wanted:
            found.by_file.append({})
            batch.headers[self._opener(source)].append(partial(plan, source, found.by_file[-1]))
        return found

    def read_into(
        self,
        pieces: Sequence[Piece],
        progress: Progress | None = None,
        *,
        bulk: Bulk | None = None,
        request_size: int | None = None,
        tasks: TaskGroup | None = None,
    ) -> int:
        # Two batches, since progress counts only the tensors' own bytes.
        first, second = ReadBatch(tasks or self._tasks), ReadBatch(tasks or self._tasks, progress)
        by_name: defaultdict[str, list[Piece]] = defaultdict(list)
        for offset, view in pieces:
            name = self._name_at(offset)
            by_name[name].append((offset - self.offsets[name], view))

        def plan_whole(source: EarlierFile, name: str) -> None:
            file, start, _ = self._part(source, name, is_patch=False)
            second.file_pieces[file] += [(start + offset, view) for offset, view in by_name[name]]

        for name, own in by_name.items():
            whole = self._history(name)[0]
            first.headers[self._opener(whole)].append(partial(plan_whole, whole, name))
            blocks = {number for offset, view in own for number in _blocks_in(offset, len(view))}
            found = self.plan_patches(first, name, blocks)
            for offset, view in own:
                second.follow_ups += found.tasks_for(offset, numpy.frombuffer(view, numpy.uint8))
        first.run()
        second.run()
        return sum(len(view) for _, view in pieces)

    def read(self, offset: int, length: int) -> bytes:
        self.read_into([(offset, memoryview(data := bytearray(length)))])
        return bytes(data)

    def discard(self, offset: int, length: int) -> None:
        for source in self._history(name := self._name_at(offset)):
            file, start, stored = self._opener(source)()[name]
            file.discard(start, stored.stored_bytes)

    def close(self) -> None:
        pass

    def _name_at(self, offset: int) -> str:
        return self._names[bisect.bisect_right(self._starts, offset) - 1]

    def _history(self, name: str) -> tuple[EarlierFile, ...]:
        tensor = self.tensors[name]
        is_unchanged = tensor.history and not tensor.blocks
        return tensor.history if is_unchanged else (*tensor.history, self._own)

    def _part(self, source: EarlierFile, name: str, *, is_patch: bool) -> StoredPart:
        part, wanted = self._opener(source)().get(name), self.tensors[name]
        fits = part is not None and part.tensor[:2] == wanted[:2]  # Its dtype and shape.
        if part and fits and (part.tensor.blocks if is_patch else not part.tensor.history):
            return part
        cause = f"It needs tensor {name!r:.200} of {source.name!r}, which that file lacks"
        raise path_error(CorruptFileError, self.path, cause)


class PatchedRegion(CheckedRegion):
    """One tensor of a PatchedFile."""

    file: PatchedFile

    def _where(self, offset: int) -> str:
        earlier = [each.name for each in self.file.tensors[self.name].history]
        return f"as it is made from {first_few(['this file', *earlier])}"


def _blocks_in(offset: int, length: int) -> range:
    return range(offset // BLOCK, -(-(offset + length) // BLOCK))
