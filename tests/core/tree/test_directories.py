"""Making and removing names, as `os` and `shutil` do it."""

import errno
import os
import random
import shutil
from functools import partial

import pytest

from tests.support.places import Place
from tffs.core import components_of
from tffs.plugin import path_error

STANDARD = {
    "mkdir": os.mkdir,
    "makedirs": os.makedirs,
    "remove": os.remove,
    "rmdir": os.rmdir,
    "rmtree": shutil.rmtree,
    "listdir": lambda path: sorted(os.listdir(path)),
    "exists": os.path.exists,
    "isdir": os.path.isdir,
    "isfile": os.path.isfile,
}


def outcome(call, *paths):
    try:
        return call(*paths)
    except OSError as error:
        return errno.errorcode[error.errno]


def shape(steps, root):
    return sorted((top[len(root) :], sorted(inner), sorted(files)) for top, inner, files in steps)


@pytest.mark.parametrize("seed", range(5))
def test_random_calls_on_a_disk_match_the_standard_library(local, tmp_path, seed):
    chance, twin = random.Random(seed), str(tmp_path / "twin")
    os.mkdir(twin)
    for _ in range(300):
        name, other = ("/".join(chance.choices("abc", k=chance.randint(1, 3))) for _ in range(2))
        ours, theirs = local / name, f"{twin}/{name}"
        call = chance.choice([*STANDARD, "write", "write", "copy", "rename"])
        if call in STANDARD:
            expected = outcome(STANDARD[call], theirs)
            if call == "remove" and expected == "EPERM":  # What macOS says of a directory.
                expected = "EISDIR"
            assert outcome(getattr(local.fs, call), ours) == expected, (call, name)
        elif call == "write":
            if not isinstance(outcome(local.fs.write_bytes, ours, b""), str):
                os.makedirs(os.path.dirname(theirs), exist_ok=True)
                open(theirs, "w").close()
        elif outcome(getattr(local.fs, call), ours, local / other) is None:
            os.makedirs(os.path.dirname(f"{twin}/{other}"), exist_ok=True)
            copy = shutil.copytree if os.path.isdir(theirs) else shutil.copy
            (copy if call == "copy" else os.rename)(theirs, f"{twin}/{other}")
        assert shape(os.walk(local.root), local.root) == shape(os.walk(twin), twin), (call, name)


def test_every_call_has_the_same_outcome_on_every_backend(place):
    fs = place.fs
    place.fill({"full/f": b"", "file": b""})
    for call, name, expected in [
        (fs.mkdir, "a/b", "ENOENT"),
        (fs.makedirs, "a/b", None),
        (fs.makedirs, "a/b", "EEXIST"),
        (partial(fs.makedirs, exist_ok=True), "a/b/", None),
        (partial(fs.makedirs, exist_ok=True), "file", "EEXIST"),
        (fs.mkdir, "a/c/", None),
        (fs.mkdir, "full", "EEXIST"),
        (fs.mkdir, "file/d", "ENOTDIR"),
        (fs.mkdir, "file/d/e", "ENOTDIR"),
        (fs.makedirs, "file/d/e", "ENOTDIR"),
        (fs.listdir, "a", ["b", "c"]),
        (fs.listdir, "a/b", []),
        (fs.isdir, "a/b", True),
        (fs.isfile, "a/b", False),
        (fs.exists, "file/", False),
        (fs.remove, "a/b", "EISDIR"),
        (fs.remove, "missing", "ENOENT"),
        (fs.rmdir, "a", "ENOTEMPTY"),
        (fs.rmdir, "file", "ENOTDIR"),
        (fs.rmdir, "missing", "ENOENT"),
        (fs.rmtree, "file", "ENOTDIR"),
        (fs.rmtree, "missing", "ENOENT"),
        (fs.rmdir, "a/b", None),
        (fs.rmtree, "a", None),
        (fs.isfile, "full/f", True),
        (fs.rmtree, "full/", None),
        (fs.exists, "full/f", False),
        (fs.remove, "file", None),
        (fs.listdir, "", []),
    ]:
        assert outcome(call, place / name) == expected, (call, name)


def test_removing_never_follows_a_link(local):
    local.fill({"kept/f": b"kept", "tree/f": b""})
    for name in ("link", "tree/link"):
        os.symlink(local / "kept", local / name)
    for call in (local.fs.rmtree, local.fs.rmdir):
        assert outcome(call, local / "link") == outcome(call, local / "link/") == "ENOTDIR"
    local.fs.rmtree(local / "tree")
    local.fs.remove(local / "link")
    assert (os.listdir(local.root), local.files()) == (["kept"], {"kept/f": b"kept"})


def test_thousands_of_markers_and_files_are_removed_in_batches(make_fs, objects):
    for n in range(2500):
        objects.put(f"tree/{n}/")
        objects.put(f"tree/{n}/f")
    objects.put("tree/")
    objects.put("tree2")
    make_fs().rmtree(f"{objects.url}/tree")
    assert objects.names() == ["tree2"]
    assert objects.counts() == {"list_tree": 5, "delete_many": 6, "delete": 1}


def test_a_refused_delete_is_reported_and_the_cache_stays_right(make_fs, spy):
    def refuse_b(operation, path):
        if operation == "delete" and path.endswith("/b"):
            spy.delete("d/a")  # As the other delete of the batch does, sooner or later.
            raise path_error(PermissionError, path)

    place = Place(make_fs(), spy.url)
    place.fill({"d/a": b"a", "d/b": b"b"})
    place.files()
    spy.before = refuse_b
    with pytest.raises(PermissionError) as caught:
        place.fs.rmtree(place / "d")
    assert caught.value.filename == place / "d/b"
    assert not place.fs.exists(place / "d/a")


def test_a_read_only_store_refuses_every_change_before_any_request(local, objects):
    fs, path = local.fs, f"{objects.url}/f"
    components_of(fs).locate(path).store.plugin.read_only = True
    local.fill({"f": b""})
    for call in (
        *(fs.mkdir, fs.makedirs, fs.remove, fs.rmdir, fs.rmtree),
        *(partial(fs.open, mode=mode) for mode in "wxa"),
        partial(fs.write_bytes, data=b""),
        partial(fs.copy, local / "f"),
        partial(fs.rename, local / "f"),
        partial(fs.rename, dst=local / "g"),
    ):
        assert outcome(call, path) == errno.errorcode[errno.ENOTSUP]
    assert objects.log == []
