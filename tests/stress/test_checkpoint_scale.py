"""Ten times the tensors take about ten times the work and memory, in every format.

Work is counted in function calls, which unlike time does not depend on what else is running.
"""

import cProfile
import pstats
import tracemalloc

import numpy
import pytest

import tffs
from tests.support.checkpoint_builders import pickled, record, tensor, tf_index
from tests.support.tensors import zip_of


def write_torch(path, tensors):
    items = b"".join(pickled(name) + tensor((4,), (1,), key=name) for name in tensors)
    storages = {f"m/data/{name}": array.tobytes() for name, array in tensors.items()}
    path.write_bytes(zip_of({"m/data.pkl": b"\x80\x02}(" + items + b"u.", **storages}))


def write_tensorflow(path, tensors):
    records = {
        name.encode(): record([4], 16 * i, 16, data=array.tobytes())
        for i, (name, array) in enumerate(tensors.items())
    }
    path.with_suffix(".index").write_bytes(tf_index(records))
    path.with_suffix(".data-00000-of-00001").write_bytes(b"".join(tensors.values()))


def write_npz(path, tensors):
    with open(path, "wb") as file:
        numpy.savez(file, **tensors)


WRITERS = {
    "safetensors": tffs.save_tensors,
    "sharded": lambda path, tensors: tffs.save_tensors(path, tensors, max_shard_size=16_000),
    "state": tffs.save_checkpoint,
    "torch": write_torch,
    "tensorflow": write_tensorflow,
    "npz": write_npz,
}


def cost(write, path, count):
    tensors = {f"layer{i}": numpy.full(4, i, "float32") for i in range(count)}
    with cProfile.Profile() as profile:
        write(path, tensors)
        tracemalloc.start()
        try:
            loaded = tffs.load_checkpoint(path, framework="numpy")
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert {name: array[3] for name, array in loaded.items()} == {
        name: array[3] for name, array in tensors.items()
    }
    return pstats.Stats(profile).total_calls, peak


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", WRITERS)
def test_twenty_thousand_tensors_scale_linearly(tmp_path, name):
    small, large = (cost(WRITERS[name], tmp_path / f"m{count}", count) for count in (2000, 20_000))
    assert large[0] < 12 * small[0]
    assert large[1] < 13 * small[1] and large[1] < 20_000 * 5120
