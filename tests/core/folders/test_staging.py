"""`staged`."""

import errno
import json
import os
import signal
import tempfile
from pathlib import Path

import pytest

from tests.support.waiting import Child
from tffs.cache import machine
from tffs.errors import FileChangedError

INDEX = "model.safetensors.index.json"
ONE, TWO = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"
SHARDED = {INDEX: [ONE, TWO], ONE: b"", TWO: b""}
WHOLE = {"model.safetensors": b""}
BIN_INDEX, BIN_SHARD = "pytorch_model.bin.index.json", "pytorch_model-00001-of-00001.bin"
BYSTANDERS = [
    "README.md",
    "adapter_model.safetensors",
    "model.fp16.safetensors",
    "model.fp16-00001-of-00001.safetensors",
    "model-00001-of-00001.fp16.safetensors",
    "model.safetensors.index.fp16.json",
    "model-20240101-00001-of-00002.safetensors",
    "model.bin",
    "model.onnx",
    "optimizer.pt",
    "training_args.bin",
    "tf_model.h5",
    "vae/model.safetensors",
    f"checkpoint-5/{ONE}",
]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def as_bytes(data):
    """A list stands for an index that names those shards."""
    if isinstance(data, list):
        return json.dumps({"weight_map": dict(enumerate(data))}).encode()
    return data


