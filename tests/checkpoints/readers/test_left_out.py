"""A load gives every tensor that a file holds, or raises. What is no weight does not stop it."""

import io
import json
import pickle
import random
import shutil
from collections import OrderedDict

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_builders import call, pickled, tensor, torch_file
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, zip_of

FOUR = tensor((4,), (1,))
ZIP, LEGACY = ((FIXTURES / "torch" / name).read_bytes() for name in ("state.pt", "legacy.pt"))
READERS = [
    tffs.load_tensors,
    tffs.open_tensors,
    lambda path: tffs.load_checkpoint(path, framework="numpy"),
]


def saved_by(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def dictionary(**opcodes):
    return b"}(" + b"".join(pickled(key) + value for key, value in opcodes.items()) + b"u"


@pytest.fixture
def files(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "files")


# For each format that tolerates spare bytes: what is loaded, and the file that gets them.
TOLERANT = [
    ("torch/state.pt", "torch/state.pt"),
    ("torch/legacy.pt", "torch/legacy.pt"),
    ("numpy/fortran.npy", "numpy/fortran.npy"),
    ("numpy/stored.npz", "numpy/stored.npz"),
    ("numpy/deflated.npz", "numpy/deflated.npz"),
    ("sharded-bin", "sharded-bin/pytorch_model-00002-of-00002.bin"),
    ("tf-saved-model", "tf-saved-model/variables/variables.data-00000-of-00001"),
    ("tf-sharded/ckpt", "tf-sharded/ckpt.data-00001-of-00003"),
]


@pytest.mark.parametrize(("path", "file"), TOLERANT)
def test_trailing_bytes_that_are_no_tensor_stop_no_load(files, caplog, path, file):
    expected = tffs.load_tensors(files / path)
    with open(files / file, "ab") as end:
        end.write(b"seven b")
    assert_same(tffs.load_tensors(files / path), expected)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("sharded-safetensors/model-00001-of-00002.safetensors", "bytes after its last"),
        ("sharded-bin/pytorch_model.bin.index.json", "Extra data"),
        ("tf/plain.index", "not a TensorFlow index"),
    ],
)
def test_trailing_bytes_are_an_error_where_the_format_forbids_them(files, file, cause):
    with open(files / file, "ab") as end:
        end.write(b"seven b")
    assert_corrupt(files / file, cause)


@pytest.mark.parametrize(
    "parts", [(ZIP, ZIP), (LEGACY, LEGACY), (ZIP, LEGACY), (LEGACY, ZIP)], ids=len
)
def test_two_torch_saves_in_one_file_are_refused(spy, parts):
    path = spy.put("m", b"".join(parts))
    for read in READERS:
        with pytest.raises(tffs.UnsupportedError, match=r"several torch.save files.*\.distcp"):
            read(path)


NPY, NPZ = saved_by(numpy.save, MATRIX), saved_by(numpy.savez, a=MATRIX)
STORAGE = FOUR[FOUR.index(b"((") + 1 : FOUR.index(b"tQ") + 2]
ATTRIBUTES = OrderedDict(a=MATRIX)
ATTRIBUTES.mean = numpy.ones(7)
WITH_SCALE = call(
    "torch._utils._rebuild_parameter_with_state",
    *(FOUR, b"\x88", b"N", dictionary(scale=tensor((2,), (1,)), is_shared=b"\x88")),
)
WRAPPER = call(
    "torch._tensor._rebuild_from_type_v2",
    *(b"ctorch._utils\n_rebuild_wrapper_subclass\n", b"cao\nInt8\n", b"cao\nInt8\n\x85"),
    dictionary(codes=FOUR, signed=b"\x88"),
)
SHAPES = {
    "other members": (zip_of({"a.npy": NPY, "notes.txt": b"hi"}), {"a": MATRIX.shape}),
    "unused member": (torch_file(FOUR, **{"data/1": bytes(4)}), {"": (4,)}),
    "unknown class": (torch_file(dictionary(w=call("m.Box", FOUR))), {"w.0": (4,)}),
    "bare storage": (torch_file(dictionary(s=STORAGE)), {"s": (4,)}),
    "attribute": (torch_file(dictionary(w=WITH_SCALE)), {"w": (4,), "w.scale": (2,)}),
    "wrapper": (torch_file(dictionary(w=WRAPPER)), {"w.codes": (4,)}),
    "set": (torch_file(dictionary(s=call("builtins.set", b"(" + FOUR + b"l"))), {"s.?": (4,)}),
    "key": (torch_file(dictionary(k=b"}" + FOUR + b"Ns")), {"k.?": (4,)}),
    "no key": (zip_of({"m/data.pkl": pickle.dumps(ATTRIBUTES, 2)}), {"a": (20, 6), "?": (7,)}),
}


