import tracemalloc

import numpy
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import tffs
from tests.support.checkpoint_contents import counting
from tests.support.tensors import FIXTURES, assert_same, fetched, random_array
from tffs.checkpoints.tensors import strided

CASES = [
    ("sharded-safetensors", "layer2"),
    ("torch/state.pt", "views.transposed"),
    ("torch/state.pt", "views.element"),
    ("torch/state.pt", "expanded"),
    ("torch/legacy.pt", "views.rows"),
    ("torch/legacy.pt", "fortran"),
    ("tf/plain", "rows"),
    ("tf/plain", "columns"),
    ("tf/plain", "strings"),
    ("numpy/fortran.npy", ""),
    ("numpy/deflated.npz", "big_endian"),
]


def check_any_index(lazy, name, whole, data):
    index = data.draw(basic_indices(whole.shape, allow_newaxis=True))
    part = lazy.slice(name)[index]
    assert_same(part, numpy.asarray(whole[index], whole.dtype))
    assert part.flags.writeable and part.flags.c_contiguous


@pytest.mark.parametrize(("path", "name"), CASES)
@settings(max_examples=30)
@given(data=st.data())
def test_a_slice_equals_numpys(path, name, data):
    with tffs.open_tensors(FIXTURES / path) as lazy:
        check_any_index(lazy, name, lazy[name], data)


@given(data=st.data(), gap=st.sampled_from([0, 8, 2048]), scratch=st.sampled_from([1, 64, 9999]))
def test_every_way_of_cutting_a_read_gives_the_same_array(tmp_path, data, gap, scratch):
    whole = counting("int16", 5, 7, 6)
    numpy.save(tmp_path / "a.npy", numpy.asarray(whole, order=data.draw(st.sampled_from("CF"))))
    with pytest.MonkeyPatch.context() as patch, tffs.open_tensors(tmp_path / "a.npy") as lazy:
        patch.setattr(strided, "_SHORT_GAP", gap)
        patch.setattr(strided, "_SCRATCH_BYTES", scratch)
        check_any_index(lazy, "", whole, data)


@pytest.mark.parametrize(
    ("index", "requests"),
    [(numpy.s_[7, 100:3940], 1), (numpy.s_[8:12], 1), (numpy.s_[4:, :1000], 12)],
)
def test_a_slice_fetches_only_its_bytes(spy, index, requests):
    whole = counting("float32", 16, 50_000)
    tffs.save_tensors(f"{spy.url}/m", {"w": whole})
    lazy = tffs.open_tensors(f"{spy.url}/m")
    spy.reads.clear()
    assert_same(lazy.slice("w")[index], whole[index])
    assert (fetched(spy), len(spy.reads)) == (whole[index].nbytes, requests)


def test_bad_indices_are_refused():
    rows = tffs.open_tensors(FIXTURES / "tf/plain").slice("rows")
    for index in 20, (0, -7), (0, 0, 0), (..., ...):
        with pytest.raises(IndexError):
            rows[index]
    for index in [1, 2], True, 1.0:
        with pytest.raises(TypeError, match="Index with integers"):
            rows[index]


def test_iterating_holds_about_one_tensor(tmp_path):
    size = 1 << 20  # Under the size from which tensors are mapped, which tracemalloc cannot see.
    tffs.save_tensors(tmp_path / "m", {f"{i}": numpy.full(size, i, "u1") for i in range(20)})
    tracemalloc.start()
    try:
        total = sum(int(array[-1]) for array in tffs.open_tensors(tmp_path / "m").values())
        assert size < tracemalloc.get_traced_memory()[1] < 3 * size
    finally:
        tracemalloc.stop()
    assert total == sum(range(20))


@pytest.mark.parametrize(
    ("count", "size", "index"), [(800, 1 << 10, ...), (128, 16 << 10, slice(100, 2000))]
)
@pytest.mark.parametrize("is_npz", [False, True])
def test_small_reads_in_order_take_few_requests(spy, count, size, index, is_npz):
    model = {f"t{i:03}": random_array("u1", size, i) for i in range(count)}
    with tffs.open(path := f"{spy.url}/m", "wb") as file:
        numpy.savez(file, **model) if is_npz else file.write(safetensors.numpy.save(model))
    with tffs.open_tensors(path) as lazy:
        for name in lazy:
            assert_same(lazy[name] if index is ... else lazy.slice(name)[index], model[name][index])
    assert len(spy.reads) <= (12 if is_npz else 5)


def test_small_tensors_between_large_ones_start_no_read_ahead(spy):
    sizes = [1 << 20, 1000, 1000] * 4
    tffs.save_tensors(f"{spy.url}/m", {f"{i}": numpy.ones(n, "u1") for i, n in enumerate(sizes)})
    assert sum(map(len, tffs.open_tensors(f"{spy.url}/m").values())) == sum(sizes)
    assert fetched(spy) == tffs.stat(f"{spy.url}/m").size
    assert tffs.metrics()["bytes_cached"] <= 256 << 10
