import shutil

import numpy
import pytest

import tffs
from tests.support import checkpoint_contents as contents
from tests.support.checkpoint_builders import message, record, table_around, tf_index, varint
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, put_folder

W = "w/.ATTRIBUTES/VARIABLE_VALUE"
DATA = "plain.data-00000-of-00001"


@pytest.mark.parametrize("name", ["plain", "plain.index", DATA, ""])
def test_dtypes_strings_and_slices_load(spy, name):
    expected = contents.of_dtypes(contents.TF_DTYPES) | {
        "strings": contents.TF_STRINGS,
        "qint8": numpy.array([-1, 2], "int8"),
        "rows": MATRIX,
        "columns": contents.counting("int32", 2, 100),
    }
    assert_same(tffs.load_tensors(f"{put_folder(spy, 'tf')}/{name}", keys=expected), expected)


@pytest.mark.parametrize(
    ("folder", "expected"),
    [("tf-run", MATRIX + 1), ("tf-saved-model", MATRIX), ("tf-sharded", MATRIX)],
)
def test_a_folder_gives_its_latest_checkpoint(spy, folder, expected):
    for path in put_folder(spy, folder), FIXTURES / folder:
        assert_same(tffs.load_tensors(path)[W], expected)


@pytest.mark.parametrize("prefix", [r"/gone/r\303\251n/ckpt-1", r"C:\\run\\ckpt\x2d1", "../ckpt-1"])
def test_a_moved_folder_is_read_where_it_is_now(tmp_path, prefix):
    run = shutil.copytree(FIXTURES / "tf-run", tmp_path / "run")
    (tmp_path / "ckpt-1.index").write_text("outside the folder")
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{prefix}"\n')
    assert_same(tffs.load_tensors(run)[W], MATRIX)
    (run / "ckpt-1.index").unlink()
    assert_corrupt(run, "not in its folder", run / "checkpoint")


def test_what_cannot_be_decoded_is_listed_and_says_why():
    lazy = tffs.open_tensors(FIXTURES / "tf-run")
    [name] = [name for name in lazy if lazy.info(name).dtype == "variant"]
    assert name not in tffs.load_tensors(FIXTURES / "tf-run")
    with pytest.raises(tffs.UnsupportedError, match="only TensorFlow can decode a variant"):
        lazy[name]
    with pytest.raises(tffs.UnsupportedError, match="slices are not in this checkpoint"):
        tffs.load_tensors(FIXTURES / "tf/plain")
    with pytest.raises(tffs.UnsupportedError, match="V1 TensorFlow"):
        tffs.load_tensors(FIXTURES / "tf/v1")


def test_snappy_blocks_and_big_endian_data_load(spy):
    data = MATRIX.astype(">f4").tobytes()
    records = {b"w": record(MATRIX.shape, 0, len(data), data=data)}
    spy.put("plain.index", tf_index(records, header=message(f1=1, f2=1), snappy=True))
    spy.put(DATA, data)
    assert_same(tffs.load_tensors(f"{spy.url}/plain"), {"w": MATRIX})


@pytest.mark.parametrize("name", ["strings", "rows", "columns", "float64"])
def test_a_flipped_bit_fails_the_crc(spy, name):
    prefix = f"{put_folder(spy, 'tf')}/plain"
    value = tffs.open_tensors(prefix)[name]
    pattern = b"x" * 200 if name == "strings" else value[-1, -3:].tobytes()
    data = (FIXTURES / "tf" / DATA).read_bytes()
    shard = spy.put(f"tf/{DATA}", data.replace(pattern, pattern[:-1] + bytes([pattern[-1] ^ 1])))
    with pytest.raises(tffs.CorruptFileError, match=f"'{name}' fails its CRC") as caught:
        tffs.load_tensors(prefix, keys=[name])
    assert caught.value.filename == shard


def test_a_large_local_tensor_is_checked_too(tmp_path):
    array = contents.counting("float32", (1 << 20) + 5)  # In several steps, the last short.
    index = tf_index({b"w": record(array.shape, 0, array.nbytes, data=array.tobytes())})
    (tmp_path / "plain.index").write_bytes(index)
    array.tofile(tmp_path / DATA)
    assert_same(tffs.load_tensors(tmp_path / "plain"), {"w": array})
    (array + 1).tofile(tmp_path / DATA)
    assert_corrupt(tmp_path / "plain", "fails its CRC", tmp_path / DATA)


def test_a_short_or_missing_shard_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "tf", tmp_path / "tf")
    (folder / DATA).write_bytes(bytes(100))
    assert_corrupt(folder / "plain", "shard is truncated", folder / DATA)
    (folder / DATA).unlink()
    assert_corrupt(folder / "plain", f"{DATA}', which is missing", folder / "plain.index")


def sliced(*extents):
    slices = [message(f1=message(f1=start, f2=length)) for start, length in extents]
    parts = {
        b"\0w\0\1\1\1" + bytes([128 + start, 128 + length]): record([length], 16 * i, 4 * length)
        for i, (start, length) in enumerate(extents)
    }
    return tf_index({b"w": record([4], 0, 0, f7=slices), **parts})


INDEX = (FIXTURES / "tf/plain.index").read_bytes()
DAMAGE = {
    "index is truncated": INDEX[:-9],
    "fails its CRC": INDEX.replace(b"rows", b"cows"),
    "'b' overlaps": tf_index({b"a": record([2], 0, 8), b"b": record([2], 4, 8)}),
    "do not fit float32": tf_index({b"a": record([1 << 40], 0, 8)}),
    "do not fit string": tf_index({b"a": record([1 << 40], 0, 8, dtype=7)}),
    "number 5, of 1": tf_index({b"a": record([2], 0, 8, f3=5)}),
    "Slices of tensor 'w' overlap": sliced((0, 2), (1, 2)),
    "slice lies outside": sliced((0, 2), (3, 2)),
    "Snappy block claims": table_around(varint(1 << 31) + b"abc", compression=1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_index_is_named(spy, cause):
    spy.put(DATA, bytes(64))
    assert_corrupt(f"{spy.url}/plain", cause, spy.put("plain.index", DAMAGE[cause]))
