import pickle

import pytest

import tffs
from tffs.datasets import FileDataset, LineDataset


@pytest.fixture(params=["local", "spy"])
def folder(request, tmp_path, spy):
    root = str(tmp_path) if request.param == "local" else spy.url
    for name in [
        "s-10.txt",
        "s-09.txt",
        "s-08.txt",
        "t-9.txt",
        "t-10.txt",
        "sub/x.txt",
        "a[1]{b,c}",
    ]:
        tffs.write_bytes(f"{root}/{name}", name.encode())
    return root


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("s*", ["s-08.txt", "s-09.txt", "s-10.txt"]),
        ("s-{08..10}.txt", ["s-08.txt", "s-09.txt", "s-10.txt"]),
        ("t-{9..10}.txt", ["t-9.txt", "t-10.txt"]),
        ("t-{10,9}.*", ["t-9.txt", "t-10.txt"]),
        ("{t,s}-1*", ["s-10.txt", "t-10.txt"]),
        ("**/x.txt", ["sub/x.txt"]),
        ("s-08.txt", ["s-08.txt"]),
        ("a[1]{b,c}", ["a[1]{b,c}"]),
        ("t-*.{txt,text}", ["t-10.txt", "t-9.txt"]),
        ("{*.text,*9.txt}", ["s-09.txt", "t-9.txt"]),
        ("{s-{08..09},t-{9..10}}.txt", ["s-08.txt", "s-09.txt", "t-9.txt", "t-10.txt"]),
        ("s-{08..10..2}.txt", ["s-08.txt", "s-10.txt"]),
        ("{s..t}-10.txt", ["s-10.txt", "t-10.txt"]),
    ],
)
def test_a_pattern_names_sorted_files(folder, pattern, names):
    assert list(LineDataset(f"{folder}/{pattern}")) == names


def test_a_list_is_sorted_holds_each_file_once_and_may_hold_patterns(folder):
    names = ["t-9.txt", "a[1]{b,c}", "t-*", "t-9.txt"]
    dataset = LineDataset(f"{folder}/{name}" for name in names)
    assert list(dataset) == ["a[1]{b,c}", "t-10.txt", "t-9.txt"]


@pytest.mark.parametrize(
    ("pattern", "kind", "named"),
    [
        ("*.tar", FileNotFoundError, "*.tar"),
        ("su*", FileNotFoundError, "su*"),
        ("s-{08..11}.txt", FileNotFoundError, "s-11.txt"),
        ("s-{08..99}.txt", FileNotFoundError, "s-11.txt"),
        ("{s,u}-*", FileNotFoundError, "u-*"),
        ("*.{tar,tgz}", FileNotFoundError, "*.tar"),
        ("*-{08..11}.txt", FileNotFoundError, "*-11.txt"),
        ("{s-{08..09},t-{8..9}}.txt", FileNotFoundError, "t-8.txt"),
        ("sub", IsADirectoryError, "sub"),
    ],
)
def test_what_is_missing_is_named(folder, pattern, kind, named):
    with pytest.raises(kind) as caught:
        FileDataset(f"{folder}/{pattern}")
    assert caught.value.filename == f"{folder}/{named}"


@pytest.mark.parametrize(
    "paths",
    [
        [],
        "s-{0..99999999999}",
        "{1..9999999}" * 100,
        "{a,{x{0..9999}{a,b}{-999..0}}}",
        "{a,b}" * 24,
    ],
)
def test_no_paths_or_absurdly_many_are_refused(paths):
    with pytest.raises(ValueError):
        LineDataset(paths)


def test_a_long_brace_range_costs_one_listing(spy):
    for index in range(100):
        spy.put(f"s-{index:03}.txt", b"x")
    assert len(FileDataset(f"{spy.url}/s-{{000..099}}.txt")) == 100
    assert [operation for operation, _ in spy.requests] == ["list"]


@pytest.mark.parametrize("pattern", ["{:05}.tar", "{:05}/data.tar"])
def test_a_range_that_overshoots_fails_after_a_few_requests(spy, pattern):
    for index in range(10):
        spy.put(pattern.format(index), b"x")
    with pytest.raises(FileNotFoundError, match="00010"):
        FileDataset(f"{spy.url}/{pattern.replace(':05', '00000..02000')}")
    assert len(spy.requests) <= (22 if "/" in pattern else 3)


def test_two_colons_join_patterns(folder):
    joined = f"{folder}/s-{{08..09}}.txt::{folder}/t-1*"
    assert list(LineDataset(joined)) == ["s-08.txt", "s-09.txt", "t-10.txt"]
    assert list(LineDataset([joined])) == ["s-08.txt", "s-09.txt", "t-10.txt"]
    with pytest.raises(FileNotFoundError, match=r"u\.txt'"):
        LineDataset(f"{joined}::{folder}/u.txt")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("a::b", ["a::b"]),
        ("a::*", ["a::b", "a::c"]),
        ("a::{b,c}", ["a::b", "a::c"]),
        (["{a..b}"], ["{a..b}"]),
        ("{a..d}", ["{a..d}"]),
        ("{a*", ["{a,0", "{a,1"]),
        ("a\\{0..1}", ["a\\0", "a\\1"]),
    ],
)
def test_names_that_hold_colons_or_braces_can_be_named(put, tmp_path, monkeypatch, pattern, names):
    monkeypatch.chdir(tmp_path)
    for name in [*names, *"abc01"]:
        put(name, name.encode())
    assert list(LineDataset(pattern)) == names


def test_named_files_are_found_where_listing_is_denied(spy):
    def deny(operation, path):
        if operation == "list":
            raise PermissionError(path)

    paths = [spy.put(f"{index}.txt", b"x") for index in range(20)]
    spy.before = deny
    assert len(FileDataset(paths)) == 20


def test_a_new_dataset_does_not_pin_a_remembered_version(spy, make_fs):
    fs = make_fs()
    fs.stat(path := spy.put("a.txt", b"old"))
    spy.put("a.txt", b"newer")
    assert list(LineDataset(path, fs=fs)) == ["newer"]


def test_relative_paths_survive_a_change_of_directory(tmp_path, put, monkeypatch):
    put("a.txt", b"a")
    monkeypatch.chdir(tmp_path)
    dataset = FileDataset("*.txt")
    monkeypatch.chdir("/")
    assert dataset[0] == ("a.txt", b"a")


@pytest.mark.parametrize("kind", [LineDataset, FileDataset])
@pytest.mark.parametrize("change", [lambda path: tffs.write_bytes(path, b"s-08.TXT"), tffs.remove])
def test_a_changed_file_is_an_error_after_pickling_too(folder, kind, change):
    dataset = kind(f"{folder}/s-*")
    change(f"{folder}/s-08.txt")
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        with pytest.raises(tffs.FileChangedError, match=r"s-08\.txt"):
            list(copy)


def test_a_file_that_is_added_later_is_not_seen(folder):
    dataset = LineDataset(f"{folder}/t-*")
    tffs.write_bytes(f"{folder}/t-0.txt", b"late")
    assert list(pickle.loads(pickle.dumps(dataset))) == ["t-10.txt", "t-9.txt"]
