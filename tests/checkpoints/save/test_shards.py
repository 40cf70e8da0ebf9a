import itertools
import json
import os
import signal
import threading

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.checkpoint_contents import MATRIX
from tests.support.object_store import objects
from tests.support.places import local, memory, place, s3
from tests.support.programs import output_of
from tests.support.tensors import FIXTURES, assert_corrupt, assert_same, put_folder
from tffs.core import components_of
from tffs.plugin import Download

__all__ = ["local", "memory", "objects", "place", "s3"]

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


@pytest.mark.parametrize("name", ["unet.safetensors", "model.safetensors", "unet.fp16.safetensors"])
def test_a_whole_save_replaces_a_sharded_one(place, name):
    place.fill({"d/config.json": b"{}"})
    tffs.save_tensors(place / f"d/{name}", MODEL, max_shard_size=1, fs=place.fs)
    tffs.save_tensors(place / f"d/{name}", NEWER, fs=place.fs)
    assert_same(tffs.load_tensors(place / "d", fs=place.fs), NEWER)
    assert place.fs.listdir(place / "d") == ["config.json", name]


@pytest.mark.parametrize("size", [None, 1000])
def test_a_save_keeps_other_formats_and_the_files_that_an_old_index_borrowed(tmp_path, size):
    others = ["base.safetensors", "pytorch_model.bin"]
    for name in *others, (shard := "model-00001-of-00001.safetensors"):
        (tmp_path / name).touch()
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": others[0], "b": shard}}))
    tffs.save_tensors(tmp_path / "model.safetensors", MODEL, max_shard_size=size)
    assert {*others} <= {*os.listdir(tmp_path)} and not (tmp_path / shard).exists()


def test_a_whole_file_wins_over_an_index_left_beside_it(tmp_path):
    tffs.save_tensors(tmp_path / "unet.safetensors", MODEL, max_shard_size=1)
    safetensors.numpy.save_file(NEWER, tmp_path / "unet.safetensors")
    assert_same(tffs.load_tensors(tmp_path), NEWER)


def test_a_whole_save_keeps_an_index_that_names_it(tmp_path):
    index = {"weight_map": dict.fromkeys(MODEL, "model.safetensors")}
    (tmp_path / INDEX).write_text(json.dumps(index))
    tffs.save_tensors(tmp_path / "model.safetensors", MODEL)
    assert_same(tffs.load_tensors(tmp_path / INDEX), MODEL)


def test_a_name_is_a_folder_or_a_file_on_every_store(place):
    folder, file, fs = place / "folder", place / "file", place.fs
    tffs.save_tensors(folder, MODEL, max_shard_size=1000, fs=fs)
    tffs.save_tensors(file, MODEL, fs=fs)
    before = place.files()
    for save in tffs.save_tensors, tffs.save_checkpoint:
        with pytest.raises(IsADirectoryError):
            save(folder, NEWER, fs=fs)
    with pytest.raises(NotADirectoryError):
        tffs.save_tensors(file, NEWER, max_shard_size=1000, fs=fs)
    assert place.files() == before


@pytest.mark.parametrize("has_old_model", [False, True])
@pytest.mark.parametrize("sizes", [(1000, 1000), (1000, None), (None, 1000)])
def test_a_save_in_the_middle_of_another_leaves_one_whole_model(objects, has_old_model, sizes):
    for moment in itertools.count():
        path, turns = f"{objects.url}/{moment}/model.safetensors", itertools.count()
        if has_old_model:
            tffs.save_tensors(path, {"old": MATRIX}, max_shard_size=1000)

        def save_too(operation, _, path=path, turns=turns, moment=moment):
            if next(turns) == moment:
                tffs.save_tensors(path, NEWER, max_shard_size=sizes[1])

        objects.before = save_too
        tffs.save_tensors(path, MODEL, max_shard_size=sizes[0])
        objects.before = lambda operation, path: None
        loaded = tffs.load_tensors(path)
        assert_same(loaded, MODEL if loaded["layer1"].min() > 0 else NEWER)
        if next(turns) <= moment:
            break
    assert moment >= 2


