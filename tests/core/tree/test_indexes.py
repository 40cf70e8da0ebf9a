"""A copy over a checkpoint that fails halfway leaves one checkpoint, or none that loads."""

import contextlib
import errno
import shutil
import tempfile

import fsspec
import numpy
import pytest

import tffs
from tffs.cli import main

INDEX = "model.safetensors.index.json"


def stage(source, url):
    with tffs.staged(url) as local:
        shutil.copytree(source, local, dirs_exist_ok=True)


def command(*arguments):
    if main(arguments):
        raise PermissionError


def put(source, url):
    fsspec.filesystem("tffs", skip_instance_cache=True).put(f"{source}/", url, recursive=True)


COPIERS = {
    "staged": stage,
    "sync": tffs.sync,
    "cp -r": lambda source, url: command("cp", "-r", f"{source}/", url),
    "cp *": lambda source, url: command("cp", f"{source}/*", f"{url}/"),
    "put": put,
}


def refuse(objects, is_refused):
    def before(operation, path):
        if is_refused(operation, path):
            raise PermissionError(errno.EACCES, "Denied", path)

    objects.before = before


def load(objects):
    return tffs.load_tensors(f"{objects.url}/model.safetensors")


def fill(folder, names, data):
    for name in names:
        tffs.write_bytes(f"{folder}/{name}", data)


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for value in 0, 1:
        tensors = {name: numpy.full(100, value) for name in "abc"}
        tffs.save_tensors(tmp_path / str(value), tensors, max_shard_size=900)
    return tmp_path / "0", tmp_path / "1"


@pytest.mark.parametrize("may_delete", [True, False])
@pytest.mark.parametrize("copy", COPIERS.values(), ids=COPIERS)
def test_a_sharded_model_never_loads_as_a_mix(objects, models, copy, may_delete):
    def values():
        tffs.invalidate()  # The command has a FileSystem of its own.
        return {int(tensor[0]) for tensor in load(objects).values()}

    old, new = models
    failing = []
    refuse(
        objects,
        lambda step, path: not may_delete if "delete" in step else any(n in path for n in failing),
    )
    for shard in "-00002-of", "-00003-of":
        copy(old, objects.url)
        assert values() == {0}
        failing.append(shard)
        with pytest.raises(PermissionError):
            copy(new, objects.url)
        failing.clear()
        with contextlib.suppress(OSError):
            assert values() == {0}
        copy(new, objects.url)
        assert values() == {1}


@pytest.mark.parametrize(
    ("index", "files"),
    [
        (".metadata", ["__0_0.distcp", "__1_0.distcp"]),
        ("ckpt.index", ["ckpt.data-00000-of-00002", "ckpt.data-00001-of-00002"]),
        ("a.bin.index.fp16.json", ["a.fp16-00001-of-00002.bin", "a.fp16-00002-of-00002.bin"]),
        ("trainer_state.json", ["model.safetensors", "optimizer.pt"]),
        ("model_index.json", ["unet/model.safetensors", "vae/model.safetensors"]),
    ],
)
@pytest.mark.parametrize("copy", [tffs.sync, COPIERS["cp -r"]])
def test_each_kind_of_index_is_withdrawn_first(objects, tmp_path, copy, index, files):
    for folder, data in (objects.url, b"old"), (tmp_path, b"newer"):
        fill(f"{folder}/step", [index, *files], data)
    refuse(objects, lambda step, path: step == "put" and path.endswith(files[1]))
    with pytest.raises(PermissionError):
        copy(tmp_path, objects.url)
    assert objects.names() == [f"step/{name}" for name in files]


def test_an_index_stays_while_its_files_do(objects, tmp_path):
    old = ["manifest.json", "latest", "1/a.pt", "log.txt", f"1/{INDEX}", "1/m-1.safetensors"]
    fill(objects.url, old, b"old")
    fill(tmp_path, ["manifest.json", "latest", "log.txt", f"1/{INDEX}", "2/a.pt"], b"newer")
    refuse(objects, lambda step, path: step == "put" and path.endswith("a.pt"))
    with pytest.raises(PermissionError):
        tffs.sync(tmp_path, objects.url)
    assert objects.names() == sorted(old) and objects.get("latest") == b"old"


def test_a_configuration_waits_for_its_weights(objects, tmp_path):
    fill(objects.url, ["config.json", "model.safetensors"], b"old")
    fill(tmp_path, ["config.json", "model.safetensors"], b"newer")
    refuse(objects, lambda step, path: step == "put" and path.endswith(".safetensors"))
    with pytest.raises(PermissionError):
        COPIERS["cp *"](tmp_path, objects.url)
    assert objects.get("config.json") == b"old"


def test_an_index_is_not_copied_if_a_shard_has_vanished(objects, models):
    old, new = models
    tffs.sync(old, objects.url)
    shard = next(new.glob("*-00002-*"))
    objects.before = lambda step, _: step == "delete" and shard.unlink()
    with pytest.raises(FileNotFoundError, match=shard.name):
        tffs.sync(new, objects.url)
    assert INDEX not in objects.names()


def test_a_transaction_that_fails_keeps_the_old_index(objects, models):
    old, new = models
    tffs.sync(old, objects.url)
    fs = fsspec.filesystem("tffs", skip_instance_cache=True)
    with pytest.raises(ValueError), fs.transaction:
        fs.put(f"{new}/", objects.url, recursive=True)
        raise ValueError
    assert not any(tensor.any() for tensor in load(objects).values())
