"""Copies and renames, inside a store and between two, never lose a byte."""

import errno
import os
import threading

import pytest

from tests.support.filesystems import noise
from tests.support.markers import FULL_MARKERS, check_a_full_marker_is_kept
from tests.support.places import Place
from tffs import FileChangedError, UnsupportedError
from tffs.core import components_of, tree
from tffs.core.tree import copier
from tffs.plugin import path_error

TREE = {"f": b"one", "empty": b"", "deep/er/g": b"two", ".hidden": b"three"}


def inside(directory, files):
    return {f"{directory}/{name}": data for name, data in files.items()}


def copy_with(fs, source, target, **arguments):
    core = components_of(fs)
    tree.copy(core.tasks, core.copier, core.locate(source), core.locate(target), **arguments)


def test_a_tree_survives_a_trip_through_every_backend(local, memory, s3):
    fs = s3.fs
    local.fill(inside("start", TREE))
    fs.makedirs(local / "start/deep/hollow")
    here = local / "start"
    for there in (s3 / "a", s3 / "b/c", memory / "d", memory / "e", s3 / "f", local / "end"):
        fs.rename(here, there)
        assert not fs.exists(here)
        here = there
    assert local.files() == inside("end", TREE)
    assert os.listdir(local / "end/deep/hollow") == []


def test_dst_is_the_exact_name_and_nothing_is_replaced_unasked(place):
    files = {"a": b"a", "b": b"b", "d/f": b"f", "e/g": b"g"}
    place.fill(files)
    for call in (place.fs.copy, place.fs.rename):
        for source, target, overwrite, error in [
            ("missing", "new", True, FileNotFoundError),
            ("a", "b", False, FileExistsError),
            ("a", "d", False, FileExistsError),
            ("a", "d", True, IsADirectoryError),
            ("a", "new/", True, IsADirectoryError),
            ("d", "a", True, NotADirectoryError),
            ("d", "e", True, FileExistsError),
        ]:
            with pytest.raises(error):
                call(place / source, place / target, overwrite=overwrite)
    assert place.files() == files
    place.fs.mkdir(place / "hollow")
    place.fs.copy(place / "d", place / "hollow", overwrite=True)
    place.fs.copy(place / "b", place / "new/b")
    place.fs.rename(place / "a", place / "b", overwrite=True)
    assert place.files() == {"b": b"a", "d/f": b"f", "e/g": b"g", "hollow/f": b"f", "new/b": b"b"}


def test_onto_or_into_itself_loses_nothing(place):
    place.fill({"d/sub/f": b"f"})
    for call in (place.fs.copy, place.fs.rename):
        for source, target in (("d", "d/"), ("d/sub/f", "d/sub/f")):
            call(place / source, place / target, overwrite=True)
            with pytest.raises(FileExistsError):
                call(place / source, place / target)
        for source, target in (("d", "d/sub/in"), ("d/", "d/sub"), ("d/sub", "d")):
            with pytest.raises(OSError, match=r"into itself|never merge"):
                call(place / source, place / target, overwrite=True)
    assert place.files() == {"d/sub/f": b"f"}


def test_another_spelling_of_the_same_name_loses_nothing(local, s3):
    local.fill({"d/f": b"f"})
    s3.fill({"f": b"f"})
    os.symlink("d/f", local / "link")
    os.symlink("d", local / "alias")
    for other in (local / "d/../d/f", f"file://{local / 'd/f'}", local / "link", local / "alias/f"):
        local.fs.rename(local / "d/f", other, overwrite=True)
        local.fs.rename(other, local / "d/f", overwrite=True)
    with pytest.raises(OSError, match="into itself"):
        local.fs.copy(local / "d", local / "alias/inner")
    s3.fs.rename(s3 / "f", (s3 / "f").replace("s3:", "s3a:"), overwrite=True)
    assert local.files("d") == s3.files() == {"f": b"f"}


def test_renaming_leaves_names_with_the_same_start_alone(place):
    place.fill({"ckpt-1/f": b"1", "ckpt-10/f": b"10", "ckpt-1.json": b"{}"})
    place.fs.rename(place / "ckpt-1", place / "ckpt-11")
    assert place.files() == {"ckpt-11/f": b"1", "ckpt-10/f": b"10", "ckpt-1.json": b"{}"}