def test_a_save_needs_no_right_to_list(objects):
    def forbid_what_is_missing(operation, path):
        if "list" in operation or (operation in ("stat", "read") and path not in objects.objects):
            raise PermissionError(13, "Denied", path)

    objects.before = forbid_what_is_missing
    tffs.save_tensors(f"{objects.url}/model.safetensors", NEWER)
    for model in NEWER, MODEL:
        tffs.save_tensors(objects.url, model, max_shard_size=1000)
        assert_same(tffs.load_tensors(f"{objects.url}/{INDEX}"), model)
        assert len(objects.names()) == 3
    tffs.CheckpointManager(f"{objects.url}/run").save(1, None)
    assert "run/step-1.tffs.json" in objects.names()


@pytest.mark.parametrize(
    ("source", "index", "whole"),
    [
        ("sharded-safetensors", "model.safetensors.index.fp16.json", "model.fp16.safetensors"),
        ("sharded-bin", "pytorch_model.bin.index.fp16.json", "pytorch_model.fp16.bin"),
    ],
)
def test_a_variant_loads_by_its_folder_and_its_name(spy, source, index, whole):
    for file in (FIXTURES / source).iterdir():
        name = index if file.suffix == ".json" else file.name.replace("-0", ".fp16-0", 1)
        data = file.read_bytes()
        spy.put(name, data.replace(b"model-0", b"model.fp16-0") if name == index else data)
    for name in "", index, whole:
        assert_same(tffs.load_tensors(f"{spy.url}/{name}"), MODEL)
    spy.put(other := "unet" + os.path.splitext(whole)[1], safetensors.numpy.save(NEWER))
    with pytest.raises(IsADirectoryError, match=f"{other}, {whole}"):
        tffs.load_tensors(spy.url)


@pytest.mark.parametrize("size", [None, 1, 1000])
def test_a_save_replaces_a_variant_that_hugging_face_sharded(tmp_path, size):
    whole = tmp_path / "model.fp16.safetensors"
    tffs.save_tensors(whole, MODEL, max_shard_size=1000)
    os.rename(f"{whole}.index.json", tmp_path / "model.safetensors.index.fp16.json")
    tffs.save_tensors(whole, NEWER, max_shard_size=size)
    assert_same(tffs.load_tensors(tmp_path), NEWER)
    assert len(os.listdir(tmp_path)) == {None: 1, 1: 4, 1000: 3}[size]


def test_there_can_be_more_local_shards_than_descriptors(tmp_path):
    model = {f"t{i}": numpy.full(3, i) for i in range(300)}
    for name, array in model.items():
        safetensors.numpy.save_file({name: array}, tmp_path / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in model}}
    (tmp_path / INDEX).write_text(json.dumps(index))

    source = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        lazy = tffs.open_tensors(path)
        for tensors in lazy, tffs.load_tensors(path):
            print([int(array.sum()) for array in tensors.values()] == list(range(0, 900, 3)))
        os.replace(f"{path}/t299.safetensors", f"{path}/t298.safetensors")
        for name in "t298", "t299":
            try:
                lazy[name]
            except tffs.FileChangedError:
                print("changed")
    """
    assert output_of(source, tmp_path).split() == ["True", "True", "changed", "changed"]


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


def test_ctrl_c_stops_the_downloads_of_every_shard(spy):
    tensors = {name: numpy.zeros(1 << 20, numpy.uint8) for name in "abc"}
    tffs.save_tensors(spy.url, tensors, max_shard_size=1 << 20)
    stalled = []

    class Stalled(Download):
        def readinto(self, buffer):
            self.stopped, self.thread = threading.Event(), threading.current_thread()
            stalled.append(self)
            if stalled[2:] == [self]:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            self.stopped.wait(30)
            return 0

        def interrupt(self):
            self.stopped.set()

    plugin = components_of(None).locate(spy.url).store.plugin
    read = plugin.read

    def stall(path, offset, *rest):
        download = read(path, offset, *rest)
        return Stalled(download.stat, download) if offset else download

    plugin.read = stall
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tffs.load_tensors(spy.url)
    finally:
        signal.signal(signal.SIGINT, handler)
    in_pool = [download for download in stalled if download.thread is not threading.main_thread()]
    assert len(in_pool) >= 2 and all(download.stopped.is_set() for download in in_pool)
