"""A load gives all that a file holds, or says what it does not give."""

import io
import json
import pickle
import shutil
from collections import OrderedDict

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_builders import call, pickled, tensor, torch_file
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, members_of, zip_of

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


def warnings_of(read, path, caplog):
    caplog.clear()
    read(path)
    return caplog.messages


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
def test_trailing_bytes_are_counted_in_a_warning(files, caplog, path, file):
    expected = tffs.load_tensors(files / path)
    before = [warnings_of(read, files / path, caplog) for read in READERS]
    assert all("'objects'" in line for lines in before for line in lines)
    with open(files / file, "ab") as end:
        end.write(b"seven b")
    assert_same(tffs.load_tensors(files / path), expected)
    for read, usual in zip(READERS, before, strict=True):
        [warning] = set(warnings_of(read, files / path, caplog)) - set(usual)
        assert warning.startswith(f"Left out 7 bytes of {files / file}")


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
MORE_THAN_LOADS = {
    f"{len(NPY)} bytes": NPY + NPY,
    f"{len(NPZ)} bytes": NPZ + NPZ,
    "'notes.txt'": zip_of({"a.npy": NPY, "notes.txt": b"hi", "__MACOSX/._a.npy": b""}),
    "'m/data/1'": torch_file(FOUR, **{"data/1": bytes(4)}),
    "'other/data.pkl'": zip_of(
        members_of(io.BytesIO(torch_file(FOUR))) | {"other/data.pkl": b"N."}
    ),
    "4 bytes": torch_file(FOUR, bytes(20)),
    "2 bytes": torch_file(FOUR + b".N"),
    "'data/0'": torch_file(dictionary(w=call("torch._utils._rebuild_tensor_v9", STORAGE))),
    "a float64 tensor of shape [7]": zip_of({"m/data.pkl": pickle.dumps(ATTRIBUTES, 2)}),
    "'w.scale'": torch_file(
        dictionary(
            w=call(
                "torch._utils._rebuild_parameter_with_state",
                *(FOUR, b"\x88", b"N", dictionary(scale=tensor((2,), (1,)))),
            )
        )
    ),
}


@pytest.mark.parametrize("what", MORE_THAN_LOADS)
def test_whatever_else_a_file_holds_is_named(spy, caplog, what):
    path = spy.put("m", MORE_THAN_LOADS[what])
    for read in READERS:
        [warning] = warnings_of(read, path, caplog)
        assert warning.startswith(f"Left out {what} of {path}: ")


def test_tensors_in_sets_and_keys_are_named_and_load_if_asked_for(spy, caplog):
    in_key = b"}" + tensor((2,), (1,)) + b"Ns"
    path = spy.put(
        "m", torch_file(dictionary(s=call("builtins.set", b"(" + FOUR + b"l"), k=in_key))
    )
    assert tffs.load_tensors(path) == {}
    assert caplog.messages[0].startswith("Left out 's.?', 'k.?' of")
    assert tffs.load_tensors(path, keys=["k.?"])["k.?"].shape == (2,)


def test_each_undecodable_tensor_has_one_warning(spy, caplog):
    path = FIXTURES / "torch/unusual.pt"
    masked = spy.put("m", zip_of({"m/data.pkl": pickle.dumps({"m": numpy.ma.array([1])}, 2)}))
    for read in READERS[0], READERS[2]:
        names = [line.split("'")[1] for line in warnings_of(read, path, caplog)]
        assert names == ["sparse", "quantized", "meta", "objects"]
        assert "masked arrays" in warnings_of(read, masked, caplog)[0]


def test_a_tensor_that_the_index_omits_is_named(spy, caplog):
    shard = spy.put("a.safetensors", safetensors.numpy.save({"x": MATRIX, "y": MATRIX}))
    index = spy.put("m.json", json.dumps({"weight_map": {"x": "a.safetensors"}}).encode())
    for read in READERS:
        [warning] = warnings_of(read, index, caplog)
        assert warning.startswith(f"Left out 'y' of {shard}")
    assert not warnings_of(lambda path: tffs.load_tensors(path, keys=["x"]), index, caplog)


def test_a_tensor_that_the_saved_state_omits_is_named(spy, caplog):
    tree = json.dumps({"version": 1, "state": {"tensor": "x", "as": "numpy"}, "aliases": {}})
    path = spy.put("m", safetensors.numpy.save({"x": MATRIX, "y": MATRIX}, {"tffs.state": tree}))
    assert_same(tffs.load_checkpoint(path), MATRIX)
    assert caplog.messages[0].startswith("Left out 'y' of")


@pytest.mark.parametrize(
    "source",
    [
        call("torch._utils._rebuild_meta_tensor_no_storage", b"N", pickled((2,))),
        pickled({"epoch": 3}),
    ],
)
def test_converting_a_file_with_nothing_to_save_keeps_the_model(spy, tmp_path, source):
    tffs.save_tensors(tmp_path / "model.safetensors", {"w": MATRIX})
    lazy = tffs.open_tensors(spy.put("m", torch_file(source)))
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
    "npz member": zip_of({"a.npy": NPY, ESCAPE: b""}),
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
