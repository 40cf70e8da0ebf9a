import json
import os

import pytest

import tffs
from tests.cli.test_transfers import contents, inside

FILES = {"d/a.json": b"1", "d/b.pt": b"22", "d/sub/c.json": b"333", "d/tmp/e.json": b"4444"}
FILTERS = ["--include=*.json", "--exclude=tmp"]


@pytest.fixture(params=["object store", "disk"])
def top(request, spy, tmp_path):
    top = spy.url if request.param == "object store" else f"{tmp_path}/top"
    for name, data in FILES.items():
        tffs.write_bytes(f"{top}/{name}", data)
    return top


def short(lines, top):
    return [line.replace(f"{top}/", "") for line in lines]


@pytest.mark.parametrize(
    ("line", "verb", "removes"),
    [
        ("cp -r d out", "copy", False),
        ("sync -q d out", "copy", False),
        ("mv d out", "move", True),
        ("rm -r d", "delete", True),
    ],
)
def test_a_filter_selects_files_and_a_dry_run_names_them(run, top, line, verb, removes):
    command, _, rest = line.partition(" ")
    selected = ["a.json", "sub/c.json"]
    printed = run(command, *inside(top, rest), *FILTERS, "--dry-run").lines
    targets = [f" -> out/{name}" if "out" in line else "" for name in selected]
    assert short(printed, top) == [
        f"(dry run) {verb}: d/{name}{target}"
        for name, target in zip(selected, targets, strict=True)
    ]
    assert len(run(command, *inside(top, rest), "--dryrun").lines) == len(FILES)
    assert contents(top) == FILES

    assert not run(command, *inside(top, rest), *FILTERS).output
    expected = {
        name: data for name, data in FILES.items() if not removes or name[2:] not in selected
    }
    expected |= {f"out/{name}": FILES[f"d/{name}"] for name in selected if "out" in line}
    assert contents(top) == expected


@pytest.mark.parametrize("line", ["cp d/*.* out/", "mv d/*.* out/", "rm d/*.*"])
def test_a_file_that_is_named_is_filtered_by_its_own_name(run, top, line):
    command, _, rest = line.partition(" ")
    (printed,) = run(command, *inside(top, rest), "--exclude=b.pt", "--dry-run").lines
    assert "a.json" in printed and contents(top) == FILES
    run(command, *inside(top, rest), "--exclude=b.pt")
    changed = contents(top).keys() ^ FILES.keys()
    assert {name.rpartition("/")[2] for name in changed} == {"a.json"}


@pytest.mark.parametrize("pattern", ["sub", "sub/", "s*/*"])
def test_a_directory_that_is_named_and_excluded_is_spared(run, top, pattern):
    assert "d/sub" in run("rm", "-r", f"{top}/d/*", "--exclude", pattern, warns=True).errors
    assert list(contents(top)) == ["d/sub/c.json"]


def test_a_pattern_for_all_that_is_deeper_leaves_the_top(run, top):
    run("rm", "-r", f"{top}/d", "--exclude=*/*")
    assert sorted(contents(top)) == ["d/sub/c.json", "d/tmp/e.json"]


def test_the_aws_way_to_include_selects_nothing_and_warns(run, top):
    outcome = run("rm", "-r", f"{top}/d/", "--exclude=*", "--include=*.json", warns=True)
    assert "Use --include alone" in outcome.errors and contents(top) == FILES


def test_a_filtered_move_merges_unless_a_file_may_not_be_replaced(run, top):
    tffs.write_bytes(f"{top}/out/d/a.json", b"old")
    assert "out/d/a.json" in run("mv", *inside(top, "-n d out"), *FILTERS, status=1).errors
    assert contents(f"{top}/out/d") == {"a.json": b"old", "sub/c.json": b"333"}
    run("mv", *inside(top, "d out"), *FILTERS)
    assert contents(f"{top}/out/d") == {"a.json": b"1", "sub/c.json": b"333"}


@pytest.mark.parametrize(
    "line",
    ["rm d", "rm gone", "cp d x", "cp -r d d/sub", "cp -n d/b.pt d/a.json", "mv d/sub d/b.pt"],
)
def test_a_dry_run_fails_as_the_real_one_would(run, top, line):
    command, _, rest = line.partition(" ")
    errors = run(command, *inside(top, rest), status=1).errors
    assert run(command, *inside(top, rest), "--dry-run", status=1).errors == errors


@pytest.mark.parametrize("line", ["rm -r d", "mv d out"])
def test_filtered_removal_does_not_go_behind_a_link(run, line):
    tffs.write_bytes("elsewhere/a.json", b"1")
    os.mkdir("d")
    os.symlink("../elsewhere", "d/link")
    run(*line.split(), "--exclude=*.pt")
    assert (os.listdir("d"), os.listdir("elsewhere")) == ([], ["a.json"])


@pytest.mark.parametrize("command", ["cp", "mv"])
def test_a_filtered_copy_keeps_odd_keys_inside_the_target(run, spy, command):
    spy.put("d/../escaped", b"1")
    assert "outside" in run(command, "-r", f"{spy.url}/d", "out", "--include=*", status=1).errors
    assert not os.listdir()


def test_a_stream_takes_no_filter_or_dry_run(run):
    run("cp", "-", "f", "--dry-run", status=2)
    assert not os.listdir()


def test_sync_lists_what_it_did(run, top):
    tffs.write_bytes(f"{top}/out/old", b"")
    arguments = inside(top, "d/sub out --delete")
    assert short(run("sync", *arguments).lines, top) == [
        "copy: d/sub/c.json -> out/c.json",
        "delete: out/old",
    ]
    assert not run("sync", *arguments).output
    assert "No such file" in run("sync", *inside(top, "gone out --delete"), status=1).errors
    assert contents(f"{top}/out") == {"c.json": b"333"}


def test_du_adds_up_sizes(run, top):
    assert short(run("du", *inside(top, "d d/b.pt")).lines, top) == [
        "10  4 files  d",
        " 2   1 file  d/b.pt",
    ]
    assert short(run("du", "-hd1", f"{top}/d", *FILTERS).lines, top) == [
        "3 B   1 file  d/sub",
        "4 B  2 files  d",
    ]
    outcome = run("du", "-s", "--json", *inside(top, "gone d/t*"), status=1)
    assert json.loads(outcome.output) == [{"path": f"{top}/d/tmp", "size": 4, "files": 1}]
