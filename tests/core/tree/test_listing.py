"""`glob`, `walk` and `listdir` agree with the standard library, in few requests."""

import glob
import os
import random

import pytest

from tests.support.places import Place
from tffs.core.tree import has_magic
from tffs.plugin import path_error

NAMES = ["a", "ab", "b", "x", ".h", "a.txt", "b.txt", "a-1", "f[1]"]
PARTS = ["*", "*", "**", "**", "a", "x", "a*", "*.txt", "?", "[ab]*", "[!a]", ".*", "f[[]1]", "**b"]


def random_tree(chance, depth=3):
    """Relative names. Those of empty directories end in a slash."""
    names = []
    for name in chance.sample(NAMES, chance.randint(5, 7) if depth == 3 else chance.randint(0, 4)):
        if depth and chance.random() < 0.6:
            names += [f"{name}/{inner}" for inner in random_tree(chance, depth - 1) or [""]]
        else:
            names.append(name)
    return names


def plant(place, names):
    for name in names:
        if name.endswith("/"):
            place.fs.makedirs(place / name)
        else:
            place.fs.write_bytes(place / name, name.encode())


def check_against_the_standard_library(place, disk, seed, patterns):
    chance = random.Random(seed)
    names = random_tree(chance)
    plant(place, names)
    for name in names:
        (disk / name).parent.mkdir(parents=True, exist_ok=True)
        (disk / name).mkdir() if name.endswith("/") else (disk / name).touch()

    def moved(path):
        return place.root + path.removeprefix(str(disk))

    for topdown in (True, False):
        expected = [(moved(top), sorted(d), sorted(f)) for top, d, f in os.walk(disk, topdown)]
        steps = list(place.fs.walk(place.root, topdown=topdown))
        assert sorted(steps) == sorted(expected)
        assert steps[0 if topdown else -1][0] == place.root
    for top, directories, files in expected[:patterns]:
        assert place.fs.listdir(top) == sorted(directories + files)
    for _ in range(patterns):
        pattern = "/".join(chance.choices(PARTS, k=chance.randint(1, 4)))
        pattern += chance.choice(["", "", "", "/"])
        options = {"recursive": chance.random() < 0.8, "include_hidden": chance.random() < 0.3}
        # Early releases of Python 3.11 match "missing/**" and "file/**".
        found = filter(os.path.exists, glob.glob(f"{disk}/{pattern}", **options))
        assert place.fs.glob(place / pattern, **options) == sorted(set(map(moved, found))), pattern


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("backend", ["local", "memory", "objects"])
def test_random_trees_match_the_standard_library(request, make_fs, tmp_path, backend, seed):
    place = request.getfixturevalue(backend)
    if backend == "objects":
        place = Place(make_fs(), place.url)
    check_against_the_standard_library(place, tmp_path / "disk", seed, patterns=80)


def test_a_random_tree_on_s3_matches_the_standard_library(s3, tmp_path):
    check_against_the_standard_library(s3, tmp_path / "disk", seed=11, patterns=15)


def test_relative_patterns_give_relative_paths(local, monkeypatch):
    plant(local, ["a/b/c.txt", "d.txt", "s3:/e.txt"])
    monkeypatch.chdir(local.root)
    for pattern in ("*", "**", "**/", "**/*.txt", "./*/*", "a/../*.txt", "*/b/..", "d.txt", ""):
        assert local.fs.glob(pattern) == sorted(glob.glob(pattern, recursive=True)), pattern


def test_links_are_listed_as_the_standard_library_lists_them(local):
    plant(local, ["d/f"])
    for name, target in (("to-d", "d"), ("to-f", "d/f"), ("broken", "nowhere"), ("self", "self")):
        os.symlink(target, local / name)
    for pattern in ("*", "*/", "**", "*/f", "broken", "**/broken", "self/*", "self"):
        assert local.fs.glob(local / pattern) == sorted(glob.glob(local / pattern, recursive=True))
    for follow in (False, True):
        steps = os.walk(local.root, followlinks=follow)
        expected = sorted((top, sorted(inner), sorted(files)) for top, inner, files in steps)
        assert list(local.fs.walk(local.root, followlinks=follow)) == expected


