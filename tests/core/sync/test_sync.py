import errno
import hashlib
import logging
import os
import random
import shutil
import tempfile
import uuid
from fnmatch import fnmatchcase
from pathlib import Path

import numpy
import pytest

import tffs
from tests.support.places import Place
from tffs.core import components_of
from tffs.core.sync import comparing, records


@pytest.fixture(autouse=True)
def record_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tffs" / "sync"


@pytest.fixture
def fs(local):
    return local.fs


def names(paths, top):
    return [path.removeprefix(top + "/") for path in paths]


def synced(fs, source, target, **options):
    """The names that were copied, and those that were deleted."""
    result = fs.sync(source, target, **options)
    return names(result.copied, target), names(result.deleted, target)


def rewrite_keeping_time(path, data):
    before = os.stat(path)
    Path(path).write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("direction", ["up", "down", "within"])
def test_only_what_differs_is_copied(place, tmp_path, direction):
    disk = Place(place.fs, str(tmp_path / "disk"))
    source = disk if direction == "up" else Place(place.fs, place / "from")
    target = disk if direction == "down" else Place(place.fs, place / "to")
    source.fill({"same": b"1", "a/resized": b"22", "a/b/rewritten": b"333", "empty": b""})
    first = place.fs.sync(source.root, target.root)
    assert (len(first.copied), first.deleted, first.bytes_copied) == (4, [], 6)
    assert synced(place.fs, source.root, target.root) == ([], [])
    assert synced(place.fs, target.root, source.root) == ([], [])

    source.fill({"a/resized": b"2", "a/b/rewritten": b"444", "new": b"5"})
    target.fill({"extra": b"6"})
    copied, deleted = synced(place.fs, source.root, target.root)
    assert (copied, deleted) == (["a/b/rewritten", "a/resized", "new"], [])
    assert synced(place.fs, source.root, target.root, delete=True) == ([], ["extra"])
    assert target.files() == source.files()


def test_the_function_uses_the_default_filesystem(local):
    local.fill({"a/f": b"1"})
    assert tffs.sync(Path(local / "a"), Path(local / "b")).copied == [local / "b/f"]


def test_a_sync_with_nothing_to_do_only_lists(local, objects):
    local.fill({f"d{i}/f": b"x" for i in range(5)})
    local.fs.sync(local.root, objects.url)
    objects.log.clear()
    served = local.fs.metrics()["bytes_served"]
    assert synced(local.fs, local.root, objects.url, delete=True) == ([], [])
    assert objects.counts() == {"list_tree": 1}
    assert local.fs.metrics()["bytes_served"] == served


# A wrong skip.


@pytest.mark.parametrize("changed", ["source", "target"])
def test_a_rewrite_with_the_same_size_and_time_is_copied(place, tmp_path, changed):
    disk = Place(place.fs, str(tmp_path / "disk"))
    source, target = (disk, place) if changed == "source" else (place, disk)
    source.fill({"f": b"one"})
    place.fs.sync(source.root, target.root)
    rewrite_keeping_time(disk / "f", b"two")
    assert synced(place.fs, source.root, target.root) == (["f"], [])
    assert target.files() == {"f": b"two" if changed == "source" else b"one"}


@pytest.mark.parametrize("top", [None, *filter(os.path.isdir, ["/dev/shm"])])
@pytest.mark.parametrize("changed", ["source", "target"])
def test_writes_through_an_open_memory_map_are_seen(fs, tmp_path, top, changed):
    with tempfile.TemporaryDirectory(dir=top or tmp_path) as folder:
        disk = Place(fs, folder)
        disk.fill({"source/f": b"\0", "target/f": b"\0"})
        mapped = numpy.memmap(disk / f"{changed}/f", "u1", "r+")
        mapped[0] = 0
        for _ in range(1 if changed == "target" else 3):
            fs.sync(disk / "source", disk / "target")
            mapped += 1
            assert synced(fs, disk / "source", disk / "target") == (["f"], [])
            assert disk.files("source") == disk.files("target")
        assert synced(fs, disk / "source", disk / "target") == ([], [])