def test_a_copy_inside_s3_moves_no_bytes_through_us_and_is_never_stale(s3, bucket):
    s3.fill({"f": b"cached"})
    s3.files()
    bucket.put("f", noise(100_000))
    before = s3.fs.metrics()
    s3.fs.copy(s3 / "f", s3 / "g")
    after = s3.fs.metrics()
    assert all(after[name] == before[name] for name in ("bytes_served", "bytes_written"))
    assert bucket.get("g") == noise(100_000)


def test_a_large_file_streams_between_stores_and_reports_progress(local, objects, monkeypatch):
    monkeypatch.setattr(copier, "_COPY_BYTES", 1_500_000)
    data = noise(7_000_001)
    local.fill({"a": data})
    here = local / "a"
    for there in (f"{objects.url}/b", local / "c", local / "d"):
        counts = []
        copy_with(local.fs, here, there, overwrite=False, progress=counts.append)
        assert sum(counts) == len(data)
        here = there
    assert local.fs.read_bytes(here) == data


def test_progress_counts_only_what_the_store_has(local, objects):
    counts, early = [], []
    objects.before = lambda operation, path: operation == "part" and early.append(sum(counts))
    local.fill({"f": bytes(objects.part_size + 1)})
    copy_with(local.fs, local / "f", f"{objects.url}/f", overwrite=False, progress=counts.append)
    assert min(early) == 0
    assert sorted(filter(None, counts)) == [1, objects.part_size]


@pytest.mark.parametrize("name", ["tree", "tree/b"])
def test_a_failed_copy_deletes_no_source(make_fs, objects, name):
    def refuse_b(operation, path):
        if operation == "put" and path.endswith("b"):
            raise path_error(PermissionError, path)

    place = Place(make_fs(), objects.url)
    place.fill({"tree/a": b"a", "tree/b": b"b"})
    objects.before = refuse_b
    with pytest.raises(PermissionError):
        place.fs.rename(place / name, place / f"moved/{name}")
    assert place.files("tree") == {"a": b"a", "b": b"b"}


@pytest.mark.parametrize(("moved", "changed"), [("d/f", "d/f"), ("d", "d/f"), ("d", "d/added")])
def test_a_write_during_a_rename_is_not_deleted(make_fs, objects, moved, changed):
    objects.put("d/f", b"old")
    objects.before = lambda operation, path: operation == "put" and objects.put(changed, b"new")
    with pytest.raises(FileChangedError):
        make_fs().rename(f"{objects.url}/{moved}", f"{objects.url}/target")
    assert objects.get(changed) == b"new"


def test_a_source_that_is_replaced_before_it_is_read_is_copied_anew(local, objects):
    changes = [b"newer"]
    objects.put("f", b"old")
    objects.before = lambda operation, path: (
        operation == "read" and changes and objects.put("f", changes.pop())
    )
    local.fs.rename(f"{objects.url}/f", local / "f")
    assert (local.files(), objects.names()) == ({"f": b"newer"}, [])


def test_a_target_that_appears_during_a_rename_is_not_replaced(make_fs, objects):
    objects.put("a", b"a")
    objects.before = lambda operation, path: operation == "put" and objects.put("b", b"b")
    with pytest.raises(FileExistsError):
        make_fs().rename(f"{objects.url}/a", f"{objects.url}/b")
    assert (objects.get("a"), objects.get("b")) == (b"a", b"b")


def test_two_keys_that_a_disk_takes_for_one_stop_a_move(local, objects):
    """A disk that ignores case is played by a link from one spelling to the other."""

    def alias(operation, path):
        if operation == "list_tree" and not os.path.exists(local / "target"):
            os.makedirs(local / "target/a")
            os.symlink("a", local / "target/A")

    objects.put("d/A/f", b"upper")
    objects.put("d/a/f", b"lower")
    objects.before = alias
    with pytest.raises(FileExistsError):
        local.fs.rename(f"{objects.url}/d", local / "target")
    assert objects.names() == ["d/A/f", "d/a/f"]


def test_moving_thousands_of_markers_writes_only_those_of_empty_directories(make_fs, objects):
    for n in range(1000):
        objects.put(f"old/{n}/")
        objects.put(f"old/{n}/hollow/")
    make_fs().rename(f"{objects.url}/old", f"{objects.url}/new")
    assert objects.names() == sorted(f"new/{n}/hollow/" for n in range(1000))
    assert objects.counts()["put"] == 1000
    assert len(objects.log) <= 1015


