"""No cache makes a load give old weights, or fail for good."""

import io

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_builders import record, tensor, tf_index, torch_file
from tests.support.tensors import assert_same, put_folder

W = numpy.arange(150_000, dtype="f4")


def saved_state(weight):
    tffs.save_checkpoint("memory://caches/state", {"w": weight})
    return {"m": tffs.read_bytes("memory://caches/state")}


def npz(weight, save=numpy.savez):
    save(buffer := io.BytesIO(), w=weight)
    return {"m": buffer.getvalue()}


def torch_save(weight):
    pickled = b"}X\x01\0\0\0w" + tensor(weight.shape, (1,), count=weight.size) + b"s"
    return {"m": torch_file(pickled, weight.tobytes())}


def tensorflow(weight):
    data = weight.tobytes()
    index = tf_index({b"w": record(weight.shape, 0, len(data), data=data)})
    return {"m.data-00000-of-00001": data, "m.index": index}


def sharded(weight):
    index = b'{"weight_map": {"w": "a.safetensors"}}'
    return {
        "m/a.safetensors": safetensors.numpy.save({"w": weight}),
        "m/model.safetensors.index.json": index,
    }


def deflated_npz(weight):
    return npz(weight, numpy.savez_compressed)


def lazily(path, fs):
    return dict(tffs.open_tensors(path, fs=fs))


def converting(path, fs):
    tffs.save_tensors("memory://caches/out", tffs.open_tensors(path, fs=fs), fs=fs)
    return tffs.load_tensors("memory://caches/out")


LOADS = {
    "tensors": lambda path, fs: tffs.load_tensors(path, fs=fs),
    "mmap": lambda path, fs: tffs.load_tensors(path, mmap=True, fs=fs),
    "into": lambda path, fs: tffs.load_checkpoint(path, into={"w": numpy.zeros_like(W)}, fs=fs),
    "lazy": lazily,
    "convert": converting,
}


def put(spy, files):
    return [spy.put(name, data) for name, data in files.items()]


@pytest.mark.parametrize("has_disk", [False, True])
@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("files", [saved_state, tensorflow, sharded])
def test_a_load_gives_what_another_process_has_just_saved(
    spy, make_fs, tmp_path, monkeypatch, files, load, has_disk
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    fs = make_fs(disk_cache_dir=tmp_path if has_disk else None)
    for weight in W, W + 1:
        paths = put(spy, files(weight))
        assert_same(LOADS[load](f"{spy.url}/m", fs), {"w": weight})
        for path in paths:
            fs.prefetch(path)


def test_asking_the_store_costs_a_cold_load_no_request(spy, make_fs):
    tffs.load_tensors(spy.put("m", safetensors.numpy.save({"w": W[:9]})), fs=make_fs())
    assert len(spy.requests) == 1
    tffs.load_tensors(put_folder(spy, "dcp"), fs=make_fs())
    assert not [path for what, path in spy.requests if what == "stat" and ".distcp" in path]


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("files", [saved_state, npz, deflated_npz, torch_save, tensorflow])
def test_bytes_that_were_damaged_on_their_way_are_fetched_again(
    spy, make_fs, tmp_path, files, load
):
    path = put(spy, contents := files(W))[0]
    offset = len(next(iter(contents.values()))) // 2

    def garble(download):
        asked, start, length = spy.reads[-1]
        if asked != path or not start <= offset < start + length:
            return download
        download.readinto(data := memoryview(bytearray(min(length, download.stat.size - start))))
        data[offset - start] ^= 1
        return tffs.plugin.Download(download.stat, io.BytesIO(data))

    spy.wrap_download = garble
    make_fs(disk_cache_dir=tmp_path, max_connections=1).prefetch(path)
    spy.wrap_download = lambda download: download
    for is_damaged in True, False:
        spy.reads.clear()
        assert_same(LOADS[load](f"{spy.url}/m", make_fs(disk_cache_dir=tmp_path)), {"w": W})
        assert any(read[0] == path for read in spy.reads) == is_damaged
