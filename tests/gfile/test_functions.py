import os
import pickle

import pytest

import tffs
from tffs import gfile
from tffs.plugin import path_error


def fill(top, *names):
    for name in names:
        gfile.write_string_to_file(f"{top}/{name}", name)


def test_a_tree_is_made_inspected_moved_and_removed(top):
    gfile.mkdir(f"{top}/d")
    gfile.mkdir(f"{top}/d")
    gfile.makedirs(gfile.join(top, "d", "e", "void"))
    fill(top, "d/f")
    assert (gfile.exists(f"{top}/d/f"), gfile.isdir(f"{top}/d/f")) == (True, False)
    stat = gfile.stat(f"{top}/d/f")
    assert (stat.length, stat.is_directory, stat.mtime_nsec > 10**18) == (3, False, True)
    gfile.copy(f"{top}/d/f", f"{top}/d/g")
    assert gfile.filecmp(f"{top}/d/f", f"{top}/d/g")
    gfile.rename(f"{top}/d", f"{top}/new/m")
    gfile.remove(f"{top}/new/m/g")
    assert gfile.listdir(f"{top}/new/m") == ["e", "f"]
    assert list(gfile.walk(f"{top}/new/m", topdown=False)) == [
        (f"{top}/new/m/e/void", [], []),
        (f"{top}/new/m/e", ["void"], []),
        (f"{top}/new/m", ["e"], ["f"]),
    ]
    gfile.rmtree(f"{top}/new/m/f")
    gfile.rmtree(f"{top}/new")
    assert gfile.listdir(top) == []


def test_errors_have_both_names_and_survive_pickling(top):
    fill(top, "file", "folder/f", "other/f")
    file, folder, absent = f"{top}/file", f"{top}/folder", f"{top}/absent"
    for call, arguments, theirs, builtin in [
        (gfile.stat, [absent], gfile.NotFoundError, FileNotFoundError),
        (gfile.GFile, [absent], gfile.NotFoundError, FileNotFoundError),
        (gfile.rmtree, [absent], gfile.NotFoundError, FileNotFoundError),
        (gfile.listdir, [file], gfile.NotFoundError, NotADirectoryError),
        (gfile.remove, [folder], gfile.FailedPreconditionError, IsADirectoryError),
        (gfile.mkdir, [file], gfile.AlreadyExistsError, FileExistsError),
        (gfile.makedirs, [file], gfile.FailedPreconditionError, FileExistsError),
        (gfile.copy, [f"{folder}/f", file], gfile.AlreadyExistsError, FileExistsError),
        (gfile.copy, [folder, absent], gfile.InvalidArgumentError, IsADirectoryError),
        (gfile.rename, [folder, f"{top}/other", True], gfile.FailedPreconditionError, OSError),
        (gfile.atomic_write_string_to_file, [file, "", False], gfile.AlreadyExistsError, OSError),
        (gfile.GFile, [file, "x"], gfile.InvalidArgumentError, ValueError),
    ]:
        with pytest.raises(theirs, match=top) as caught:
            call(*arguments)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(copy, theirs) and isinstance(copy, builtin)
        assert (copy.message, copy.filename) == (str(caught.value), caught.value.filename)
    assert gfile.listdir(top) == ["file", "folder", "other"]


def test_copying_a_file_onto_itself_keeps_it(top):
    fill(top, "f")
    gfile.copy(f"{top}/f", f"{top}/f", overwrite=True)
    assert gfile.read_file_to_string(f"{top}/f") == "f"


def test_patterns_are_tensorflows(top):
    fill(top, ".h", "a1", "a]", "a-", "f[1]", "d/a2")
    for pattern, names in {
        "**": [".h", "a-", "a1", "a]", "d", "f[1]"],
        "a[^1]": ["a-", "a]"],
        r"a[0\-\]]": ["a-", "a]"],
        "*/a[[:digit:]]/": ["d/a2"],
        r"f\[1\]": ["f[1]"],
        "absent/*": [],
    }.items():
        assert gfile.glob(f"{top}/{pattern}") == [f"{top}/{name}" for name in names], pattern
    assert gfile.glob([f"{top}/?1", f"{top}/a1"]) == [f"{top}/a1"] * 2


def test_paths_may_be_bytes_or_path_like(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gfile.makedirs(os.path.dirname("f"))
    gfile.write_string_to_file(tmp_path / "f", b"abc")
    assert gfile.listdir(bytes(tmp_path)) == ["f"]
    assert gfile.glob(b"f*") == ["./f"]
    assert gfile.file_crc32(b"f", block_size=2) == "0x352441c2"
    assert gfile.join(tmp_path, b"f") == f"{tmp_path}/f"


def test_walk_reports_a_missing_top_and_can_be_pruned(tmp_path):
    errors = []
    assert list(gfile.walk(tmp_path / "absent", onerror=errors.append)) == []
    assert [isinstance(error, gfile.NotFoundError) for error in errors] == [True]
    fill(tmp_path, "skipped/f")
    assert [folders.clear() for _, folders, _ in gfile.walk(tmp_path)] == [None]


def test_rmtree_of_a_link_spares_its_target(tmp_path):
    fill(tmp_path, "kept/f")
    (tmp_path / "link").symlink_to(tmp_path / "kept")
    gfile.rmtree(tmp_path / "link")
    assert gfile.glob(f"{tmp_path}/*/*") == [f"{tmp_path}/kept/f"]


@pytest.mark.parametrize(
    ("raised", "theirs"),
    [
        (PermissionError, gfile.PermissionDeniedError),
        (TimeoutError, gfile.DeadlineExceededError),
        (ConnectionRefusedError, gfile.UnavailableError),
        (tffs.CorruptFileError, gfile.DataLossError),
        (OSError, gfile.UnknownError),
    ],
)
def test_a_failing_store_never_passes_for_an_empty_one(spy, raised, theirs):
    def fail(operation, path):
        raise path_error(raised, path)

    spy.before = fail
    for call in (gfile.isdir, gfile.exists, gfile.listdir, lambda top: list(gfile.walk(top))):
        with pytest.raises(theirs) as caught:
            call(spy.url)
        assert isinstance(caught.value, raised)


def test_schemes_and_what_they_can_do(tmp_path):
    assert {"", "file", "s3"} <= set(gfile.get_registered_schemes())
    assert gfile.has_atomic_move(tmp_path)
    assert not gfile.has_atomic_move("s3://bucket/key")
    with pytest.raises(gfile.UnimplementedError, match="nowhere"):
        gfile.isdir("nowhere://d")
    with pytest.raises(gfile.InvalidArgumentError, match="pathlib"):
        gfile.exists("s3:/bucket/key")