def test_an_older_directory_that_takes_a_newer_ones_name_is_copied(place, tmp_path):
    disk = Place(place.fs, str(tmp_path / "disk"))
    disk.fill({"old/f": b"old", "best/f": b"new"})
    os.utime(disk / "old/f", (1, 1))
    place.fs.sync(disk / "best", place.root)
    shutil.rmtree(disk / "best")
    os.rename(disk / "old", disk / "best")
    place.fs.sync(disk / "best", place.root)
    assert place.files() == {"f": b"old"}


def test_a_target_from_the_future_is_not_taken_for_current(place, tmp_path):
    place.fill({"f": b"one"})
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk/f").write_bytes(b"two")
    os.utime(tmp_path / "disk/f", (4e9, 4e9))
    place.fs.sync(place.root, tmp_path / "disk")
    assert (tmp_path / "disk/f").read_bytes() == b"one"


def test_a_change_that_the_stat_cache_hides_is_seen(local, objects):
    objects.put("f", b"one")
    local.fs.sync(objects.url, local.root)
    local.fs.read_bytes(objects.url + "/f")
    objects.put("f", b"two")
    local.fs.sync(objects.url, local.root)
    assert local.files() == {"f": b"two"}


def test_a_file_that_changes_while_it_is_sent_is_sent_again(local, objects):
    local.fill({"f": b"one"})
    objects.before = lambda operation, path: (
        operation == "put" and rewrite_keeping_time(local / "f", b"two")
    )
    local.fs.sync(local.root, objects.url)
    assert objects.get("f") == b"one"
    objects.before = lambda operation, path: None
    local.fs.sync(local.root, objects.url)
    assert objects.get("f") == b"two"


@pytest.mark.parametrize(
    ("ctimes", "wait"),
    [([100.001], 0.02), ([100], 1.999), ([90.5, 90], 0), ([5000.5], 0.02), ([99, 99.5], 0.999)],
)
def test_a_file_is_read_only_after_the_tick_of_its_last_change(fs, monkeypatch, ctimes, wait):
    waits, location = [], components_of(fs).locate("f")
    files = [comparing.File(location, None, round(ctime * 1000) * 10**6) for ctime in ctimes]
    with monkeypatch.context() as patch:
        patch.setattr(comparing.time, "time", lambda: 100.001)
        patch.setattr(comparing.time, "sleep", waits.append)
        comparing.wait_for_clock_tick(files)
    assert waits == [pytest.approx(wait)]


def put_with_version(objects, name, data, version, mtime_ns=0):
    objects.put(name)
    objects.objects[f"{objects.url}/{name}"] = data, tffs.Stat(len(data), mtime_ns, False, version)


def test_a_store_whose_version_is_a_whole_second_is_read_after_it(local, objects, monkeypatch):
    def rewrite_within(seconds):
        if seconds >= 1:
            put_with_version(objects, "f", b"two", "7", 7 * 10**9)

    put_with_version(objects, "f", b"one", "7", 7 * 10**9)
    plugin = components_of(local.fs).locate(objects.url).store.plugin
    monkeypatch.setattr(plugin, "read_only", True)
    monkeypatch.setattr(comparing.time, "sleep", rewrite_within)
    local.fs.sync(objects.url, local.root)
    assert local.files() == {"f": b"two"}


def test_an_etag_of_zeros_is_not_taken_for_a_version(local, objects):
    for data in b"one", b"two":
        put_with_version(objects, "f", data, "0" * 32 + "-1")
        local.fs.sync(objects.url, local.root)
        assert local.files() == {"f": data}


def put_in_parts(bucket, key, parts):
    where = {"Bucket": bucket.name, "Key": key}
    where["UploadId"] = bucket.client.create_multipart_upload(**where)["UploadId"]
    sent = [
        {"PartNumber": n, "ETag": bucket.client.upload_part(PartNumber=n, Body=p, **where)["ETag"]}
        for n, p in enumerate(parts, 1)
    ]
    bucket.client.complete_multipart_upload(MultipartUpload={"Parts": sent}, **where)


