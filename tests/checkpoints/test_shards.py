import json
import threading

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, put_folder
from tffs.plugin import Download

MODEL = {f"layer{i}": MATRIX + i for i in range(3)}
NEWER = {name: -array for name, array in MODEL.items()}
INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    ("folder", "name"),
    [
        ("sharded-safetensors", ""),
        ("sharded-safetensors", "/"),
        ("sharded-safetensors", f"/{INDEX}"),
        ("sharded-safetensors", "/model.safetensors"),
        ("sharded-bin", ""),
    ],
)
def test_a_hugging_face_model_loads_by_any_of_its_names(spy, folder, name):
    for root in put_folder(spy, folder), FIXTURES / folder:
        assert_same(tffs.load_tensors(f"{root}{name}"), MODEL)


def test_shards_are_opened_in_parallel_and_only_if_needed(spy):
    folder = put_folder(spy, "sharded-safetensors")
    tffs.load_tensors(folder, keys=["layer2"])
    assert not any("00001-of" in path for _, path in spy.requests)
    tffs.invalidate()
    both = threading.Barrier(2, timeout=20)
    spy.before = lambda operation, path: "-of-" in path and both.wait()
    assert_same(tffs.load_tensors(folder), MODEL)


@pytest.mark.parametrize("target", ["", "/model.safetensors", f"/{INDEX}"])
def test_saved_shards_follow_the_hugging_face_layout(tmp_path, target):
    tffs.save_tensors(f"{tmp_path}{target}", MODEL, max_shard_size="1KB", metadata={"a": "b"})
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert tffs.listdir(tmp_path) == [first, second, INDEX]
    reference = FIXTURES / "sharded-safetensors"
    assert json.loads((tmp_path / INDEX).read_text()) == json.loads((reference / INDEX).read_text())
    for name in first, second:
        assert_same(
            *(safetensors.numpy.load_file(folder / name) for folder in (tmp_path, reference))
        )
    assert tffs.open_tensors(tmp_path).metadata == {"a": "b"}


@pytest.mark.parametrize("failing", ["00002-of", INDEX])
def test_a_failed_save_leaves_the_old_model_whole(spy, failing):
    tffs.save_tensors(spy.url, MODEL, max_shard_size=1000)

    def deny(operation, path):
        if operation == "write" and failing in path:
            raise PermissionError(13, "Denied", path)

    spy.before = deny
    with pytest.raises(PermissionError):
        tffs.save_tensors(spy.url, NEWER, max_shard_size=1000)
    assert_same(tffs.load_tensors(spy.url), MODEL)


def test_saving_again_removes_only_what_it_replaces(tmp_path):
    tffs.save_tensors(tmp_path / "model.safetensors", MODEL)
    (tmp_path / "config.json").write_text("{}")
    for model, size, shards in (NEWER, 1, 3), (MODEL, 1, 3), (NEWER, "1GB", 1):
        tffs.save_tensors(tmp_path, model, max_shard_size=size)
        assert_same(tffs.load_tensors(tmp_path / "model.safetensors"), model)
        assert len(tffs.listdir(tmp_path)) == shards + 2


def test_a_cached_index_that_was_replaced_is_read_again(spy, make_fs):
    reader, index = make_fs(), f"{spy.url}/{INDEX}"
    tffs.save_tensors(index, MODEL, max_shard_size=1000)
    reader.read_bytes(index)
    tffs.save_tensors(index, NEWER, max_shard_size=1000)
    assert_same(tffs.load_tensors(index, fs=reader), NEWER)


@pytest.mark.parametrize(
    "name",
    ["../a.bin", "x/../../a.bin", "..\\a.bin", "/a.bin", "C:a.bin", "s3://b/a.bin", "a\0.bin"],
)
def test_a_shard_name_cannot_leave_its_folder(spy, name):
    path = spy.put(f"m/{INDEX}", json.dumps({"weight_map": {"w": name}}).encode())
    assert_corrupt(path, "leaves the model's folder")
    assert {requested for _, requested in spy.requests} == {path}


def test_a_wrong_index_is_named(spy):
    shard = spy.put("a.safetensors", safetensors.numpy.save({"x": numpy.ones(1)}))
    for number, (name, cause, blamed) in enumerate(
        [
            ("a.safetensors", "lacks it", shard),
            ("b.safetensors", "b.safetensors', which is missing", None),
            ("secrets.txt", "not that of a tensor file", None),
            (None, "no weight_map", None),
        ]
    ):
        path = spy.put(f"{number}.json", json.dumps({"weight_map": {"w": name}}).encode())
        assert_corrupt(path, cause, blamed)


def test_a_folder_must_mean_one_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no checkpoint"):
        tffs.load_tensors(tmp_path)
    tffs.save_tensors(tmp_path / "a.safetensors", MODEL)
    assert_same(tffs.load_tensors(tmp_path), MODEL)
    tffs.save_tensors(tmp_path / "b.safetensors", MODEL)
    with pytest.raises(IsADirectoryError, match=r"a\.safetensors, b\.safetensors"):
        tffs.load_tensors(tmp_path)


def test_one_shard_without_its_index_is_not_taken_for_the_model(tmp_path):
    tffs.save_tensors(tmp_path / "model-00001-of-00002.safetensors", MODEL)
    with pytest.raises(IsADirectoryError, match="no one checkpoint or index"):
        tffs.load_tensors(tmp_path)


def test_a_shard_that_fails_stops_the_downloads_of_the_others(make_fs, spy):
    fs, began, interrupted = make_fs(memory_cache_size=0), threading.Event(), threading.Event()
    tensors = {name: numpy.zeros(1 << 20, numpy.uint8) for name in "ab"}
    tffs.save_tensors(f"{spy.url}/m", tensors, max_shard_size=1 << 20, fs=fs)

    class Stalled(Download):
        def readinto(self, buffer):
            began.set()
            assert interrupted.wait(30)
            return 0

        def interrupt(self):
            interrupted.set()

    read = fs._core.locate(spy.url).store.plugin.read

    def stall_or_refuse(path, offset, *rest):
        download = read(path, offset, *rest)
        if offset and "00002-of" in path and began.wait(30):
            raise PermissionError(path)
        return Stalled(download.stat, download) if offset else download

    fs._core.locate(spy.url).store.plugin.read = stall_or_refuse
    with pytest.raises(PermissionError):
        tffs.load_tensors(f"{spy.url}/m", fs=fs)
    assert interrupted.is_set()
