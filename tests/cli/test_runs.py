"""`steps`, `gc`, and `--step`."""

import json
import os
import time

import numpy
import pytest

import tffs
from tests.support.deltas import save_steps, weights
from tests.support.ranks import on_ranks, rows
from tests.support.tensors import assert_same

TOKEN = "0123456789abcdef"


def save_run(directory):
    def save(group):
        state = {"w": rows(numpy.full((4, 100), 10.0), group)}
        tffs.CheckpointManager(directory, group=group).save(10, state, metrics={"loss": numpy.nan})

    tffs.CheckpointManager(directory).save(9, {"v": numpy.ones(3)}, metrics={"loss": 0.25})
    on_ranks(2, save)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_steps_are_listed_with_sizes_and_metrics(run, tmp_path):
    save_run("run")
    (tmp_path / "run/step-11.tffs.json").write_text("{")
    first, second, damaged = json.loads(run("steps", "run", "--json").output)
    assert (first["step"], first["metrics"]) == (9, {"loss": 0.25})
    assert second["metrics"] == {"loss": "nan"} and "manifest" in damaged["problem"]
    data = [path for path in tmp_path.glob("run/**/*") if path.is_file()]
    sizes = [path.stat().st_size for path in data if not path.name.endswith("tffs.json")]
    assert first["size"] + second["size"] == sum(sizes)
    row = run("steps", "run").lines[1].split()
    assert (row[0], row[-1]) == ("9", "loss=0.25")
    run("steps", "mistyped", status=1)


def test_a_run_stands_for_its_latest_step_or_the_one_named(run):
    save_run("run")
    for options, name in ([], "w"), (["--step", 9], "v"):
        assert run("inspect", "run", *options).lines[1].split()[0] == name
        assert json.loads(run("verify", "run", "--json", *options).output)["checked"] == [name]
        run("convert", "run", "export/", *options)
        assert run("inspect", "export").lines[1].split()[0] == name
    with pytest.raises(FileNotFoundError, match="CheckpointManager's steps"):
        tffs.load_tensors("run")
    assert "No step 8" in run("verify", "run", "--step", 8, status=1).errors


def test_the_commands_take_a_delta_and_see_that_its_base_is_missing(run, tmp_path):
    manager = tffs.CheckpointManager("run", deltas=5, keep=1)
    state = save_steps(manager, weights(rows=10), range(3))[2]
    assert b"big" in run("inspect", "run").output
    assert len(json.loads(run("verify", "run", "--json").output)["checked"]) == len(state)
    run("gc", "run", "--older-than", 0)
    run("convert", "run", "export/")
    assert_same(tffs.load_tensors("export"), state)
    for command in "cp", "mv":
        assert "only what changed" in run(command, manager.path(2), "backup/", status=1).errors
    run("cp", "-r", "run", "copy")
    run("cp", manager.path(2), "copy/")
    next(tmp_path.glob("run/step-0.*")).unlink()
    assert b"Its data is missing" in run("steps", "run").output


def test_gc_removes_only_our_files_that_no_step_needs_and_no_save_is_writing(run, tmp_path):
    save_run(folder := tmp_path / "run")
    dead = [
        f"step-9.{TOKEN}.tffs.safetensors",
        f"step-11.{TOKEN}.tffs.ranks.json",
        f"step-11.{TOKEN}.tffs.ranks/rank-00000.safetensors",
        f"step-12.{TOKEN}.tffs.ranks/rank-00000.safetensors",
        f".tffs-{TOKEN}.tmp",
    ]
    kept = [
        f"step-12.{TOKEN}.tffs.ranks/notes.txt",
        f"step-13.{TOKEN}.tffs.ranks/rank-00000.safetensors",  # Its other rank is still writing.
        f"step-14.{TOKEN}.tffs.safetensors",
        "step-14.tffs.json",  # It is damaged.
        "step-15.safetensors",
        f"step-old/step-1.{TOKEN}.tffs.safetensors",
    ]
    for name in dead + kept:
        tffs.write_bytes(folder / name, b"x")
    for name in files_in(folder):
        os.utime(folder / name, (0, time.time() - 25 * 3600))
    tffs.write_bytes(folder / f"step-13.{TOKEN}.tffs.ranks/rank-00001.safetensors", b"x")
    before = files_in(folder)
    lines = run("gc", "run", "--dry-run").lines
    assert lines[:-2] == [f"(dry run) delete: run/{name}" for name in sorted(dead)]
    assert lines[-2] == "Would free 5 B" and "Left 2 files" in lines[-1]
    assert files_in(folder) == before
    run("gc", "run")
    assert before - files_in(folder) == {*dead, f"step-11.{TOKEN}.tffs.ranks"}


def test_gc_names_the_folder_of_a_killed_save_checkpoint_and_leaves_it(run):
    on_ranks(2, lambda group: tffs.save_checkpoint("run/last", {"w": numpy.ones(2)}, group=group))
    tffs.write_bytes(data := f"run/last.{TOKEN}.ranks/rank-00000.safetensors", b"x")
    _, left = run("gc", "run", "--older-than", 0).lines
    assert left.startswith(f"Left run/last.{TOKEN}.ranks,") and tffs.exists(data)


@pytest.mark.parametrize("command", ["steps", "gc"])
def test_a_path_that_is_no_directory_is_not_taken_for_an_empty_run(run, spy, command):
    spy.put("file", b"x")
    assert "No such" in run(command, f"{spy.url.rstrip('/')}/mistyped", status=1).errors
    assert "Not a directory" in run(command, f"{spy.url.rstrip('/')}/file", status=1).errors


def test_gc_leaves_a_run_of_a_newer_tffs_alone(run, tmp_path):
    tffs.write_bytes("run/step-2.tffs.json", b'{"version": 99}')
    tffs.write_bytes(data := f"run/step-1.{TOKEN}.tffs.safetensors", b"x")
    assert "newer tffs" in run("gc", "run", "--older-than", 0, status=1).errors
    assert tffs.exists(data)


def test_a_step_whose_save_wakes_up_during_gc_is_not_left_listed(run, spy):
    spy.put(data := f"step-1.{TOKEN}.tffs.safetensors", b"x")

    def commit(operation, path):
        if operation == "delete" and path.endswith(data):
            spy.put("step-1.tffs.json", json.dumps({"version": 2, "file": data}).encode())

    spy.before = commit
    run("gc", spy.url, "--older-than", 0)
    assert tffs.CheckpointManager(spy.url).steps() == []
