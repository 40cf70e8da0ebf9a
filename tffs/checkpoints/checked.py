"""A tensor's bytes, of which no part is handed over before its chunk's checksum has matched."""

from collections import defaultdict
from functools import partial

from tffs.checkpoints.batch import Batch, Region, allocate, view_of
from tffs.core.read import Piece, Snapshot
from tffs.errors import CorruptFileError, path_error
from tffs.formats.arrays import Layout
from tffs.formats.checksums import Sums

# One task checks about this much. It also bounds what a task holds of chunks that it reads itself.
_TASK_BYTES = 4 << 20

# Chunks that are wanted only in part join a batch's bulk read until they take this much memory.
_SCRATCH_BYTES = 32 << 20


class CheckedRegion(Region):
    def __init__(self, file: Snapshot, name: str, layout: Layout, sums: Sums) -> None:
        super().__init__(file, layout.offset)
        self._name = name
        self._size = layout.nbytes
        self._sums = sums
        self.checked_whole = layout.nbytes, None

    def request(self, pieces: list[Piece], batch: Batch) -> None:
        chunk = self._sums.chunk
        shares: defaultdict[int, list[Piece]] = defaultdict(list)  # With offsets in the chunk.
        for offset, view in pieces:
            index, start = divmod(offset, chunk)
            while view:
                shares[index].append((start, view[: chunk - start]))
                index, start, view = index + 1, 0, view[chunk - start :]
        # Whole chunks go straight to their place, and each run of them is one piece.
        memory: dict[int, memoryview] = {}
        for offset, view in pieces:
            first, end = -(-offset // chunk), offset + len(view)
            stop = end // chunk if end < self._size else -(-end // chunk)
            if first < stop:
                run = view[first * chunk - offset : stop * chunk - offset]
                super().request([(first * chunk, run)], batch)
            for index in range(first, stop):
                memory[index] = view[index * chunk - offset : (index + 1) * chunk - offset]
        for index in shares:
            if index not in memory and batch.scratch < _SCRATCH_BYTES:
                memory[index] = self._new_chunk(index)
                batch.scratch += len(memory[index])
                super().request([(index * chunk, memory[index])], batch)
        indices, step = sorted(shares), _TASK_BYTES // chunk
        for start in range(0, len(indices), step):
            some = {index: shares[index] for index in indices[start : start + step]}
            batch.follow_ups.append(partial(self._settle, batch, some, memory))

    def _settle(
        self, batch: Batch, shares: dict[int, list[Piece]], memory: dict[int, memoryview]
    ) -> None:
        chunks = {index: memory.get(index) or self._new_chunk(index) for index in shares}
        self._read(batch, {index: data for index, data in chunks.items() if index not in memory})
        if bad := self._bad(chunks):  # A cache may be at fault, or the way from the store.
            for index, data in bad.items():
                self.file.discard(self.start + index * self._sums.chunk, len(data))
            self._read(batch, bad)
            for index in self._bad(bad):
                where = f"from byte {self.start + index * self._sums.chunk} of the file"
                cause = f"Tensor {self._name!r:.200} fails its checksum, in the chunk {where}"
                raise path_error(CorruptFileError, self.file.path, cause)
        for index, data in chunks.items():
            for start, view in shares[index]:
                if len(view) < len(data) or len(shares[index]) > 1:  # Or else it is `data`.
                    view[:] = data[start : start + len(view)]

    def _new_chunk(self, index: int) -> memoryview:
        return view_of(allocate(min(self._sums.chunk, self._size - index * self._sums.chunk)))

    def _bad(self, chunks: dict[int, memoryview]) -> dict[int, memoryview]:
        return {i: data for i, data in chunks.items() if not self._sums.matches(i, data)}

    def _read(self, batch: Batch, chunks: dict[int, memoryview]) -> None:
        if pieces := [(self.start + i * self._sums.chunk, data) for i, data in chunks.items()]:
            self.file.read_into(pieces, batch.progress, bulk=True, tasks=batch.tasks)