def save(fs, path, files):
    with fs.staged(path) as local:
        assert os.listdir(local) == []
        for name, data in files.items():
            (file := Path(local, name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(as_bytes(data))
    return local


def test_a_clean_exit_merges_the_folder_and_removes_it(make_fs, objects, tmp_path):
    objects.put("kept", b"kept")
    objects.put("a", b"old")
    large = os.urandom(5 << 20)
    local = save(make_fs(), objects.url, {"a": b"new", "b/c": large})
    assert {name: objects.get(name) for name in objects.names()} == {
        "a": b"new",
        "b/c": large,
        "kept": b"kept",
    }
    assert not os.path.exists(local)


def test_a_local_target_links_and_empty_folders_work(make_fs, tmp_path):
    (tmp_path / "real").write_bytes(b"real")
    save(make_fs(), out := tmp_path / "new/out", WHOLE)
    with make_fs().staged(out) as local:
        Path(local, "hollow").mkdir()
        Path(local, "pytorch_model.bin").symlink_to(tmp_path / "real")
    assert sorted(os.listdir(out)) == ["hollow", "pytorch_model.bin"]
    assert (out / "pytorch_model.bin").read_bytes() == (tmp_path / "real").read_bytes() == b"real"


@pytest.mark.parametrize("cache", [False, True])
def test_a_relative_target_stays_where_it_was(make_fs, tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    with make_fs(options={"file": {"cache": cache}}).staged("out") as local:
        os.chdir(local)
        Path("a").write_bytes(b"work")
    assert (tmp_path / "out/a").read_bytes() == b"work"


@pytest.mark.parametrize("name", [ONE, "late"])
def test_a_file_that_is_written_during_the_upload_is_not_lost(make_fs, objects, tmp_path, name):
    def write(step, path):
        if step == "put" and path.endswith(INDEX):
            (next(tmp_path.glob("tffs-staged-*")) / name).write_bytes(b"work")

    objects.put("model.safetensors")
    objects.before = write
    with pytest.raises(FileChangedError, match=name) as raised:
        save(make_fs(), objects.url, SHARDED)
    assert Path(raised.value.filename).read_bytes() == b"work"
    assert "model.safetensors" in objects.names()


def test_an_empty_folder_changes_nothing(make_fs, objects):
    save(make_fs(), objects.url, {})
    assert objects.names() == []


def test_indexes_and_then_manifests_go_last(make_fs, objects):
    data = [ONE, "config.json", "z.bin", "last.ckpt.0123456789abcdef.ranks/rank-00000.safetensors"]
    indexes = [INDEX, "a/ckpt.index", "a/.metadata", "last.ckpt", "a.bin.index.fp16.json"]
    waves = [data, indexes, ["a/checkpoint"], ["manifest.json", "trainer_state.json"]]
    save(make_fs(), objects.url, {name: b"" for wave in waves for name in wave})
    order = [path.removeprefix(f"{objects.url}/") for step, path in objects.log if step == "put"]
    for wave in waves:
        assert sorted(order[: len(wave)]) == sorted(wave)
        del order[: len(wave)]


@pytest.mark.parametrize(
    ("old", "new", "kept"),
    [
        (WHOLE, SHARDED, []),
        (SHARDED, WHOLE, []),
        ({ONE: b""}, WHOLE, []),
        ({INDEX: ["model-00001-of-00001.safetensors"]}, SHARDED, []),
        ({INDEX: ["model-0a1b2c3d-00001-of-00001.safetensors"]}, SHARDED, []),
        (SHARDED, {"pytorch_model.bin": b""}, []),
        ({BIN_INDEX: [BIN_SHARD]}, {"pytorch_model.bin": b""}, []),
        # Loaders take the safetensors first, so these hide nothing.
        ({BIN_INDEX: [BIN_SHARD]}, WHOLE, [BIN_INDEX, BIN_SHARD]),
        ({"pytorch_model.bin": b""}, WHOLE, ["pytorch_model.bin"]),
        ({"pytorch_model.bin": b""}, SHARDED, ["pytorch_model.bin"]),
        ({"adapter_model.bin": b""}, {"adapter_model.safetensors": b""}, ["adapter_model.bin"]),
        (
            {"ema.safetensors.index.json": ["ema-00001-of-00001.safetensors"]},
            {"ema.safetensors": b""},
            [],
        ),
        ({"unet/model.safetensors": b""}, {f"unet/{INDEX}": [ONE], f"unet/{ONE}": b""}, []),
        (
            {"model.safetensors.index.ema.json": ["model.ema-00001-of-00001.safetensors"]},
            {"model.ema.safetensors": b""},
            [],
        ),
        # Another rank's shard, a file that an old index only borrows, and data.
        ({TWO: b""}, {INDEX: [ONE, TWO], ONE: b""}, [TWO]),
        ({INDEX: ["base.safetensors", ONE]}, WHOLE, ["base.safetensors"]),
        ({"train-00000-of-00002.bin": b""}, {"train.bin": b""}, ["train-00000-of-00002.bin"]),
        ({"model-00000-of-00002.pt": b""}, {"model.pt": b""}, ["model-00000-of-00002.pt"]),
        # What is not a whole model supersedes none.
        (WHOLE, {ONE: b""}, WHOLE),
        (WHOLE, {INDEX: b"not JSON"}, WHOLE),
        (SHARDED, {"config.json": b"", "adapter_model.safetensors": b""}, SHARDED),
    ],
)
def test_only_superseded_weights_are_removed(make_fs, objects, old, new, kept):
    named = [shard for data in old.values() if isinstance(data, list) for shard in data]
    for name, data in (dict.fromkeys([*BYSTANDERS, *named], b"") | old).items():
        objects.put(name, as_bytes(data))
    save(make_fs(), objects.url, new)
    assert objects.names() == sorted({*BYSTANDERS, *new, *kept})


def test_weights_that_a_later_save_wrote_meanwhile_stay(make_fs, objects):
    objects.put("model.safetensors", b"old")
    objects.before = lambda step, _: step == "put" and objects.put("model.safetensors", b"later")
    save(make_fs(), objects.url, SHARDED)
    assert objects.get("model.safetensors") == b"later"


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_uploads_nothing_and_names_the_kept_folder(make_fs, objects, caplog, kind):
    with pytest.raises(kind) as raised, make_fs().staged(objects.url) as local:
        Path(local, "a").write_bytes(b"work")
        raise kind
    assert objects.names() == [] and Path(local, "a").read_bytes() == b"work"
    assert local in raised.value.__notes__[0] and local in caplog.text


def deny(objects, *denied):
    def before(step, path):
        if step in denied or path.endswith(denied):
            raise PermissionError(errno.EACCES, "Denied", path)

    objects.before = before


@pytest.mark.parametrize(("denied", "has_index"), [(TWO, False), ("delete_many", True)])
def test_a_failure_keeps_the_old_model_and_the_folder(make_fs, objects, denied, has_index):
    objects.put("model.safetensors")
    deny(objects, denied)
    with pytest.raises(PermissionError) as raised:
        save(make_fs(), objects.url, SHARDED)
    assert "model.safetensors" in objects.names() and (INDEX in objects.names()) == has_index
    assert sorted(os.listdir(raised.value.__notes__[0].split()[-1])) == sorted(SHARDED)


@pytest.mark.parametrize("denied", [["list"], ["stat", "list", "read"]])
@pytest.mark.parametrize("new", [SHARDED, {"pytorch_model.bin": b""}])
def test_one_who_may_not_list_still_removes_what_would_hide_weights(make_fs, objects, denied, new):
    objects.put("model.safetensors")
    deny(objects, *denied)
    save(make_fs(), objects.url, new)
    assert objects.names() == sorted(new)


def test_one_who_may_list_but_not_remove_what_would_hide_weights_is_told(make_fs, objects):
    save(make_fs(), objects.url, SHARDED)
    deny(objects, "stat", "read", "delete", "delete_many")
    with pytest.raises(PermissionError):
        save(make_fs(), objects.url, {"pytorch_model.bin": b""})


def test_one_who_may_only_write_can_save(make_fs, objects):
    deny(objects, "stat", "list", "read", "delete")
    save(make_fs(), objects.url, SHARDED | {"_SUCCESS": b""})
    assert objects.names() == ["_SUCCESS", *sorted(SHARDED)] and objects.get(INDEX)
    assert objects.log.count(("put", f"{objects.url}/_SUCCESS")) == 1


@pytest.mark.parametrize(
    ("kind", "boot", "goes"), [("nfs", "a", 1), ("nfs", "b", 0), ("xfs", "b", 1)]
)
def test_only_a_killed_process_has_its_folder_reclaimed(
    make_fs, objects, tmp_path, monkeypatch, kind, boot, goes
):
    def stage_and_die():
        with fs.staged(objects.url) as local:
            Path(local, "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    fs = make_fs()
    monkeypatch.setattr(machine, "filesystem_type", lambda device: kind)
    monkeypatch.setattr(machine, "boot_id", lambda: "a")
    with pytest.raises(ValueError), fs.staged(objects.url) as kept:
        Path(kept, "kept").touch()
        raise ValueError
    with fs.staged(objects.url) as running:
        Path(running, "running").touch()
        with pytest.raises(AssertionError, match="died"):
            Child(stage_and_die).result()
        monkeypatch.setattr(machine, "boot_id", lambda: boot)
        save(fs, objects.url, {})
        left = sorted(file.name for file in tmp_path.glob("*/*"))
    assert left == ["kept", *["killed"] * (not goes), "running"]
    assert len(os.listdir(tmp_path)) == (1 if goes else 3)


def test_a_target_that_is_a_file_is_refused_before_the_work(make_fs, objects):
    objects.put("file")
    with pytest.raises(NotADirectoryError, match="file"):
        make_fs().staged(f"{objects.url}/file").__enter__()


def test_a_forked_child_that_leaves_the_block_does_nothing(make_fs, tmp_path):
    staging = make_fs().staged(tmp_path / "out")
    with staging as local:
        Path(local, "a").touch()
        Child(lambda: staging.__exit__(None, None, None)).result()
        assert os.listdir(local) == ["a"] and not (tmp_path / "out").exists()
    assert os.listdir(tmp_path / "out") == ["a"]
