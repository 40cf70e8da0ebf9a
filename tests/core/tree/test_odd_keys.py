"""Odd but ordinary keys work in every call."""

import glob
import sys

import pytest

KEYS = ["a #1", "a?b", "a+b", "100%25", "f[1].txt", "\u00e9", "e\u0301"]


def test_odd_names_work_in_every_call(place):
    fs = place.fs
    # A Mac's disk takes the two forms of é for one name.
    keys = KEYS[:-1] if sys.platform == "darwin" and "://" not in place.root else KEYS
    for key in keys:
        fs.mkdir(place / key)
        with fs.open(place / f"{key}/{key}", "x", encoding="utf-8") as file:
            file.write(key)
    assert fs.listdir(place.root) == sorted(keys)
    assert fs.glob(place / "*/*") == sorted(place / f"{key}/{key}" for key in keys)
    for key in keys:
        path = place / f"{key}/{key}"
        assert fs.glob(place / glob.escape(f"{key}/{key}")) == [path]
        fs.copy(path, path + key)
        fs.remove(path)
        fs.rename(place / key, place / f"moved/{key}")
    assert place.files() == {f"moved/{key}/{key}{key}": key.encode() for key in keys}
    fs.rmtree(place / "moved")
    assert fs.listdir(place.root) == []


@pytest.fixture(params=["memory", "s3"])
def store(request):
    return request.getfixturevalue(request.param)


def test_a_file_wins_over_a_prefix_and_both_stay_readable(store):
    fs = store.fs
    store.fill({"d/p": b"file", "d/p/f": b"inner"})
    assert fs.isfile(store / "d/p") and not fs.isdir(store / "d/p") and fs.isdir(store / "d/p/")
    assert (fs.listdir(store / "d"), fs.listdir(store / "d/p")) == (["p"], ["f"])
    assert fs.glob(store / "d/**/*") == [store / "d/p", store / "d/p/f"]
    fs.rename(store / "d", store / "e")
    assert store.files() == {"e/p": b"file", "e/p/f": b"inner"}
    fs.rename(store / "e/p", store / "e/q")
    assert store.files() == {"e/q": b"file", "e/p/f": b"inner"}


def test_doubled_slashes_and_dots_are_part_of_the_key(store):
    fs = store.fs
    files = {"/x": b"doubled", "x": b"single", "../y": b"dots"}
    store.fill({f"d/{name}": data for name, data in files.items()})
    assert store.files("d") == files
    assert fs.listdir(store / "d") == ["..", "x"]
    assert fs.listdir(store / "d//") == ["x"]
    assert fs.glob(store / "d/**/x") == [store / "d//x", store / "d/x"]
    assert fs.glob(store / "d/**") == [store / "d/", store / "d//x", store / "d/x"]
    fs.rename(store / "d", store / "e")
    assert store.files() == {f"e/{name}": data for name, data in files.items()}
    fs.rmtree(store / "e")
    assert fs.listdir(store.root) == []


def test_a_consoles_folder_markers_are_directories(s3, bucket):
    for key in ("d/", "d/hollow/", "d/full/", "d/full/f"):
        bucket.put(key)
    assert list(s3.fs.walk(s3 / "d")) == [
        (s3 / "d", ["full", "hollow"], []),
        (s3 / "d/full", [], ["f"]),
        (s3 / "d/hollow", [], []),
    ]
    s3.fs.rename(s3 / "d", s3 / "e")
    assert bucket.keys() == ["e/full/f", "e/hollow/"]