def test_with_no_record_checksums_decide(s3, bucket, tmp_path):
    disk, part = Place(s3.fs, str(tmp_path / "disk")), bytes(5 << 20)
    bucket.put("same", b"one")
    bucket.put("other", b"one")
    put_in_parts(bucket, "one part", [b"one"])
    put_in_parts(bucket, "same parts", [part, b"one"])
    put_in_parts(bucket, "other parts", [part, b"one"])
    disk.fill({"same": b"one", "other": b"two", "one part": b"one"})
    disk.fill({"same parts": part + b"one", "other parts": part + b"two"})
    for source, target in (disk, s3), (s3, disk):
        copied, _ = synced(s3.fs, source.root, target.root, dry_run=True)
        assert copied == ["other", "other parts"]
    bucket.put("copy/same", b"one")
    bucket.put("copy/other", b"two")
    copied, _ = synced(s3.fs, s3 / "copy", s3.root, dry_run=True)
    assert copied == ["other"]


def test_with_no_record_and_no_checksum_a_file_is_copied_once(local, objects):
    local.fill({"f": b"one"})
    objects.put("f", b"one")
    assert synced(local.fs, local.root, objects.url) == (["f"], [])
    assert synced(local.fs, local.root, objects.url) == ([], [])


def test_equal_versions_of_another_store_are_not_taken_for_checksums(fs, objects):
    for name, data in {"a/f": b"one", "b/f": b"two"}.items():
        put_with_version(objects, name, data, hashlib.md5(b"one").hexdigest())
    fs.sync(objects.url + "/a", objects.url + "/b")
    assert objects.get("b/f") == b"one"


@pytest.mark.parametrize("damage", [b"", b'{"f": "', b"7", b'{"f": 7}', b"\xff"])
def test_a_damaged_record_is_ignored(local, record_folder, damage):
    local.fill({"a/f": b"one", "a/g": b"one"})
    local.fs.sync(local / "a", local / "b")
    (record,) = record_folder.iterdir()
    record.write_bytes(damage)
    local.fill({"a/f": b"two"})
    assert synced(local.fs, local / "a", local / "b") == (["f"], [])


def test_a_record_that_cannot_be_written_is_a_warning(local, tmp_path, caplog):
    (tmp_path / "cache").touch()
    local.fill({"a/f": b"one"})
    assert synced(local.fs, local / "a", local / "b") == (["f"], [])
    assert [entry.levelno for entry in caplog.records] == [logging.WARNING]


def test_records_that_are_long_unused_are_removed(local, record_folder):
    local.fill({"a/f": b"one"})
    local.fs.sync(local / "a", local / "b")
    (old,) = record_folder.iterdir()
    local.fs.sync(local / "a", local / "c")
    os.utime(old, (1, 1))
    local.fs.sync(local / "a", local / "d")
    assert len(list(record_folder.iterdir())) == 2 and not old.exists()


# Interruptions.


def test_a_failed_sync_deletes_nothing_and_the_next_goes_on(make_fs, local, objects):
    local.fill(dict.fromkeys("abc", b"x"))
    objects.put("extra")

    def refuse_c(operation, path):
        if operation == "put" and path.endswith("/c"):
            raise PermissionError(errno.EACCES, "Denied", path)

    objects.before, fs = refuse_c, make_fs(max_connections=1)
    with pytest.raises(PermissionError):
        fs.sync(local.root, objects.url, delete=True)
    assert objects.names() == ["a", "b", "extra"]
    objects.before = lambda operation, path: None
    assert synced(fs, local.root, objects.url, delete=True) == (["c"], ["extra"])


def test_the_record_is_saved_on_the_way(make_fs, local, objects, record_folder, monkeypatch):
    monkeypatch.setattr(records, "_SAVE_SECONDS", -1)
    local.fill(dict.fromkeys("ab", b"x"))
    saved = []
    objects.before = lambda operation, _: (
        operation == "put" and saved.append(record_folder.exists())
    )
    make_fs(max_connections=1).sync(local.root, objects.url)
    assert saved == [False, True]


def test_a_file_that_vanishes_is_an_error_once_the_others_are_copied(make_fs, local, objects):
    for name in "abc":
        objects.put(name, b"x")
    local.fill({"extra": b""})
    objects.before = lambda operation, _: operation == "read" and objects.delete(objects.url + "/a")
    with pytest.raises(FileNotFoundError, match="/a"):
        make_fs(max_connections=1).sync(objects.url, local.root, delete=True)
    assert sorted(local.files()) == ["b", "c", "extra"]


