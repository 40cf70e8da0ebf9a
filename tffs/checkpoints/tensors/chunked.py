"""One tensor that lies in several rectangular chunks, which may be in several files."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy

from tffs.checkpoints.tensors.batch import ReadBatch
from tffs.checkpoints.tensors.entries import Entry, TensorInfo, as_index
from tffs.checkpoints.tensors.strided import Finish, new_array
from tffs.formats.arrays import Array, Box, Layout, dtype_named, whole_box

Chunk = tuple[Box, Entry]
"""A place in the tensor, with steps of 1, and the values there."""


@dataclass(frozen=True, slots=True, eq=False)
class ChunkedTensor(Entry):
    """The reader that makes one must check that the chunks tile it, and have its dtype."""

    info: TensorInfo = field()
    chunks_near: Callable[[Box], Iterable[Chunk]]
    """All the chunks that overlap a box. It may give others too."""

    def plan(self, batch: ReadBatch) -> Finish:
        return self.plan_part(batch, whole_box(self.info.shape))

    def plan_part(self, batch: ReadBatch, box: Box) -> Finish:
        shape = tuple(map(len, box))
        if self.info.dtype == "string":
            result = numpy.empty(shape, object)
        else:
            result = new_array(Layout.packed(dtype_named(self.info.dtype), shape))
        self.plan_copy(batch, box, result)
        return lambda: result

    def plan_copy(self, batch: ReadBatch, box: Box, target: Array) -> None:
        for place, chunk in self.chunks_near(box):
            common = [_common(wanted, held) for wanted, held in zip(box, place, strict=True)]
            part = target[as_index(tuple(positions for positions, _ in common))]
            if part.size:
                chunk.plan_copy(batch, tuple(indices for _, indices in common), part)

    def plan_check(self, batch: ReadBatch) -> Callable[[], bool]:
        chunks = self.chunks_near(whole_box(self.info.shape))
        results = [chunk.plan_check(batch) for _, chunk in chunks]
        return lambda: False not in [result() for result in results]


@dataclass(frozen=True, slots=True, eq=False)
class DeferredChunk(Entry):
    """A chunk whose bytes can be found only once a header has been read.

    A batch calls each distinct `read_header` once, all in parallel, and then `find`.
    """

    info: TensorInfo = field()
    read_header: Callable[[], object]
    find: Callable[[], Entry]

    def plan(self, batch: ReadBatch) -> Finish:
        box = whole_box(self.info.shape)
        return ChunkedTensor(self.info, lambda _: [(box, self)]).plan(batch)

    def plan_copy(self, batch: ReadBatch, box: Box, target: Array) -> None:
        batch.headers[self.read_header].append(lambda: self.find().plan_copy(batch, box, target))

    def plan_check(self, batch: ReadBatch) -> Callable[[], bool]:
        results = []
        batch.headers[self.read_header].append(
            lambda: results.append(self.find().plan_check(batch))
        )
        return lambda: results[0]()


def _common(wanted: range, held: range) -> tuple[range, range]:
    """The indices that are in both: as positions in `wanted`, and as positions in `held`."""
    first, last = (
        min(max(-((wanted.start - edge) // wanted.step), 0), len(wanted))
        for edge in (held.start, held.stop)
    )
    both = wanted[first:last]
    return range(first, last), range(both.start - held.start, both.stop - held.start, both.step)