@pytest.mark.parametrize(("data", "shapes"), SHAPES.values(), ids=SHAPES)
def test_every_tensor_gets_a_flat_name(spy, caplog, data, shapes):
    loaded = tffs.load_tensors(spy.put("m", data))
    assert {name: array.shape for name, array in loaded.items()} == shapes
    assert not caplog.messages


def test_a_state_keeps_the_tensors_inside_other_values(spy):
    path = spy.put("m", torch_file(dictionary(a=WITH_SCALE, b=WRAPPER, c=STORAGE)))
    state, zeros = tffs.load_checkpoint(path, framework="numpy"), numpy.zeros(4, "f4")
    assert_same(state["a"].args, zeros)
    assert_same(state["a"].state, {"scale": zeros[:2], "is_shared": True})
    assert_same(state["b"], {"__class__": "ao.Int8", "codes": zeros, "signed": True})
    assert_same(state["c"], zeros)
    into = {"a": numpy.ones(4, "f4")}
    assert tffs.load_checkpoint(path, keys=["a"], into=into)["a"] is into["a"]
    assert_same(into["a"], zeros)
    with pytest.raises(tffs.UnsupportedError, match=r"No key leads.*load_tensors"):
        tffs.load_checkpoint(spy.put("lost", SHAPES["no key"][0]))


def test_an_unknown_class_keeps_the_state_that_a_function_would_set(spy):
    class Box:
        def __reduce__(self):
            return random.Random, (), {"w": MATRIX}, None, None, print

    path = spy.put("m", zip_of({"m/data.pkl": pickle.dumps({"box": Box()}, 2)}))
    assert_same(tffs.load_checkpoint(path)["box"].elements, [{"w": MATRIX}])


@pytest.mark.parametrize("data", [NPY + NPY, NPZ + NPZ], ids=["npy", "npz"])
def test_two_numpy_saves_in_one_file_are_refused(spy, data):
    with pytest.raises(tffs.UnsupportedError, match="repeated saves"):
        tffs.load_tensors(spy.put("m", data))


UNDECODABLE = {
    "sparse.*to_dense": call("torch._utils._rebuild_sparse_tensor", b"N", b"(" + FOUR + b"t"),
    "quantized.*dequantize": call("torch._utils._rebuild_qtensor", STORAGE, b"K\0", pickled((4,))),
    "meta": call("torch._utils._rebuild_meta_tensor_no_storage", b"N", pickled((2,))),
    "_v9.*torch.load": call("torch._utils._rebuild_tensor_v9", STORAGE.replace(b"0", b"1")),
    "masked": pickle.dumps(numpy.ma.array([1]), 2)[2:-1],
}


@pytest.mark.parametrize("cause", UNDECODABLE)
def test_a_weight_that_cannot_be_decoded_is_an_error_unless_it_is_left_out(spy, tmp_path, cause):
    data = torch_file(dictionary(good=FOUR, bad=UNDECODABLE[cause]), **{"data/1": bytes(16)})
    path = spy.put("m", data)
    for load in tffs.load_tensors, tffs.load_checkpoint:
        with pytest.raises(tffs.UnsupportedError, match=f"'bad': .*{cause}.*keys=") as raised:
            load(path)
        assert raised.value.filename == path
        assert list(load(path, keys=["good"], framework="numpy")) == ["good"]
    with pytest.raises(tffs.UnsupportedError, match=r"'bad'.*--exclude"):
        tffs.save_tensors(tmp_path / "out", tffs.open_tensors(path))
    assert not (tmp_path / "out").exists()


def test_tensorflows_iterators_and_text_stop_no_load_or_conversion(tmp_path, caplog):
    name = "w/.ATTRIBUTES/VARIABLE_VALUE"
    assert_same(tffs.load_checkpoint(FIXTURES / "tf-run")[name], MATRIX + 1)
    tffs.save_tensors(tmp_path / "out", tffs.open_tensors(FIXTURES / "tf-run"))
    assert_same(tffs.load_tensors(tmp_path / "out")[name], MATRIX + 1)
    assert not caplog.messages