@pytest.mark.parametrize("marker", FULL_MARKERS)
def test_bytes_in_a_folder_marker_are_never_lost(s3, bucket, tmp_path, marker):
    check_a_full_marker_is_kept(s3.fs, bucket, tmp_path, marker)


@pytest.mark.parametrize("marker", ["old/", "old/inner/"])
def test_a_marker_that_is_filled_during_a_move_is_not_deleted(make_fs, objects, marker):
    objects.put("old/f", b"f")
    objects.before = lambda operation, path: operation == "put" and objects.put(marker, b"bytes")
    with pytest.raises(UnsupportedError, match="marker holds bytes"):
        make_fs().rename(f"{objects.url}/old", f"{objects.url}/new")
    assert objects.get(marker) == b"bytes"


def test_ctrl_c_stops_the_copies_that_other_threads_are_making(make_fs, objects):
    started, gate, ended = threading.Event(), threading.Event(), threading.Event()

    def step_in(operation, path):
        if operation == "read" and path.endswith("a"):
            started.wait(30)
            raise KeyboardInterrupt
        if operation == "read":
            started.set()
            gate.wait(30)
        elif operation in ("abort", "put") and path.endswith("b"):
            ended.set()

    objects.put("old/a", b"a")
    objects.put("old/b", b"b")
    objects.before = step_in
    with pytest.raises(KeyboardInterrupt):
        make_fs().rename(f"{objects.url}/old", f"{objects.url}/new")
    gate.set()
    assert ended.wait(30)
    assert objects.names() == ["old/a", "old/b"] and "put" not in objects.counts()


def test_a_merge_replaces_files_but_never_its_own_source(place):
    place.fill({"a/f": b"new", "a/a/f": b"inner", "b/f": b"old", "b/g": b"kept"})
    copy_with(place.fs, place / "a", place / "b", overwrite=True, merge=True)
    assert place.files("b") == {"f": b"new", "a/f": b"inner", "g": b"kept"}
    with pytest.raises(OSError, match="its own source"):
        copy_with(place.fs, place / "a", place.root, overwrite=True, merge=True)
    assert place.files("a") == {"f": b"new", "a/f": b"inner"}


def test_moving_a_tree_off_a_disk_copies_what_links_lead_to_and_keeps_it(local, memory):
    local.fill({"outside/f": b"f", "tree/g": b"g"})
    os.symlink("../outside", local / "tree/folder")
    os.symlink("../outside/f", local / "tree/file")
    local.fs.rename(local / "tree", memory / "tree")
    assert memory.files("tree") == {"folder/f": b"f", "file": b"f", "g": b"g"}
    assert local.files() == {"outside/f": b"f"}


@pytest.mark.parametrize(
    ("make", "number"),
    [
        (os.mkfifo, errno.ENOTSUP),
        (lambda path: os.symlink("nowhere", path), errno.ENOTSUP),
        (lambda path: os.symlink(".", path), errno.ELOOP),
    ],
)
def test_a_tree_that_cannot_be_copied_is_refused_before_anything_is_written(local, make, number):
    local.fill({"tree/f": b"f"})
    make(local / "tree/odd")
    with pytest.raises(OSError) as caught:
        local.fs.copy(local / "tree", local / "copy")
    assert (caught.value.errno, caught.value.filename) == (number, local / "tree/odd")
    assert os.listdir(local.root) == ["tree"]


@pytest.mark.parametrize(
    "keys", [["../y"], ["a/../../y"], ["../"], ["p", "p/f"], ["a/x", "a//x"], ["a/."], ["a\0"]]
)
def test_keys_that_do_not_fit_a_disk_are_refused_before_anything_is_written(local, objects, keys):
    for key in ["fine", *keys]:
        objects.put(f"d/{key}", b"data")
    with pytest.raises(UnsupportedError):
        local.fs.rename(f"{objects.url}/d", local / "in/target")
    assert os.listdir(local.root) == []
    assert len(objects.names()) == 1 + len(keys)


def test_a_key_with_a_leading_slash_stays_inside_the_target(local, objects):
    objects.put("d//etc/x", b"x")
    local.fs.copy(f"{objects.url}/d", local / "target")
    assert local.files() == {"target/etc/x": b"x"}
