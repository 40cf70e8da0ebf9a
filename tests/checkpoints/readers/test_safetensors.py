import bz2
import gc
import itertools
import json
import lzma
import weakref

import ml_dtypes
import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_builders import message
from tests.support.tensors import assert_same, fetched, random_array

MIB = 1 << 20


def file_with(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(start, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": shape or [end - start], "data_offsets": [start, end]}


@pytest.fixture
def model():
    return {f"layer{i}": random_array("float32", (512, 512), i) for i in range(8)}


def test_loads_what_the_reference_wrote_from_s3(bucket, make_fs):
    dtypes = ["bool", "uint8", "int16", "float16", "uint32", "float32", "int64", "complex64"]
    tensors = {name: random_array(name, (3, 5)) for name in dtypes}
    tensors |= {
        "scalar": numpy.array(2.5),
        "empty": numpy.zeros((0, 3)),
        "é/ü": numpy.ones(300_000),
    }
    tensors["bfloat16"] = random_array(ml_dtypes.bfloat16, (7,))
    path = bucket.put("no-extension", safetensors.numpy.save(tensors, {"note": "hi"}))
    fs = make_fs(options=bucket.options())
    assert_same(tffs.load_tensors(path, fs=fs), tensors)
    with tffs.open_tensors(path, fs=fs) as lazy:
        assert_same(dict(lazy), tensors)
        assert lazy.metadata == {"note": "hi"}
        info = lazy.info("bfloat16")
        assert (info.dtype, info.shape, info.nbytes) == ("bfloat16", (7,), 14)
    with pytest.raises(ValueError, match="closed"):
        lazy["bool"]


def test_arrays_are_aligned_and_writable_though_the_file_is_not(spy):
    header = {"a": entry(0, 1, dtype="F8_E4M3"), "b": entry(1, 9, [1], "F64")}
    path = spy.put("m", file_with(header, b"\x38" + numpy.float64(3).tobytes()))
    loaded = tffs.load_tensors(path)
    assert_same(loaded, {"a": numpy.ones(1, ml_dtypes.float8_e4m3fn), "b": numpy.full(1, 3.0)})
    assert all(array.flags.aligned and array.flags.writeable for array in loaded.values())


def test_one_tensor_costs_the_header_and_its_own_bytes(spy, model):
    path = spy.put("m", safetensors.numpy.save(model))
    assert_same(tffs.load_tensors(path, keys=["layer5"]), {"layer5": model["layer5"]})
    assert [length for _, _, length in spy.reads] == [256 << 10, MIB]


def test_a_whole_load_fetches_each_byte_once_and_caches_only_the_head(spy, model):
    data = safetensors.numpy.save(model)
    assert_same(tffs.load_tensors(spy.put("m", data)), model)
    assert fetched(spy) == len(data)
    assert tffs.metrics()["bytes_cached"] <= 256 << 10


def test_a_small_file_costs_one_read_cold_and_one_stat_warm(spy, make_fs):
    path, fs = spy.put("m", safetensors.numpy.save({"x": numpy.ones(999)})), make_fs()
    for _ in range(2):
        tffs.load_tensors(path, fs=fs)
    assert spy.requests == [("read", path), ("stat", path)]


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_keeping_one_tensor_frees_the_others(tmp_path, size):
    safetensors.numpy.save_file({name: numpy.ones(size, "u1") for name in "ab"}, tmp_path / "m")
    loaded = tffs.load_tensors(tmp_path / "m")
    kept, other = loaded["a"], weakref.ref(loaded["b"].base)
    gc.disable()
    try:
        del loaded
        assert other() is None
    finally:
        gc.enable()
    assert kept.base.nbytes == size


def test_a_file_replaced_mid_load_is_loaded_again(spy, model):
    path = spy.put("m", safetensors.numpy.save(model))
    newer = {name: array + 1 for name, array in model.items()}
    turns, data = itertools.count(1), safetensors.numpy.save(newer)
    spy.before = lambda operation, _: next(turns) == 4 and spy.put("m", data)
    assert_same(tffs.load_tensors(path), newer)


def test_open_tensors_never_mixes_versions(spy, model):
    lazy = tffs.open_tensors(spy.put("m", safetensors.numpy.save(model)))
    spy.put("m", safetensors.numpy.save({name: array + 1 for name, array in model.items()}))
    with pytest.raises(tffs.FileChangedError):
        lazy["layer3"]


def test_a_packed_dtype_is_listed_and_the_others_load_by_name(spy):
    path = spy.put("m", file_with({"p": entry(0, 1, [2], "F4"), "b": entry(1, 2)}, b"12"))
    assert list(tffs.load_tensors(path, keys=["b"])) == ["b"]
    assert tffs.open_tensors(path).info("p").dtype == "float4_e2m1fn"
    with pytest.raises(tffs.UnsupportedError, match="'p': F4 packs"):
        tffs.load_tensors(path)


def test_bad_arguments_say_what_is_wrong(spy):
    path = spy.put("m", safetensors.numpy.save({"weight": numpy.ones(1)}))
    with pytest.raises(KeyError, match=f"'wieght' in '{path}'. Similar names: 'weight'"):
        tffs.load_tensors(path, keys=["wieght"])
    with pytest.raises(TypeError, match="list of names"):
        tffs.load_tensors(path, keys="weight")
    with pytest.raises(ValueError, match="'torch' or 'jax'"):
        tffs.load_tensors(path, framework="mxnet")
    with pytest.raises(ValueError, match="needs framework='torch'"):
        tffs.load_tensors(path, device="cuda")
    with pytest.raises(FileNotFoundError) as caught:
        tffs.load_tensors(path + "x")
    assert caught.value.filename == path + "x"
    assert tffs.open_tensors(path).get("wieght") is None


DAMAGE = {
    "is empty": b"",
    "only 3 bytes": b"\x10\0\0",
    "truncated: its header needs": file_with({"a": entry(0, 4)})[:20],
    "truncated: its header describes": file_with({"a": entry(0, 4)}, b"123"),
    "describes 1099511627": file_with({"a": entry(0, 1 << 40)}),
    "bytes after its last": file_with({"a": entry(0, 1)}, b"12"),
    "over the limit": (1 << 60).to_bytes(8, "little") + b"{}",
    "'b' overlaps": file_with({"a": entry(0, 2), "b": entry(1, 3)}, b"123"),
    "follows a gap": file_with({"a": entry(1, 2)}, b"12"),
    "do not fit": file_with({"a": entry(0, 4, [1 << 30])}, b"1234"),
    "impossibly large": file_with({"a": entry(0, 0, [0, 1 << 62, 4])}),
    "shape of tensor 'a'": file_with({"a": entry(0, 1, [True])}, b"1"),
    "data_offsets": file_with({"a": entry(0.0, 1, [1])}, b"1"),
    "'F128' of tensor 'a' is unknown": file_with({"a": entry(0, 1, dtype="F128")}, b"1"),
    "appears twice": file_with(b'{"a": {}, "a": {}}'),
    "strings to strings": file_with({"__metadata__": {"a": 1}}),
    "not valid JSON": file_with(b'{"\xff": 1}'),
    "nested too deeply": file_with(b'{"a":' + b"[" * 200_000),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548\n",
    "HTML or XML page": b"\n<!DOCTYPE html><html><body>403 Forbidden</body></html>",
    "it starts with b'Entry not": b"Entry not found",
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_names_the_file_and_the_cause(spy, cause):
    path = spy.put("model.safetensors", DAMAGE[cause])
    for read in tffs.load_tensors, tffs.open_tensors:
        with pytest.raises(tffs.CorruptFileError, match=cause) as caught:
            read(path)
        assert caught.value.filename == path


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("ONNX", message(f1=10, f2=b"pytorch", f7=message(f2=b"graph"))),
        ("ONNX", message(f1=8, f7=message(f2=b"graph" * 100))),
        ("Flax", b"\x81\xa6params\x81\xa1w\xc7\x10\x01" + bytes(16)),
        ("Flax", b"\xde\0\x10" + b"".join(b"\xa1%c\x01" % letter for letter in range(97, 113))),
        ("TensorFlow Lite", b"\x1c\0\0\0TFL3" + bytes(40)),
        ("xz", lzma.compress(b"weights")),
        ("bzip2", bz2.compress(b"weights")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_of_another_format_is_not_called_corrupt(spy, name, data):
    with pytest.raises(tffs.UnsupportedError, match=name):
        tffs.load_tensors(spy.put("m", data))