def test_tensors_that_the_index_omits_are_given(spy):
    contents = {1: "xy", 2: "z", 3: "vx"}
    for number, names in contents.items():
        data = safetensors.numpy.save(dict.fromkeys(names, MATRIX + number))
        spy.put(f"m-0000{number}-of-00003.safetensors", data)
    named = {"x": "m-00001-of-00003.safetensors", "v": "m-00003-of-00003.safetensors"}
    index = spy.put("m.json", json.dumps({"weight_map": named}).encode())
    expected = {"x": MATRIX + 1, "y": MATRIX + 1, "z": MATRIX + 2, "v": MATRIX + 3}
    for read in READERS:
        assert_same(dict(read(index)), expected)
    assert_same(tffs.load_tensors(index, keys=["z"]), {"z": MATRIX + 2})
    spy.put("m-00002-of-00003.safetensors", safetensors.numpy.save({"y": MATRIX}))
    with pytest.raises(tffs.UnsupportedError, match="'y': several shards"):
        tffs.load_tensors(index)
    spy.delete("m-00002-of-00003.safetensors")
    assert tffs.load_tensors(index).keys() == {"x", "y", "v"}


def test_a_tensor_that_the_saved_state_omits_is_an_error(spy):
    tree = json.dumps({"version": 1, "state": {"tensor": "x", "as": "numpy"}, "aliases": {}})
    path = spy.put("m", safetensors.numpy.save({"x": MATRIX, "y": MATRIX}, {"tffs.state": tree}))
    with pytest.raises(tffs.UnsupportedError, match=r"no place for 'y'.*load_tensors"):
        tffs.load_checkpoint(path)
    assert tffs.load_tensors(path).keys() == {"x", "y"}


def hugging_face_part(offset):
    info = json.dumps({"w": {"saved_offsets": [offset, 0]}})
    return safetensors.numpy.save({"w": MATRIX}, {"DCP_SHARDING_INFO": info})


def test_one_ranks_file_does_not_pass_for_the_whole(spy):
    name = "model-00001-of-00001.safetensors"
    parts = [spy.put(f"m/shard-0000{n + 1}-{name}", hugging_face_part(20 * n)) for n in (0, 1)]
    for path in *parts, f"{spy.url}/m", spy.put("renamed", hugging_face_part(20)):
        with pytest.raises(tffs.UnsupportedError, match=r"one rank's.*consolidate"):
            tffs.load_tensors(path)
    assert_same(tffs.load_tensors(spy.put(name, hugging_face_part(0))), {"w": MATRIX})
    ours = next(FIXTURES.glob("tffs-ranks-v1/*/rank-00001.safetensors"))
    for path in ours, spy.put("__1_0.distcp", torch_file(FOUR)):
        with pytest.raises(tffs.UnsupportedError, match="one rank's file"):
            tffs.load_tensors(path)


def test_converting_a_file_with_nothing_to_save_keeps_the_model(spy, tmp_path):
    tffs.save_tensors(tmp_path / "model.safetensors", {"w": MATRIX})
    lazy = tffs.open_tensors(spy.put("m", torch_file(pickled({"epoch": 3}))))
    for size in None, "1GB":
        with pytest.raises(tffs.UnsupportedError, match="no tensor that can be saved"):
            tffs.save_tensors(tmp_path / "model.safetensors", lazy, max_shard_size=size)
    assert_same(tffs.load_tensors(tmp_path), {"w": MATRIX})


ESCAPE = "\x1b[2J"
NAMED_DTYPE = FOUR.replace(b"_v2", b"_v3")[:-2] + f"\x89Nctorch\n{ESCAPE}\ntR".encode("latin-1")
TEXT_WITH_ESCAPES = {
    "torch dtype": torch_file(dictionary(**{ESCAPE: NAMED_DTYPE})),
    "torch storage": torch_file(FOUR.replace(b"Float", ESCAPE.encode())),
    "torch class": torch_file(dictionary(a=call(f"m.{ESCAPE}"))),
    "npz member": zip_of({f"{ESCAPE}.npy": NPY + b"more"}),
    "npy dtype": NPY.replace(b"'<f4', ", f"'{ESCAPE}',".encode()),
    "safetensors name": safetensors.numpy.save({ESCAPE: MATRIX}).replace(b"F32", b"F33"),
    "shard name": json.dumps({"weight_map": {"w": ESCAPE}}).encode(),
    "checkpoint file": f'model_checkpoint_path: "{ESCAPE}"'.encode(),
    "unknown format": ESCAPE.encode() * 9,
}


@pytest.mark.parametrize("place", TEXT_WITH_ESCAPES)
def test_a_files_text_is_escaped_in_every_message(spy, caplog, place):
    path, shown = spy.put("m", TEXT_WITH_ESCAPES[place]), []
    try:
        shown.append(repr(tffs.load_checkpoint(path, framework="numpy")))
        tffs.load_tensors(path)
        lazy = tffs.open_tensors(path)
        shown += [f"{lazy.info(name).dtype} {lazy.info(name).problem}" for name in lazy]
        dict(lazy)
    except OSError as error:
        shown.append(str(error))
    text = " ".join(shown + caplog.messages)
    assert "[2J" in text and "\x1b" not in text
