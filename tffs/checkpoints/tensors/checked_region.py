"""A tensor of saved state, whose every read is checked against its chunks' checksums."""

from collections import defaultdict
from functools import partial

from tffs.checkpoints.formats.native.checksums import ChunkSums
from tffs.checkpoints.tensors.batch import ReadBatch, Region, allocate, view_of
from tffs.core.read import Piece, Snapshot
from tffs.errors import CorruptFileError, path_error
from tffs.formats.arrays import Layout

# One task checks about this much. It also bounds what a task holds of chunks that it reads itself.
_TASK_BYTES = 4 << 20

# Chunks that are wanted only in part join a batch's bulk read until they take this much memory.
_SCRATCH_BYTES = 32 << 20


class CheckedRegion(Region):
    def __init__(self, file: Snapshot, name: str, layout: Layout, sums: ChunkSums) -> None:
        super().__init__(file, layout.offset)
        self.name = name
        self._size = layout.nbytes
        self.sums = sums
        self.checked_whole = layout.nbytes, None

    def request(self, pieces: list[Piece], batch: ReadBatch) -> None:
        chunk = self.sums.chunk
        shares: defaultdict[int, list[Piece]] = defaultdict(list)  # By their chunk's offset.
        for offset, view in pieces:
            end = offset + len(view)
            first = min(offset + -offset % chunk, end)
            last = max(end if end == self._size else end - end % chunk, first)
            if first < last:  # Whole chunks go straight to their place.
                super().request([(first, view[first - offset : last - offset])], batch)
            for start in range(first, last, _TASK_BYTES):
                run = view[start - offset : min(start + _TASK_BYTES, last) - offset]
                batch.follow_ups.append(partial(self._check, batch, start, run))
            for start, stop in (offset, first), (last, end):
                if start < stop:
                    share = start % chunk, view[start - offset : stop - offset]
                    shares[start - start % chunk].append(share)
        fetched: dict[int, memoryview] = {}
        for start in shares:
            if batch.scratch < _SCRATCH_BYTES:
                fetched[start] = self._new_chunk(start)
                batch.scratch += len(fetched[start])
        super().request(list(fetched.items()), batch)
        listed, step = list(shares.items()), _TASK_BYTES // chunk
        for at in range(0, len(listed), step):
            batch.follow_ups.append(
                partial(self._share_out, batch, listed[at : at + step], fetched)
            )

    def _share_out(
        self,
        batch: ReadBatch,
        shares: list[tuple[int, list[Piece]]],
        fetched: dict[int, memoryview],
    ) -> None:
        """Fill the pieces that are only parts of chunks."""
        late = {start: self._new_chunk(start) for start, _ in shares if start not in fetched}
        self._read(batch, list(late.items()))
        for start, pieces in shares:
            self._check(batch, start, data := late.get(start) or fetched[start])
            for offset, view in pieces:
                view[:] = data[offset : offset + len(view)]

    def _check(self, batch: ReadBatch, start: int, data: memoryview) -> None:
        if bad := self.sums.mismatches(start, data):  # A cache may be at fault, or the network.
            for offset, view in bad:
                self.file.discard(self.start + offset, len(view))
            self._read(batch, bad)
            for offset, _ in self.sums.mismatches(start, data):
                cause = f"Tensor {self.name!r:.200} fails its checksum, {self._where(offset)}"
                raise path_error(CorruptFileError, self.file.path, cause)

    def _where(self, offset: int) -> str:
        return f"in the chunk from byte {self.start + offset} of the file"

    def _new_chunk(self, start: int) -> memoryview:
        return view_of(allocate(min(self.sums.chunk, self._size - start)))

    def _read(self, batch: ReadBatch, pieces: list[Piece]) -> None:
        if pieces:
            in_file = [(self.start + offset, view) for offset, view in pieces]
            self.file.read_into(in_file, batch.progress, bulk="model", tasks=batch.tasks)
