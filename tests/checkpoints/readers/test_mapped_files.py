"""`load_tensors(mmap=True)`."""

import json
import os
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.ranks import on_ranks
from tests.support.tensors import FIXTURES, assert_same, put_folder, random_array

TENSORS = {"w": random_array("float32", (64, 64)), "none": numpy.zeros((0, 3)), "b": numpy.ones(3)}


@pytest.fixture
def fs(make_fs, tmp_path):
    return make_fs(disk_cache_dir=tmp_path / "cache")


def mapped_files():
    rows = map(str.split, Path("/proc/self/maps").read_text().splitlines())
    return {range(*(int(edge, 16) for edge in row[0].split("-"))): int(row[4]) for row in rows}


def file_under(array, files=None):
    """The inode that the kernel has mapped where the array is, or 0."""
    address = array.ctypes.data
    return next(inode for span, inode in (files or mapped_files()).items() if address in span)


def test_arrays_lie_in_the_cached_copy_and_a_write_changes_only_the_array(fs, spy):
    path = spy.put("m/model.safetensors", data := safetensors.numpy.save(TENSORS))
    local = Path(fs.cached_path(f"{spy.url}/m"), "model.safetensors")
    spy.reads.clear()
    loaded = tffs.load_tensors(path, mmap=True, fs=fs)
    assert_same(loaded, TENSORS)
    assert spy.reads == [] and file_under(loaded["w"]) == local.stat().st_ino
    loaded["w"][...] = 0
    assert_same(tffs.load_tensors(path, mmap=True, fs=fs), TENSORS)
    assert local.read_bytes() == data


def test_a_local_file_is_mapped_in_place_even_if_its_tensors_are_not_aligned(tmp_path):
    entry = {"dtype": "F32", "shape": [64, 64], "data_offsets": [0, 16384]}
    header = json.dumps({"w": entry}).encode().ljust(101)
    path = tmp_path / "old.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + TENSORS["w"].tobytes())
    loaded = tffs.load_tensors(path, mmap=True)["w"]
    assert_same(loaded, TENSORS["w"])
    assert file_under(loaded) == path.stat().st_ino


@pytest.mark.parametrize(
    ("name", "is_shared"),
    [
        ("sharded-safetensors", True),
        ("sharded-bin", True),
        ("torch/legacy.pt", None),
        ("torch/module.pt", True),
        ("numpy/fortran.npy", False),
        ("tffs-checksums", True),
        ("tf-run", None),
        ("torch/state.pt", None),
        ("numpy/stored.npz", None),
        ("numpy/deflated.npz", False),
        ("dcp", False),
    ],
)
def test_every_format_gives_what_a_plain_load_does(fs, spy, caplog, name, is_shared):
    """None is for a file of which some tensors are strings, big-endian or conjugated."""
    put_folder(spy, name.partition("/")[0])
    loaded = tffs.load_tensors(f"{spy.url}/{name}", mmap=True, fs=fs)
    assert_same(loaded, tffs.load_tensors(FIXTURES / name))
    files = mapped_files()
    are_mapped = [bool(file_under(array, files)) for array in loaded.values() if array.size]
    assert ("not shared" in caplog.text) == (not all(are_mapped))
    assert all(are_mapped) if is_shared else any(are_mapped) == (is_shared is None)


def test_keys_fetch_only_their_shards_and_progress_adds_up(fs, spy):
    path = put_folder(spy, "sharded-safetensors")
    key, counts = next(iter(tffs.load_tensors(FIXTURES / "sharded-safetensors"))), []
    loaded = tffs.load_tensors(path, keys=[key], mmap=True, progress=counts.append, fs=fs)
    assert list(loaded) == [key] and sum(counts) == loaded[key].nbytes
    assert len(spy.reads) == 2  # The index, and one shard.


def test_shards_that_cannot_fit_or_are_missing_are_refused_before_any_download(
    make_fs, spy, tmp_path
):
    fs = make_fs(disk_cache_dir=tmp_path, disk_cache_size=150_000, stat_ttl=0)
    shards = {name: f"{name}/model.safetensors" for name in "ab"}
    path = spy.put("model.safetensors.index.json", json.dumps({"weight_map": shards}).encode())
    tensors = {name: numpy.full(100_000, ord(name), numpy.uint8) for name in shards}
    for name, cause in ("a", "b/model.safetensors.*missing"), ("b", "No room"):
        spy.put(shards[name], safetensors.numpy.save({name: tensors[name]}))
        with pytest.raises(OSError, match=cause):
            tffs.load_tensors(path, mmap=True, fs=fs)
    assert {read[0] for read in spy.reads} == {path}
    assert_same(tffs.load_tensors(path, mmap=True, fs=make_fs(disk_cache_dir=tmp_path)), tensors)


def test_the_copy_is_held_while_an_array_lives_whatever_release_path_says(fs, spy):
    path = spy.put("f", safetensors.numpy.save(TENSORS))
    row = tffs.load_tensors(path, mmap=True, fs=fs)["w"][0]
    fs.release_path(local := fs.cached_path(path))
    fs._core.disk.clear()
    assert os.path.exists(local)
    del row
    fs._core.disk.clear()
    assert not os.path.exists(local)


def test_a_new_version_leaves_the_old_arrays_as_they_were(fs, spy):
    path = spy.put("f", safetensors.numpy.save({"w": numpy.zeros(9)}))
    old = tffs.load_tensors(path, mmap=True, fs=fs)
    fs.invalidate()
    spy.put("f", safetensors.numpy.save({"w": numpy.ones(9)}))
    fs.stat(path)  # So that the load starts on a version that is gone.
    spy.put("f", safetensors.numpy.save(TENSORS))
    assert_same(tffs.load_tensors(path, mmap=True, fs=fs), TENSORS)
    assert_same(old, {"w": numpy.zeros(9)})


def test_ranks_share_one_download(fs, spy):
    path = spy.put("f", safetensors.numpy.save(TENSORS))
    loaded = on_ranks(2, lambda group: tffs.load_tensors(path, mmap=True, group=group, fs=fs))
    assert file_under(loaded[0]["w"]) == file_under(loaded[1]["w"]) != 0
    assert len(spy.reads) == 1


@pytest.mark.parametrize("offset", [60, -1], ids=["header", "tensor"])
def test_a_damaged_local_copy_is_fetched_again(fs, spy, offset):
    tffs.save_checkpoint(path := f"{spy.url}/f", TENSORS)
    local = Path(fs.cached_path(path))
    data, before = bytearray(local.read_bytes()), local.stat()
    data[offset] ^= 1
    local.chmod(0o644)
    local.write_bytes(data)
    os.utime(local, ns=(before.st_atime_ns, before.st_mtime_ns))
    spy.reads.clear()
    for _ in range(2):
        assert_same(tffs.load_tensors(path, mmap=True, fs=fs), TENSORS)
        assert len(spy.reads) == 1


@pytest.mark.parametrize(("end", "cause"), [(-1, "'w' fails its checksum"), (0, "empty")])
def test_damage_is_found_and_blamed_on_the_stores_file(fs, spy, tmp_path, end, cause):
    tffs.save_checkpoint(tmp_path / "state", {"w": TENSORS["w"]})
    path = spy.put("f", (tmp_path / "state").read_bytes()[:end] + b"\xff" * -end)
    with pytest.raises(tffs.CorruptFileError, match=cause) as raised:
        tffs.load_tensors(path, mmap=True, fs=fs)
    assert raised.value.filename == path