# A wrong delete.


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("missing", {}, "No such file"),
        ("empty", {}, "has no files"),
        ("src", {"include": "*.pt"}, "no files that the filters select"),
        ("dst", {}, "is the source"),
        ("dst/", {}, "is the source"),
        ("", {}, "lies inside it"),
        ("dst/sub", {}, "holds the source"),
    ],
)
def test_delete_is_refused_for_a_doubtful_source(place, source, options, cause):
    files = {"src/a": b"1", "dst/b.pt": b"2", "dst/sub/c": b"3"}
    place.fill(files)
    place.fs.makedirs(place / "empty/inner")
    with pytest.raises(OSError, match=cause):
        place.fs.sync(place / source, place / "dst", delete=True, **options)
    assert place.files() == files


def test_delete_is_refused_for_a_source_that_cannot_be_listed_whole(local, spy):
    spy.put("a", b"1")
    spy.put("sub/b", b"2")
    local.fill({"sub/b": b"2"})
    for error in PermissionError, FileNotFoundError:

        def refuse(operation, path, error=error):
            if path.endswith("/sub/"):
                raise error(errno.EIO, "Refused", path)

        spy.before = refuse
        with pytest.raises(error):
            local.fs.sync(spy.url, local.root, delete=True)
        assert local.files() == {"sub/b": b"2"}


@pytest.mark.parametrize(
    "source", ["link", "dst/../dst/sub", "./dst//sub/", "dst/out", "file://{}"]
)
def test_nesting_is_found_under_any_spelling(local, monkeypatch, source):
    files = {"dst/sub/a": b"1", "dst/b": b"2", "other/c": b"3"}
    local.fill(files)
    monkeypatch.chdir(local.root)
    os.symlink("dst/sub", "link")
    os.symlink("../other", "dst/out")
    with pytest.raises(OSError, match="holds the source"):
        local.fs.sync(source.format(local / "dst/sub"), local / "dst", delete=True)
    assert local.files() == files


def test_nesting_is_found_under_another_scheme(s3):
    s3.fill({"d/sub/a": b"1"})
    for spelling in "s3a://", "tffs://s3/", "S3://":
        with pytest.raises(OSError, match="holds the source"):
            s3.fs.sync((s3 / "d/sub").replace("s3://", spelling), s3 / "d", delete=True)


def test_a_name_that_only_starts_alike_is_not_nested_or_touched(place):
    place.fill({"run/a": b"1", "run2/b": b"2", "run22/c": b"3"})
    assert synced(place.fs, place / "run", place / "run2", delete=True) == (["a"], ["b"])
    assert sorted(place.files()) == ["run/a", "run2/a", "run22/c"]


def test_an_empty_path_is_not_the_working_directory(local, monkeypatch):
    local.fill({"a/f": b"1", "b/g": b"2"})
    monkeypatch.chdir(local / "b")
    with pytest.raises(FileNotFoundError):
        local.fs.sync(local / "a", "", delete=True)
    assert local.files("b") == {"g": b"2"}


def test_a_source_inside_the_target_may_not_be_overwritten(place):
    place.fill({"d/a/f": b"1", "d/a/a/f": b"22"})
    with pytest.raises(OSError, match="its own source"):
        place.fs.sync(place / "d/a", place / "d")
    assert synced(place.fs, place / "d/a/a", place / "d") == (["f"], [])


def test_keys_that_a_disk_spells_otherwise_are_not_extra(local, objects):
    for name in "a//b", "./c", "/d", "e \n%+é":
        objects.put(name, b"x")
    local.fs.sync(objects.url, local.root)
    assert synced(local.fs, objects.url, local.root, delete=True) == ([], [])
    assert sorted(local.files()) == ["a/b", "c", "d", "e \n%+é"]


