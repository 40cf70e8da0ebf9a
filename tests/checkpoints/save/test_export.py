"""`save_tensors` with `dtype=` and `group=`."""

import tracemalloc

import ml_dtypes
import numpy
import pytest

import tffs
from tests.support.ranks import on_ranks, rows, shard
from tests.support.tensors import assert_same

GRID = numpy.arange(35, dtype="f4").reshape(7, 5)
WHOLE = {
    "embed": GRID,
    "columns": GRID + 1,
    "few": GRID[:1],
    "none": GRID[:0],
    "same": GRID + 2,
    "count": numpy.array(7),
    "last": GRID + 3,
}


def own_part(group, scale=1):
    whole = {name: numpy.array(values * scale) for name, values in WHOLE.items()}
    own = {name: rows(whole[name], group) for name in ("embed", "few", "none")}
    own |= {"columns": shard(whole["columns"], ((1, group.size),), group.rank)}
    own |= {"head": own["embed"], "same": whole["same"], "count": whole["count"]}
    return own | ({"last": whole["last"]} if group.rank == group.size - 1 else {})


def export(url, size=3, tensors=own_part, *, may_fail=False, **options):
    def save(group):
        tffs.save_tensors(url, tensors(group), group=group, **options)

    return on_ranks(size, save, may_fail=may_fail)


def load(url):
    loaded = tffs.load_tensors(url)
    return {name: loaded.pop(name) for name in WHOLE} | loaded


@pytest.mark.parametrize(("size", "limit", "files"), [(1, None, 1), (3, None, 1), (3, 75, 6)])
def test_ranks_write_one_model_with_a_tied_tensor_once(tmp_path, size, limit, files):
    export(tmp_path, size, max_shard_size=limit, dtype="bfloat16")
    cast = {name: values.astype(ml_dtypes.bfloat16) for name, values in WHOLE.items()}
    assert_same(load(tmp_path), cast | {"count": WHOLE["count"]})
    shards = [f"model-{n + 1:05d}-of-{files:05d}.safetensors" for n in range(files)]
    assert tffs.listdir(tmp_path) == [*shards, "model.safetensors.index.json"]


@pytest.mark.parametrize("fault", ["store", "overflow", "differing", "type"])
def test_a_failure_is_raised_on_all_ranks_and_leaves_the_old_model_alone(spy, fault):
    export(spy.url, max_shard_size=75)
    before = tffs.listdir(spy.url)

    def refuse(operation, path):
        if fault == "store" and operation == "write" and "-00005-of" in path:
            raise PermissionError(f"No room for {path}")

    def tensors(group):
        more = {"overflow": GRID * 1e6, "differing": GRID + group.rank, "type": group.rank or GRID}
        return own_part(group, 2) | {"x": more.get(fault, GRID)}

    spy.before = refuse
    errors = export(spy.url, 3, tensors, max_shard_size=75, dtype=numpy.float16, may_fail=True)
    cause = {"store": "No room", "overflow": "cast 'x'", "differing": "in 'x'", "type": "['x']"}
    assert all(cause[fault] in str(error) for error in errors)
    assert tffs.listdir(spy.url) == before
    assert_same(load(spy.url), WHOLE)


def test_a_shard_of_another_save_is_not_overwritten(spy):
    other = spy.put("model-00002-of-00002.safetensors", b"under way")
    export(spy.url, max_shard_size=400)
    assert_same(load(spy.url), WHOLE)
    assert tffs.read_bytes(other) == b"under way" and len(tffs.listdir(spy.url)) == 4


def test_no_rank_holds_the_model(tmp_path):
    tensor = numpy.ones((256, 1024), "f4")
    parts = on_ranks(2, lambda group: {str(n): rows(tensor, group) for n in range(64)})

    tracemalloc.start()
    try:
        export(tmp_path, 2, lambda group: parts[group.rank], max_shard_size="32MiB")
        assert tracemalloc.get_traced_memory()[1] < 16 * tensor.nbytes
    finally:
        tracemalloc.stop()


def test_dtype_is_a_wide_float():
    with pytest.raises(ValueError, match="dtype must be one of"):
        tffs.save_tensors("memory://m", {"w": GRID}, dtype="int8")
