import contextlib
import io
import os
import sys
from pathlib import Path

import pytest

import tffs
from tffs.cli import removal

TREE = {"src/a": b"1", "src/sub/b": b"22"}


@pytest.fixture(params=["object store", "disk"])
def top(request, spy, tmp_path):
    top = spy.url if request.param == "object store" else f"{tmp_path}/top"
    for name, data in {**TREE, "old/a": b"old", "old/kept": b""}.items():
        tffs.write_bytes(f"{top}/{name}", data)
    return top


def contents(top):
    tffs.invalidate()
    paths = [f"{folder}/{name}" for folder, _, names in tffs.walk(top) for name in names]
    return {path.removeprefix(f"{top}/"): tffs.read_bytes(path) for path in paths}


def inside(top, line):
    return [word if word.startswith("-") else f"{top}/{word}" for word in line.split()]


@pytest.mark.parametrize(
    ("line", "written"),
    [
        ("src/a new", {"new": b"1"}),
        ("src/a new/", {"new/a": b"1"}),
        ("src/a old", {"old/a": b"1"}),
        ("src/a src/sub/b new/", {"new/a": b"1", "new/b": b"22"}),
        ("src/*/* old", {"old/b": b"22"}),
        ("-r src new", {"new/a": b"1", "new/sub/b": b"22"}),
        ("-r src new/", {"new/a": b"1", "new/sub/b": b"22"}),
        ("-r src old", {"old/src/a": b"1", "old/src/sub/b": b"22"}),
        ("-r src/ old", {"old/a": b"1", "old/sub/b": b"22"}),
        ("-r src/* new/", {"new/a": b"1", "new/sub/b": b"22"}),
    ],
)
def test_where_cp_puts_things(run, top, line, written):
    before = contents(top)
    run("cp", *inside(top, line))
    assert contents(top) == before | written


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cp src new", "use -r"),
        ("cp missing new", "No such file"),
        ("cp -n src/a old", "File exists"),
        ("cp src/a src", "the same"),
        ("cp src/a src/sub/b new", "Several sources"),
        ("cp -r src src/sub", "into itself"),
        ("cp -r src old/a", "Not a directory"),
        ("mv -n src/a old/a", "File exists"),
        ("mv src/a src/", "the same"),
        ("mv src src/sub/", "into itself"),
        ("rm src", "use -r"),
        ("rm missing", "No such file"),
        ("rm src/[a]", "No such file"),
    ],
)
def test_a_refusal_changes_nothing(run, top, line, message):
    command, _, operands = line.partition(" ")
    before = contents(top)
    assert message in run(command, *inside(top, operands), status=1).errors
    assert contents(top) == before


def test_a_tree_goes_out_and_back_between_backends(run, top, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", bucket.server.endpoint)
    run("cp", "-r", f"{top}/src", bucket.url)
    assert bucket.keys() == list(TREE)
    run("mv", f"{bucket.url}/src", "back/src")
    assert (contents("back"), bucket.keys()) == (TREE, [])


def test_cp_of_many_files_asks_about_none_of_their_targets(run, spy):
    for index in range(5):
        Path(f"{index}.txt").write_text("x")
    run("cp", "*.txt", f"{spy.url}/")
    assert [operation for operation, _ in spy.requests] == ["stat"] + ["write"] * 5


def test_mv(run, top):
    run("mv", *inside(top, "src/a old/"))
    run("mv", *inside(top, "src/sub/ old"))
    run("mv", *inside(top, "old new"))
    assert contents(top) == {"new/a": b"1", "new/kept": b"", "new/sub/b": b"22"}


def test_mv_keeps_a_source_whose_name_is_taken_by_another(run, top):
    assert "same name" in run("mv", *inside(top, "src/a old/a new/"), status=1).errors
    assert {"new/a": b"1", "old/a": b"old"}.items() <= contents(top).items()


def test_mv_takes_a_link_and_not_the_directory_that_it_leads_to(run):
    tffs.write_bytes("real/f", b"")
    os.symlink("real", "link")
    run("mv", "link", "moved")
    assert (sorted(os.listdir()), os.readlink("moved")) == (["moved", "real"], "real")


def test_rm(run, top):
    run("rm", "-f", *inside(top, "missing nothing* old/k*"))
    run("rm", "-r", *inside(top, "src/ src/sub"))
    assert contents(top) == {"old/a": b"old"}


@pytest.mark.parametrize("operand", [".", "sub/..", "./", "tffs://file{cwd}/."])
def test_rm_refuses_the_directory_that_it_is_in(run, operand):
    os.mkdir("sub")
    assert "Refusing" in run("rm", "-rf", operand.format(cwd=os.getcwd()), status=1).errors
    assert os.listdir() == ["sub"]


def test_rm_takes_a_link_and_not_what_it_leads_to(run):
    tffs.write_bytes("real/f", b"")
    os.symlink("real", "link")
    run("rm", "-r", "link")
    assert (os.listdir(), os.listdir("real")) == (["real"], ["f"])


def test_a_dash_is_standard_input_or_output(run, top, monkeypatch):
    data = bytes(range(256)) * 5000
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    run("cp", "-", f"{top}/piped")
    assert run("cp", f"{top}/piped", "-").output == data
    run("cp", "-", f"{top}/old/", status=1)
    run("mv", f"{top}/piped", "-", status=2)


def test_cp_reads_a_pipe_by_name(run):
    reading, writing = os.pipe()
    os.write(writing, b"data")
    os.close(writing)
    run("cp", f"/dev/fd/{reading}", "out")
    os.close(reading)
    assert Path("out").read_bytes() == b"data"


def test_rm_of_a_remote_tree_counts_each_file_on_its_bar(run, spy, monkeypatch):
    counts, totals = [], []

    @contextlib.contextmanager
    def bar(total, **style):
        totals.append(total())
        counts.clear()
        yield counts.append

    for name, data in TREE.items():
        spy.put(name, data)
    monkeypatch.setattr(removal, "progress_bar", bar)
    run("rm", "-r", f"{spy.url}/src")
    assert totals[-1] == sum(counts) == len(TREE)
