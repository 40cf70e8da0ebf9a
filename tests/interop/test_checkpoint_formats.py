"""Generated cases, written and read by torch, TensorFlow, safetensors and NumPy themselves."""

import copy
import pickle
import random
import shutil
import tempfile
from argparse import Namespace

import dill
import numpy
import pytest
import safetensors.torch
import tensorflow as tf
import torch
import torch._lazy.ts_backend
import torch.distributed.checkpoint as dcp
from huggingface_hub import hf_hub_download, load_torch_model, save_torch_state_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import tffs
from tests.support import checkpoint_contents as contents
from tests.support.tensors import assert_same, fetched, random_array
from tffs.checkpoints.formats.safetensors import CODES
from tffs.checkpoints.frameworks import destination

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)
TORCH_DTYPES = [*contents.TORCH_DTYPES, "float32"]


def random_tensor(dtype, shape):
    values = torch.randint(1, 100, shape, generator=torch.Generator().manual_seed(len(shape)))
    return values.float().to(getattr(torch, dtype))


@st.composite
def views(draw, dtypes):
    """Several views of one storage."""
    base = random_tensor(draw(st.sampled_from(dtypes)), draw(SHAPES))
    found = []
    for _ in range(draw(st.integers(1, 3))):
        view = base.permute(tuple(draw(st.permutations(range(base.ndim)))))
        steps = [slice(draw(st.integers(0, n)), None, draw(st.integers(1, 3))) for n in view.shape]
        view = view[(*steps, ...)]
        found.append(view.expand(2, *view.shape) if draw(st.booleans()) else view)
    return found


def new_training():
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4)
    )
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    model(torch.randn(8, 4)).sum().backward()
    optimizer.step()
    scheduler.step()
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state = {name: part.state_dict() for name, part in parts.items()}
    more = {
        "rng": torch.get_rng_state(),
        "numpy": numpy.random.get_state(),
        "py": random.getstate(),
    }
    return parts, state | more | {"parameter": model[0].weight}


@given(
    state=st.lists(views(TORCH_DTYPES), max_size=3),
    is_zip=st.booleans(),
    protocol=st.integers(2, 5),
)
def test_torch_save_loads_as_torch_loads_it(tmp_path, caplog, state, is_zip, protocol):
    path = tmp_path / "m"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert_same(tffs.load_checkpoint(path), state)
    assert not caplog.messages
    with tffs.open_tensors(path, framework="torch") as lazy:
        for i, group in enumerate(state):
            for j, view in enumerate(group):
                assert_same(lazy[f"{i}.{j}"], view)
                if view.ndim:
                    assert_same(lazy.slice(f"{i}.{j}")[..., 1::2], view[..., 1::2])


@given(group=views(list(CODES)))
def test_safetensors_agrees_in_both_directions(tmp_path, group):
    tensors = {f"t{i}": view for i, view in enumerate(group)}
    tffs.save_tensors(tmp_path / "ours", tensors)
    theirs = safetensors.torch.load_file(tmp_path / "ours")
    assert_same(theirs, tensors)
    safetensors.torch.save_file(theirs, tmp_path / "theirs")
    assert_same(tffs.load_tensors(tmp_path / "theirs", framework="torch"), tensors)


@given(
    array=arrays.arrays(arrays.scalar_dtypes() | arrays.byte_string_dtypes(), SHAPES),
    order=st.sampled_from("CF"),
    save=st.sampled_from([numpy.save, numpy.savez, numpy.savez_compressed]),
)
def test_numpy_files_load_as_numpy_loads_them(tmp_path, array, order, save):
    with open(tmp_path / "m", "wb") as file:
        save(file, numpy.asarray(array, order=order))
    [loaded] = tffs.load_tensors(tmp_path / "m").values()
    native = array.dtype.newbyteorder("=")
    assert_same(loaded, array if array.dtype.isnative else array.byteswap().view(native))


@settings(max_examples=25)
@given(
    shapes=st.lists(arrays.array_shapes(min_dims=0, max_side=9), min_size=1, max_size=3),
    dtype=st.sampled_from(["float32", "int64", "float16", "complex64"]),
    shard_size=st.none() | st.integers(200, 900),
)
def test_tensorflow_checkpoints_load_as_tensorflow_loads_them(
    tmp_path, caplog, shapes, dtype, shard_size
):
    policy = shard_size and tf.train.experimental.MaxShardSizePolicy(shard_size)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    variables = [tf.Variable(random_array(dtype, shape)) for shape in shapes]
    folder = tempfile.mkdtemp(dir=tmp_path)
    tf.train.Checkpoint(v=variables, s=tf.Variable(["a", ""])).save(f"{folder}/é", options)
    reader = tf.train.load_checkpoint(folder)
    shapes = reader.get_variable_to_shape_map()
    loaded = tffs.load_tensors(folder)
    expected = {name: numpy.asarray(reader.get_tensor(name), loaded[name].dtype) for name in shapes}
    assert_same(loaded, expected)
    assert loaded["v/0/.ATTRIBUTES/VARIABLE_VALUE"].dtype == dtype
    assert not [each for each in caplog.records if each.name == "tffs"]


