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
    run("rm", "-r", f"{top}/d/*", "--exclude", pattern)
    assert list(contents(top)) == ["d/sub/c.json"]


@pytest.mark.parametrize("command", ["rm -r {}", "mv {} out/"])
@pytest.mark.parametrize(
    ("operands", "pattern"),
    [
        ("d/sub/ d/tmp/", "sub"),
        ("d/*/", "sub"),
        ("d/sub d/tmp", "sub/c.json"),
        ("d/sub d/tmp", "**/sub/*.json"),
        ("d/*", "*/c.json"),
        ("d/**/*.json", "sub"),
        ("*/*/*.json", "d/sub/c.json"),
    ],
)
def test_what_is_excluded_is_spared_however_it_is_reached(run, top, command, operands, pattern):
    name, _, rest = command.format(operands).partition(" ")
    run(name, *inside(top, rest), "--exclude", pattern)
    assert "d/sub/c.json" in contents(top) and "d/tmp/e.json" not in contents(top)


@pytest.mark.parametrize(
    "line",
    ["rm -r d/*", "rm d/sub/c.json", "mv d/sub out", "sync other d --delete", "sync d o --delete"],
)
def test_an_exclude_that_repeats_the_typed_path_is_refused(run, top, line):
    tffs.write_bytes(f"{top}/other/f", b"")
    name, _, rest = line.removesuffix(" --delete").partition(" ")
    arguments = [*inside(top, rest), *["--delete"] * (name == "sync"), f"--exclude={top}/d/sub"]
    assert "must not repeat" in run(name, *arguments, status=1).errors
    assert contents(top) == FILES | {"other/f": b""}


@pytest.mark.parametrize(("source", "pattern"), [("d", "d"), ("./d", "./d"), ("d/", "./d/a")])
def test_a_path_that_is_there_twice_can_be_excluded(run, source, pattern):
    for name in "d/a", "d/d/a":
        tffs.write_bytes(name, b"")
    assert "'**/'" in run("sync", source, "out", "--delete", "--exclude", pattern, status=1).errors
    run("sync", "-q", source, "out", "--delete", "--exclude=**/d")
    assert os.listdir("out") == ["a"]


@pytest.mark.parametrize(("source", "pattern"), [("d", "d*.json"), ("d/", "d")])
def test_the_name_of_a_directory_does_not_exclude_more(run, top, source, pattern):
    run("cp", "-r", *inside(top, f"{source} out"), "--exclude", pattern)
    assert contents(f"{top}/out") == contents(f"{top}/d")


def test_of_two_sources_for_one_file_the_last_wins(run, top):
    tffs.write_bytes(f"{top}/d/tmp/c.json", b"last")
    tffs.write_bytes(f"{top}/d/sub/c.json", bytes(5 << 20))  # Large files are copied later.
    run("cp", "-r", *inside(top, "d/sub/ d/tmp/ out/"), "--include=c.json")
    assert contents(f"{top}/out") == {"c.json": b"last"}


def test_a_pattern_for_all_that_is_deeper_leaves_the_top(run, top):
    run("rm", "-r", f"{top}/d", "--exclude=*/*")
    assert sorted(contents(top)) == ["d/sub/c.json", "d/tmp/e.json"]


@pytest.mark.parametrize("line", ["cp -r d out", "sync -q d out", "mv d out"])
def test_the_aws_way_to_include_works(run, top, line):
    command, _, rest = line.partition(" ")
    run(command, *inside(top, rest), "--exclude=*", "--include=*.json")
    assert sorted(contents(f"{top}/out")) == ["a.json", "sub/c.json", "tmp/e.json"]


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


@pytest.mark.parametrize("line", ["rm -r {}", "mv {} out"])
@pytest.mark.parametrize("link", ["link", "link/"])
def test_a_named_link_that_a_filter_does_not_enter_is_an_error(run, line, link):
    tffs.write_bytes("d/a.json", b"1")
    os.symlink("d", "link")
    assert "link" in run(*line.format(link).split(), "--include=*.json", status=1).errors
    assert sorted(os.listdir()) == ["d", "link"] and os.listdir("d") == ["a.json"]


def test_a_filtered_move_takes_a_link_before_the_file_that_it_leads_to(run, spy):
    tffs.write_bytes("d/step-1/model", b"1")
    for index in range(100):  # More than move at once.
        os.symlink("step-1/model", f"d/the-best-{index}")
    run("mv", "d", f"{spy.url}/out", "--exclude=*.tmp")
    assert list(contents(spy.url).values()) == [b"1"] * 101 and os.listdir("d") == ["step-1"]


@pytest.mark.parametrize("source", ["d", "d/latest"])
def test_a_filtered_move_to_another_store_refuses_a_link_to_a_directory(run, spy, source):
    tffs.write_bytes("d/step-1/model", b"1")
    tffs.write_bytes("d/step-1/x.tmp", b"2")
    os.symlink("step-1", "d/latest")
    line = ["mv", source, f"{spy.url}/out", "--exclude=*.tmp"]
    assert "d/latest" in run(*line, status=1).errors
    assert sorted(os.listdir("d/latest")) == ["model", "x.tmp"] and not contents(spy.url)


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
