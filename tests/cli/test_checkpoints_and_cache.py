import json
import sys
import tracemalloc
from pathlib import Path

import numpy
import pytest
import safetensors.numpy

import tffs
from tests.support.tensors import assert_same, fetched
from tffs.checkpoints.api import save as save_api

TENSORS = {"w": numpy.arange(1 << 20, dtype="float32").reshape(1024, 1024), "b\n": numpy.ones(3)}


def test_inspect_reads_only_the_header(run, spy, monkeypatch):
    path = spy.put("model.safetensors", safetensors.numpy.save(TENSORS, {"format": "pt"}))
    found = json.loads(run("inspect", "--json", path).output)
    assert sum(length for _, _, length in spy.reads) <= 256 << 10
    weight = {"name": "w", "dtype": "float32", "shape": [1024, 1024], "size": 4 << 20}
    assert {**weight, "problem": None} in found["tensors"]
    assert found["totals"] == {"tensors": 2, "elements": (1 << 20) + 3, "size": (4 << 20) + 24}
    assert found["metadata"] == {"format": "pt"}

    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    lines = run("inspect", path).lines
    assert ["b\\n", "float64", "[3]", "24", "B"] in map(str.split, lines)
    assert lines[-1] == "2 tensors, 1,048,579 elements, 4.0 MiB"


def test_convert_writes_safetensors(run, spy):
    numpy.savez("model.npz", **TENSORS)
    run("convert", "model.npz", f"{spy.url}/model.safetensors")
    converted = safetensors.numpy.load(tffs.read_bytes(f"{spy.url}/model.safetensors"))
    numpy.testing.assert_equal(converted, TENSORS)


def test_convert_fills_a_directory_and_leaves_out_only_text_and_what_is_excluded(run):
    numpy.savez("model.npz", words=numpy.array(["a"]), z=numpy.array([1j]), **TENSORS)
    errors = run("convert", "model.npz", "out/", status=1).errors
    assert "'z': safetensors has no dtype for complex128" in errors and "--exclude" in errors
    run("convert", "model.npz", "out/", "--exclude", "z")
    assert tffs.load_tensors("out/model.safetensors").keys() == TENSORS.keys()
    assert "replace the source" in run("convert", "model.npz", "./model.npz", status=1).errors


def test_convert_does_not_replace_a_model_with_nothing(run):
    safetensors.numpy.save_file(TENSORS, "model.safetensors")
    numpy.savez("model.npz", words=numpy.array(["a"]))
    result = run("convert", "model.npz", "model.safetensors", status=1)
    assert "model.npz: It has no tensor that can be saved" in result.errors
    assert tffs.load_tensors("model.safetensors").keys() == TENSORS.keys()


def test_convert_can_shard_and_keeps_metadata(run):
    safetensors.numpy.save_file(TENSORS, "in.safetensors", {"note": "kept"})
    run("convert", "in.safetensors", "out/", "--max-shard-size", "1MiB")
    assert len(list(Path("out").glob("*.safetensors"))) == 2
    with tffs.open_tensors("out") as tensors:
        assert tensors.metadata["note"] == "kept"
        numpy.testing.assert_equal(dict(tensors), TENSORS)


def test_convert_chooses_renames_and_casts_and_reads_nothing_else(run, spy):
    model = {
        "net.w": numpy.arange(6.0).reshape(2, 3).T,
        "steps": numpy.arange(3),
        "ema": numpy.ones(1),
    }
    tffs.save_checkpoint(f"{spy.url}/in", {"model": model, "optimizer": numpy.ones(1 << 20)})
    options = "--include model.* --exclude *.ema --strip-prefix model. --strip-prefix net."
    run("convert", f"{spy.url}/in", "out", *options.split(), "--dtype", "bfloat16")
    expected = {"w": model["net.w"].astype("bfloat16"), "steps": model["steps"]}
    assert_same(tffs.load_tensors("out"), expected)
    assert fetched(spy) < 1 << 20


@pytest.mark.parametrize(
    ("options", "status", "cause"),
    [
        ("--include a.* --include b", 1, "matches 'b'"),
        ("--exclude *", 1, "is left to convert"),
        ("--strip-prefix a.", 1, "'a.w' and 'w' would both be named 'w'"),
        ("--exclude b", 0, "matches 'b'"),
        ("--dtype float16", 1, "to float16, which cannot hold its value 1000000"),
    ],
)
def test_convert_names_an_option_that_misses_or_loses_something(run, options, status, cause):
    numpy.savez("in.npz", **{"a.w": numpy.array([numpy.inf]), "w": numpy.array([1e6, numpy.inf])})
    result = run("convert", "in.npz", "out", *options.split(), status=status, warns=not status)
    assert cause in result.errors and Path("out").exists() == (status == 0)