def test_a_tensorflow_index_of_many_blocks_loads(tmp_path):
    tensors = {f"{i:0200}"[::-1]: numpy.array(i) for i in range(3000)}
    names, values = list(tensors), list(tensors.values())
    prefix = str(tmp_path / "m")
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=names, shape_and_slices=[""] * 3000, tensors=values
    )
    assert (tmp_path / "m.index").stat().st_size > 512 << 10
    assert_same(tffs.load_tensors(prefix), tensors)


def test_a_real_model_loads_equal_from_each_format_on_minio(bucket, make_fs, tmp_path):
    original = hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    expected = safetensors.torch.load_file(original)
    shutil.copy(original, tmp_path / "one.safetensors")
    torch.save(expected, tmp_path / "one.pt")
    (tmp_path / "shards").mkdir()
    save_torch_state_dict(dict(expected), tmp_path / "shards", max_shard_size="20MB")
    fs = make_fs(options=bucket.options())
    fs.copy(tmp_path, f"{bucket.url}/m")
    source = tffs.open_tensors(f"{bucket.url}/m/one.pt", fs=fs)
    tffs.save_tensors(f"{bucket.url}/m/ours", source, max_shard_size="20MB", fs=fs)
    for name in "one.safetensors", "one.pt", "shards", "ours":
        assert_same(tffs.load_tensors(f"{bucket.url}/m/{name}", framework="torch", fs=fs), expected)


def test_hugging_face_loads_our_shards(tmp_path):
    model = new_training()[0]["model"]
    for _ in range(2):  # The second save has other shard names.
        tffs.save_tensors(tmp_path, model.state_dict(), max_shard_size=100)
        other = copy.deepcopy(model)
        torch.nn.init.zeros_(other[0].weight)
        load_torch_model(other, tmp_path, strict=False)
        assert_same(other.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "save", [lambda path, state: torch.save(state, path), tffs.save_checkpoint]
)
def test_training_state_comes_back_as_it_was(tmp_path, save):
    parts, state = new_training()
    save(tmp_path / "m", state)
    loaded = tffs.load_checkpoint(tmp_path / "m")
    assert_same(loaded, state)
    assert loaded["parameter"].requires_grad
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.weight"].data_ptr()
    for name, part in parts.items():
        part.load_state_dict(loaded[name])
    assert type(tffs.load_checkpoint(tmp_path / "m", framework="numpy")["rng"]) is numpy.ndarray


def test_torchs_own_values_and_a_tensors_attributes_come_back(tmp_path):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.scale = torch.full((1,), 3.0)
    args = Namespace(kind=torch.bfloat16, device=torch.device("cuda", 1), size=torch.Size([2]))
    state = {"args": args, "w": weight, "f8": torch.ones(1).to(torch.float8_e5m2)}
    torch.save(state, tmp_path / "m")
    loaded = tffs.load_checkpoint(tmp_path / "m")
    assert_same(loaded, state)
    assert_same(loaded["w"].scale, weight.scale)


@pytest.mark.parametrize("save", [torch.save, lambda s, path: tffs.save_checkpoint(path, s)])
def test_torchs_version_comes_back_as_text(tmp_path, save):
    save({"version": torch.__version__}, tmp_path / "m")
    assert_same(tffs.load_checkpoint(tmp_path / "m"), {"version": str(torch.__version__)})


def test_one_tensor_of_a_torch_file_takes_one_more_round_trip(spy, tmp_path):
    state = {f"t{i}": torch.full((100_000,), i) for i in range(12)}
    torch.save(state, tmp_path / "m")
    lazy = tffs.open_tensors(spy.put("m", (tmp_path / "m").read_bytes()), framework="torch")
    assert len(spy.reads) == 2
    spy.reads.clear()
    assert_same(lazy["t5"], state["t5"])
    assert len(spy.reads) == 1 and fetched(spy) < 800_200