@pytest.mark.parametrize("keys", [["../x"], ["a/b", "a//b"], ["a", "a/b"], ["full/"]])
def test_keys_that_a_disk_cannot_hold_are_refused_before_any_change(local, objects, keys):
    for name in "0", *keys:
        objects.put(name, b"x")
    local.fill({"to/extra": b""})
    with pytest.raises(tffs.UnsupportedError):
        local.fs.sync(objects.url, local / "to", delete=True)
    assert local.files() == {"to/extra": b""}


def test_odd_keys_stay_as_they_are_between_stores(fs, objects):
    keys = ["../x", "/y", "a", "a//b", "a/b", "empty/"]
    for name in keys:
        objects.put("from/" + name, b"" if name.endswith("/") else name.encode())
    for name in "/z", "a/./b", "gone/":
        objects.put("to/" + name)
    fs.sync(objects.url + "/from", objects.url + "/to", delete=True)
    assert objects.names() == [f"{top}/{name}" for top in ("from", "to") for name in keys]
    assert synced(fs, objects.url + "/from", objects.url + "/to", delete=True) == ([], [])


def test_an_extra_file_that_is_rewritten_during_the_sync_is_kept(local, objects):
    objects.put("A", b"new")
    local.fill({"a": b"old"})
    objects.before = lambda operation, _: operation == "read" and local.fill({"a": b"new"})
    assert synced(local.fs, objects.url, local.root, delete=True) == (["A"], [])


def test_two_names_that_a_disk_may_confuse_never_replace_each_other(make_fs, local, objects):
    objects.put("A", b"1")
    objects.put("a", b"2")
    objects.before = lambda _, path: path.endswith("/a") and os.link(local / "A", local / "a")
    with pytest.raises(FileExistsError):
        make_fs(max_connections=1).sync(objects.url, local.root)


# Links, directories and single files.


def test_links_in_the_target_are_replaced_and_never_followed(local):
    outside = {"outside/f": b"kept", "outside/g": b"kept"}
    local.fill({**outside, "src/file": b"new!", "src/dir/f": b"new!", "src/pipe": b""})
    os.mkdir(local / "dst")
    os.mkfifo(local / "dst/pipe")
    for name, to in {"file": "outside/f", "dir": "outside", "extra": "outside", "no": "no"}.items():
        os.symlink(local / to, local / f"dst/{name}")
    with pytest.raises(FileExistsError, match="dst/dir"):
        local.fs.sync(local / "src", local / "dst")
    copied, deleted = synced(local.fs, local / "src", local / "dst", delete=True)
    assert (copied, deleted) == (["dir/f", "file", "pipe"], ["dir", "extra", "no"])
    assert local.files("dst") == local.files("src")
    assert local.files("outside") == {"f": b"kept", "g": b"kept"}


def test_a_link_in_the_target_is_not_current_for_what_it_leads_to(local):
    local.fill({"src/f": b"one", "dst/extra": b"one"})
    os.symlink("extra", local / "dst/f")
    local.fs.sync(local / "src", local / "dst", delete=True)
    assert local.files("dst") == {"f": b"one"}


def test_links_in_the_source_are_followed(local):
    local.fill({"blobs/1": b"one", "blobs/2": b"two", "src/plain": b""})
    os.symlink("../blobs", local / "src/all")
    for blob, data in ("1", b"one"), ("2", b"two"):
        Path(local / "src/model").unlink(missing_ok=True)
        os.symlink(f"../blobs/{blob}", local / "src/model")
        local.fs.sync(local / "src", local / "dst")
        assert local.files("dst") == {"all/1": b"one", "all/2": b"two", "model": data, "plain": b""}


def test_a_file_that_the_source_links_to_is_not_deleted(local):
    local.fill({"dst/data": b"1", "src/a": b""})
    os.symlink("../dst/data", local / "src/link")
    with pytest.raises(OSError, match="its own source"):
        local.fs.sync(local / "src", local / "dst", delete=True)


def test_a_broken_link_or_a_loop_is_an_error_unless_it_is_excluded(local):
    local.fill({"src/a.pt": b"1", "src/env/b": b"", "dst/mount/b.pt": b"2"})
    os.symlink("nowhere", local / "src/mount")
    os.symlink("..", local / "src/env/loop")
    for options, cause in ({}, "loop"), ({"exclude": "env", "include": "*.pt"}, "leads nowhere"):
        with pytest.raises(OSError, match=cause):
            local.fs.sync(local / "src", local / "dst", delete=True, **options)
    local.fs.sync(local / "src", local / "dst", delete=True, exclude=["env", "mount"])
    assert local.files("dst") == {"a.pt": b"1", "mount/b.pt": b"2"}


