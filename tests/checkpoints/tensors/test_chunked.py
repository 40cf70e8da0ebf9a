import itertools

import numpy
import pytest

from tffs.checkpoints.tensors import entries
from tffs.checkpoints.tensors.batch import ReadBatch, Region
from tffs.checkpoints.tensors.chunked import ChunkedTensor, DeferredChunk
from tffs.checkpoints.tensors.entries import StoredTensor, TensorInfo, as_index
from tffs.core import components_of
from tffs.formats.arrays import Layout

WHOLE = numpy.arange(7 * 9 * 2, dtype="i4").reshape(7, 9, 2)
PLACES = list(itertools.product([range(4), range(4, 7)], [range(2), range(2, 9)], [range(2)]))


@pytest.mark.parametrize("copy_bytes", [1, 40, 1 << 20])
@pytest.mark.parametrize(
    ("box", "files"),
    [
        ((range(7), range(9), range(2)), [0, 1, 2, 3]),
        ((range(4, 6), range(2, 9), range(2)), [3]),
        ((range(1, 7, 2), range(3, 9, 4), range(1, 2)), [1, 3]),
        ((range(0), range(9), range(2)), []),
    ],
)
def test_a_part_opens_only_the_chunks_that_it_crosses(spy, monkeypatch, copy_bytes, box, files):
    monkeypatch.setattr(entries, "_COPY_BYTES", copy_bytes)
    core, opened = components_of(None), {}

    def chunk(number, place):
        values = WHOLE[as_index(place)]
        location = core.locate(spy.put(str(number), values.tobytes()))
        layout = Layout.packed(values.dtype, values.shape)
        return place, DeferredChunk(
            entries.describe(layout),
            lambda: opened.setdefault(number, core.snapshots.pin(location)),
            lambda: StoredTensor(Region(opened[number]), layout),
        )

    chunks = list(itertools.starmap(chunk, enumerate(PLACES)))
    batch = ReadBatch(core.tasks)
    tensor = ChunkedTensor(TensorInfo("int32", WHOLE.shape, WHOLE.nbytes), lambda _: chunks)
    finish = tensor.plan_part(batch, box)
    batch.run()
    numpy.testing.assert_array_equal(finish(), WHOLE[as_index(box)], strict=True)
    assert sorted(opened) == files