def test_convert_casts_a_few_tensors_at_a_time(run, monkeypatch):
    monkeypatch.setattr(save_api, "_GROUP_BYTES", 1 << 20)
    numpy.savez("in.npz", *[numpy.ones(1 << 18, "float32")] * 32)
    run("convert", "in.npz", "warm", "--include", "arr_0")
    tracemalloc.start()
    try:
        run("convert", "in.npz", "out", "--dtype", "float16")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("arguments", [["inspect", "f"], ["convert", "f", "out.safetensors"]])
def test_what_is_no_checkpoint_is_named(run, arguments):
    Path("f").write_text("Just some text, and no tensors.")
    assert run(*arguments, status=1).errors.startswith("tffs: f: ")
    assert [path.name for path in Path().iterdir()] == ["f"]


@pytest.mark.parametrize("pattern", ["d/*.tar", "d/{0..1}.tar", "d", "d/"])
def test_a_warmed_cache_serves_another_filesystem(run, spy, make_fs, pattern):
    paths = [spy.put(f"d/{index}.tar", bytes(300_000)) for index in range(2)]
    assert "2 files" in run("cache", "warm", f"{spy.url}/{pattern}", "--dir", "tier").lines[0]
    spy.reads.clear()
    assert list(make_fs(disk_cache_dir="tier").read_many(paths)) == [bytes(300_000)] * 2
    assert spy.reads == []


def test_info_and_clear(run, spy, monkeypatch):
    monkeypatch.setenv("TFFS_DISK_CACHE_DIR", "tier")
    monkeypatch.setenv("TFFS_DISK_CACHE_SIZE", "64MiB")
    run("cache", "warm", spy.put("f", bytes(300_000)))
    Path("tier/mine").touch()
    usage = json.loads(run("cache", "info", "--json").output)
    assert usage["entries"] == 1 and usage["size"] >= 300_000 and usage["capacity"] == 64 << 20
    assert "Capacity:   1.0 GiB" in run("cache", "info", "--size", "1GiB").lines
    run("cache", "clear")
    assert json.loads(run("cache", "info", "--json").output)["entries"] == 0
    assert Path("tier/mine").exists()


def test_info_and_clear_find_the_copies_in_the_users_cache_folder(run, spy, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    local = Path(tffs.cached_path(spy.put("f", bytes(1 << 20))))
    assert local.is_relative_to(tmp_path / "tffs")
    assert "Copies:     1 (1.0 MiB)" in run("cache", "info").lines
    assert run("cache", "clear").lines == ["Freed 0 B. Copies that are in use take 1.0 MiB"]
    assert local.exists()
    tffs.release_path(local)
    assert run("cache", "clear").lines == ["Freed 1.0 MiB"]
    assert not local.exists()


def test_the_cache_commands_say_what_is_wrong(run, spy):
    path = spy.put("f", bytes(300_000))
    assert "TFFS_DISK_CACHE_DIR" in run("cache", "warm", path, status=2).errors
    assert "No such file" in run("cache", "clear", "--dir", "typo", status=1).errors
    warm = ("cache", "warm", "--dir", "tier")
    assert "larger --size" in run(*warm, "--size", "100KiB", path, status=1).errors
    assert "No file matches" in run(*warm, f"{spy.url}/*.tar", status=1).errors
    assert "never cached" in run(*warm, __file__, status=1).errors
    assert "Not a directory" in run("cache", "warm", "--dir", __file__, path, status=1).errors


def test_verify_says_what_it_checked_and_fails_on_damage(run):
    safetensors.numpy.save_file(TENSORS, "plain")
    assert run("verify", "plain").lines == ["0 tensors checked, 2 with no checksum to check"]
    tffs.save_checkpoint("state", {"w": TENSORS["w"]})
    assert json.loads(run("verify", "--json", "state").output) == {
        "checked": ["w"],
        "unchecked": [],
    }
    Path("state").write_bytes(Path("state").read_bytes()[:-1] + b"\xff")
    assert "state: Tensor 'w' fails its checksum" in run("verify", "state", status=1).errors