def test_empty_directories_are_made_and_removed(place):
    place.fill({"src/a": b"", "dst/gone/deep/b": b""})
    for name in "src/new/deep", "dst/old/deep", "dst/spared":
        place.fs.makedirs(place / name)
    place.fs.sync(place / "src", place / "dst", delete=True, exclude="spared")
    assert place.fs.listdir(place / "dst") == ["a", "new", "spared"]
    assert place.fs.isdir(place / "dst/new/deep")


def test_a_single_file_goes_where_cp_would_put_it(place):
    place.fill({"f": b"1", "d/other": b""})
    for target, path in {"g": "g", "d": "d/f", "new/": "new/f"}.items():
        assert place.fs.sync(place / "f", place / target, delete=True).copied == [place / path]
        assert place.fs.sync(place / "f", place / target).copied == []
    assert place.fs.sync(place / "f", place / "h", exclude="f").copied == []
    with pytest.raises(NotADirectoryError):
        place.fs.sync(place / "d", place / "f")
    assert sorted(place.files()) == ["d/f", "d/other", "f", "g", "new/f"]


# Against a model.


def clash(one, other):
    return one.startswith(other + "/") or other.startswith(one + "/")


def model_sync(source, target, include, exclude, delete):
    """The target's files afterwards, or None if the sync is refused."""

    def is_selected(name):
        left_out = exclude and (fnmatchcase(name, exclude) or fnmatchcase(name, exclude + "/*"))
        return fnmatchcase(name, include or "*") and not left_out

    wanted = {name: data for name, data in source.items() if is_selected(name)}
    kept = {
        name: data
        for name, data in target.items()
        if name in wanted or not (delete and is_selected(name))
    }
    if (delete and not wanted) or any(clash(one, other) for one in wanted for other in kept):
        return None
    return kept | wanted


@pytest.mark.parametrize("kinds", ["disk store", "store store", "disk disk"])
def test_random_changes_and_syncs_agree_with_a_model(fs, tmp_path, objects, record_folder, kinds):
    rng = random.Random(kinds)
    roots = {"disk": str(tmp_path), "store": objects.url}
    sides = [Place(fs, f"{roots[kind]}/{uuid.uuid4().hex}") for kind in kinds.split()]
    for side in sides:
        side.fill({"a": b"0"})
    for _ in range(40):
        for side in rng.choices(sides, k=3):
            name = "/".join(rng.choices(["a", "b", "c.pt"], k=rng.randint(1, 3)))
            for other in (other for other in side.files() if clash(name, other)):
                fs.remove(side / other)
            if os.path.isdir(side / name):
                fs.rmtree(side / name)
            side.fill({name: rng.choice([b"0", b"1", b"22"])})
        if rng.random() < 0.1:
            shutil.rmtree(record_folder, ignore_errors=True)
        source, target = rng.sample(sides, 2)
        for side in sides:  # The model has no empty directories.
            for directory, _, _ in os.walk(side.root, topdown=False):
                if not os.listdir(directory):
                    os.rmdir(directory)
        options = {
            "include": rng.choice([None, None, "a/*"]),
            "exclude": rng.choice([None, None, "b", "*.pt"]),
            "delete": rng.random() < 0.6,
        }
        files, before = source.files(), target.files()
        expected = model_sync(files, before, **options)
        if expected is None:
            with pytest.raises(OSError, match=r"in the way|Refusing to delete"):
                fs.sync(source.root, target.root, **options)
            assert target.files() == before
            continue
        planned = fs.sync(source.root, target.root, dry_run=True, **options)
        assert target.files() == before
        assert fs.sync(source.root, target.root, **options) == planned
        assert (source.files(), target.files()) == (files, expected)
        assert names(planned.deleted, target.root) == sorted(before.keys() - expected.keys())
        assert synced(fs, source.root, target.root, **options) == ([], [])
