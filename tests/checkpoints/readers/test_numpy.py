import io
import struct
import zipfile

import numpy
import pytest

import tffs
from tests.support.checkpoint_contents import MATRIX, NUMPY_ARRAYS
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, fetched, zip_of


def npy_of(array, version=None):
    buffer = io.BytesIO()
    numpy.lib.format.write_array(buffer, array, version)
    return buffer.getvalue()


def npy_with(header, data=b""):
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header.encode() + data


def header_of(descr="'<f8'", shape="(1,)"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"


def with_stated_size(data, size):
    start = data.rindex(b"PK\1\2") + 24
    return data[:start] + struct.pack("<I", size) + data[start + 4 :]


@pytest.mark.parametrize("name", ["stored.npz", "deflated.npz"])
def test_npz_loads_in_native_order(name):
    others = {"big_endian": MATRIX.astype("f8"), "objects": numpy.array([{}])}
    assert_same(tffs.load_tensors(FIXTURES / "numpy" / name), NUMPY_ARRAYS | others)


def test_an_array_of_objects_loads_and_nothing_in_it_runs(spy, tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    data = npy_of(numpy.array({"conv": [MATRIX, MATRIX[0]], "trap": Trap()}))
    loaded = tffs.load_tensors(spy.put("m", data))[""].item()
    assert_same(loaded["conv"], [MATRIX, MATRIX[0]])
    assert "placeholder" in repr(loaded["trap"]) and not (tmp_path / "ran").exists()


def test_npy_is_one_unnamed_array(spy):
    assert_same(tffs.load_tensors(FIXTURES / "numpy/fortran.npy"), {"": MATRIX})
    for version in (2, 0), (3, 0):
        assert_same(tffs.load_tensors(spy.put(f"{version}", npy_of(MATRIX, version))), {"": MATRIX})
    python2 = spy.put("old", npy_with(header_of(shape="(1L, 1L)"), bytes(8)))
    assert_same(tffs.load_tensors(python2), {"": numpy.zeros((1, 1))})


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_one_array_of_an_npz_costs_about_its_bytes(spy, method):
    arrays = {f"a{i}": numpy.random.default_rng(i).random(12_000) for i in range(30)}
    data = zip_of({f"{name}.npy": npy_of(array) for name, array in arrays.items()}, method)
    assert_same(tffs.open_tensors(spy.put("m", data))["a15"], arrays["a15"])
    assert fetched(spy) < 2 * (256 << 10) + 100_000 < len(data) / 4


def test_a_compressed_array_of_many_chunks_loads(spy):
    array = numpy.random.default_rng(0).integers(0, 255, 9 << 20, "u1")
    array[: 3 << 20] = 0
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a.npy", npy_of(array))
    assert_same(tffs.load_tensors(spy.put("m", buffer.getvalue())), {"a": array})


def test_describing_every_array_takes_few_rounds(spy, make_fs):
    data = zip_of({f"{i}.npy": npy_of(numpy.zeros(i)) for i in range(200)})
    lazy = tffs.open_tensors(spy.put("m", data), fs=make_fs(memory_cache_size=0))
    assert [lazy.info(name).shape for name in lazy] == [(i,) for i in range(200)]
    assert len(spy.requests) < 20


NPZ = zip_of({"a.npy": npy_of(MATRIX)})
PADDED = zip_of({"a.npy": npy_of(MATRIX) + bytes(1 << 20)}, zipfile.ZIP_DEFLATED)
DEFLATED = zip_of({"a.npy": npy_of(MATRIX)}, zipfile.ZIP_DEFLATED)
PAIR = zip_of({"a.npy": npy_of(MATRIX), "b.npy": npy_of(MATRIX)})
SECOND_OFFSET = PAIR.rindex(b"PK\1\2") + 42
CRC = DEFLATED.rindex(b"PK\1\2") + 16
DAMAGE = {
    "array is truncated": npy_of(MATRIX)[:-1],
    "needs 8796093022": npy_with(header_of(shape=f"({1 << 40},)")),
    "header is truncated": npy_of(MATRIX)[:30],
    "header claims": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    "not valid: malformed": npy_with(header_of(descr="print(1)")),
    "header is not valid": npy_with("(" * 5000),
    "non-negative": npy_with(header_of(shape="(-1,)")),
    "'a.npy' fails its CRC": NPZ.replace(MATRIX[5].tobytes(), bytes(24)),
    "fails its CRC check": DEFLATED[:CRC] + bytes(4) + DEFLATED[CRC + 4 :],
    "larger than its array": PADDED,
    "inflates past its stated size": with_stated_size(PADDED, len(npy_of(MATRIX))),
    "claims 4000000000 bytes": with_stated_size(DEFLATED, 4_000_000_000),
    "overlaps": PAIR[:SECOND_OFFSET] + bytes(4) + PAIR[SECOND_OFFSET + 4 :],
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damage_is_named(spy, cause):
    assert_corrupt(spy.put("m", DAMAGE[cause]), cause)


def test_gigabytes_of_nothing_are_a_bomb(spy):
    data = with_stated_size(zip_of({"a.npy": bytes(3 << 20)}), 3 << 30)
    method = data.rindex(b"PK\1\2") + 10
    assert_corrupt(spy.put("m", data[:method] + b"\x08" + data[method + 1 :]), "A zip bomb")


def test_a_directory_over_the_limit_is_not_read(monkeypatch):
    monkeypatch.setattr("tffs.checkpoints.formats.zips.MAX_DIRECTORY", 100)
    assert_corrupt(FIXTURES / "numpy/stored.npz", r"directory claims \d+ bytes, over the limit")


def test_a_large_local_member_is_checked_too(tmp_path):
    path, array = tmp_path / "a.npz", numpy.arange(600_000)
    numpy.savez(path, a=array)
    assert_same(tffs.load_tensors(path), {"a": array})
    path.write_bytes(path.read_bytes().replace(array[-2:].tobytes(), bytes(16)))
    assert_corrupt(path, "fails its CRC")