def test_a_torch_file_without_checksums_loads(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(torch.ones(3), tmp_path / "m")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same(tffs.load_checkpoint(tmp_path / "m"), torch.ones(3))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors_use_the_memory_that_was_read_into(tmp_path, monkeypatch, dtype):
    tffs.save_tensors(tmp_path / "m", {"w": random_tensor(dtype, (9,))})
    read, seen = destination.read_entries, []
    monkeypatch.setattr(destination, "read_entries", lambda *args: seen.extend(read(*args)) or seen)
    loaded = tffs.load_tensors(tmp_path / "m", framework="torch", device="cpu")
    assert loaded["w"].data_ptr() == seen[0].ctypes.data


def test_lazy_flags_are_applied_and_tensors_without_data_are_refused(tmp_path):
    conjugate = torch.tensor([1 + 2j]).conj()
    tffs.save_checkpoint(tmp_path / "m", [conjugate, conjugate.conj(), conjugate.imag])
    assert [value.item() for value in tffs.load_checkpoint(tmp_path / "m")] == [1 - 2j, 1 + 2j, -2]
    for value in torch.eye(2).to_sparse(), torch.empty(1, device="meta"):
        with pytest.raises(TypeError, match=r"state\['a'\]"):
            tffs.save_checkpoint(tmp_path / "m", {"a": value})


def test_tensors_with_no_address_are_tied_only_to_themselves(tmp_path):
    torch._lazy.ts_backend.init()
    ones, twos = torch.ones(3).to("lazy"), torch.full((3,), 2.0).to("lazy")
    tffs.save_checkpoint(tmp_path / "m", [ones, twos, ones, ones[1:], twos[1:]])
    loaded = tffs.load_checkpoint(tmp_path / "m")
    assert [each.tolist() for each in loaded] == [[1] * 3, [2] * 3, [1] * 3, [1] * 2, [2] * 2]
    assert loaded[0] is loaded[2]


def test_empty_tensors_keep_their_kinds(tmp_path):
    state = [numpy.zeros(0, "f4"), torch.zeros(0), torch.nn.Parameter(torch.zeros(0))]
    for order in state, state[::-1]:
        tffs.save_checkpoint(tmp_path / "m", order)
        assert_same(tffs.load_checkpoint(tmp_path / "m"), order)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distcp_file_is_refused_as_what_it_is(tmp_path):
    dcp.save({"a": torch.ones(3), "b": torch.zeros(50_000), "step": 1}, checkpoint_id=tmp_path)
    with pytest.raises(tffs.UnsupportedError, match=r"torch\.distributed\.checkpoint"):
        tffs.load_tensors(tmp_path / "__0_0.distcp")


class Buffered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = torch.nn.GRU(2, 2)  # It lists its parameters in an attribute too.
        self.register_buffer("mean", torch.ones(2))
        self.register_buffer("mask", torch.ones(3), persistent=False)
        self.table = torch.arange(4)


@pytest.mark.parametrize("pickler", [pickle, dill])
def test_a_whole_module_gives_its_state_dict_and_the_rest_by_name(tmp_path, caplog, pickler):
    module = torch.nn.Sequential(Buffered())
    torch.save(module, tmp_path / "m", pickle_module=pickler)
    assert_same(tffs.load_tensors(tmp_path / "m", framework="torch"), dict(module.state_dict()))
    assert not caplog.messages
    others = {"0.mask": module[0].mask, "0.table": module[0].table}
    assert_same(tffs.load_tensors(tmp_path / "m", keys=others, framework="torch"), others)
    with tffs.open_tensors(tmp_path / "m", framework="torch") as lazy:
        assert list(lazy) == list(module.state_dict()) and "0.mask" in lazy
        assert_same(lazy.get("0.table"), module[0].table)


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_dill_pickled_loads(tmp_path, caplog, protocol):
    state = {"a": contents.MATRIX, "f": contents.MATRIX.T, "e": numpy.zeros(0), "t": torch.ones(2)}
    state |= {"scalar": numpy.float32(2), "set": {1}, "z": 1j}
    torch.save(state, tmp_path / "m", pickle_module=dill, pickle_protocol=protocol)
    assert_same(tffs.load_checkpoint(tmp_path / "m"), state)
    assert list(tffs.load_tensors(tmp_path / "m")) == ["a", "f", "e", "t"]
    assert not caplog.messages


@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_float4_loads_as_torch_has_it(tmp_path, save):
    weight = torch.arange(12, dtype=torch.uint8).reshape(3, 4).view(torch.float4_e2m1fn_x2)
    save({"w": weight}, tmp_path / "m")
    with tffs.open_tensors(tmp_path / "m", framework="torch") as lazy:
        for loaded, expected in [
            (tffs.load_tensors(tmp_path / "m", framework="torch")["w"], weight),
            (tffs.load_checkpoint(tmp_path / "m", framework="torch")["w"], weight),
            (lazy.slice("w")[1:, ::2], weight[1:, ::2]),
        ]:
            assert loaded.dtype == expected.dtype
            assert loaded.view(torch.uint8).equal(expected.view(torch.uint8))


@pytest.mark.parametrize("save", [tffs.save_tensors, tffs.save_checkpoint])
def test_torch_tensors_are_marked_as_its_format(tmp_path, save):
    save(tmp_path / "m", {"w": torch.ones(1)})
    with safetensors.safe_open(tmp_path / "m", "pt") as file:
        assert file.metadata()["format"] == "pt"