def test_a_glob_does_not_go_round_a_loop_of_links(local):
    plant(local, ["d/f"])
    os.symlink("..", local / "d/up")
    os.symlink(".", local / "d/here")
    assert local.fs.glob(local / "**/f") == [local / "d/f"]


def test_a_walk_can_be_pruned(place):
    plant(place, ["keep/f", "skip/deep/f"])
    seen = []
    for top, directories, _ in place.fs.walk(place.root):
        seen.append(top)
        directories[:] = [name for name in directories if name != "skip"]
    assert seen == [place.root, place / "keep"]


def test_listing_what_is_no_directory(place):
    plant(place, ["f"])
    for name, error in (("missing", FileNotFoundError), ("f", NotADirectoryError)):
        with pytest.raises(error):
            place.fs.listdir(place / name)
        errors = []
        assert list(place.fs.walk(place / name, onerror=errors.append)) == []
        assert [(type(each), each.filename) for each in errors] == [(error, place / name)]
        assert list(place.fs.walk(place / name)) == place.fs.glob(place / f"{name}/**") == []


def test_a_refused_listing_does_not_pass_for_an_empty_one(make_fs, objects):
    def refuse(operation, path):
        raise path_error(PermissionError, path)

    objects.before, fs = refuse, make_fs()
    for pattern in ("*", "**", "f"):
        with pytest.raises(PermissionError):
            fs.glob(f"{objects.url}/{pattern}")
    with pytest.raises(PermissionError):
        list(fs.walk(objects.url))


def test_a_web_urls_query_is_no_pattern():
    assert not has_magic("https://[::1]/f.tar?signature=a*b")
    assert has_magic("https://host/*.tar") and has_magic("s3://bucket/f?")


@pytest.mark.parametrize("pattern", [None, "**", "**/*.txt", "*/**", "d*/**/*.txt"])
def test_2000_files_in_20_folders_take_at_most_5_requests(make_fs, objects, pattern):
    for n in range(2000):
        objects.put(f"d{n % 20}/{n}.txt")
    fs = make_fs()
    if pattern is None:
        found = [name for _, _, files in fs.walk(objects.url) for name in files]
    else:
        found = [path for path in fs.glob(f"{objects.url}/{pattern}") if path.endswith(".txt")]
    assert len(found) == 2000
    assert len(objects.log) <= 5


@pytest.mark.parametrize(("pattern", "count"), [("*/x/**", 200), ("*/x/f", 100), ("*/*/*", 100)])
def test_a_glob_over_many_small_folders_does_not_list_each(make_fs, objects, pattern, count):
    for n in range(2000):
        objects.put(f"run{n}/x/f" if n < 100 else f"run{n}/log")
    assert len(make_fs().glob(f"{objects.url}/{pattern}")) == count
    assert len(objects.log) <= 5


@pytest.mark.parametrize(
    ("pattern", "count", "most_requests"),
    [
        ("*", 5, 1),
        ("*/x", 4, 6),
        ("run*/**", 12, 2),
        ("huge/1999*", 11, 1),
        ("*/x/**", 8, 11),  # It tries a few flat pages, and then leaves the huge folder alone.
    ],
)
def test_a_glob_does_not_list_a_huge_subtree(make_fs, objects, pattern, count, most_requests):
    for n in range(20_000):
        objects.put(f"huge/{n}")
    for n in range(4):
        objects.put(f"run{n}/x/f")
    assert len(make_fs().glob(f"{objects.url}/{pattern}")) == count
    assert len(objects.log) <= most_requests


def test_a_listing_saves_the_stats_of_what_it_lists(make_fs, objects):
    objects.put("d/f", b"abc")
    fs = make_fs()
    [path] = fs.glob(f"{objects.url}/**/f")
    assert fs.stat(path).size == 3
    assert objects.counts() == {"list_tree": 1}
