import contextlib
import subprocess
import sys

import fsspec
import pytest

import tffs


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("tffs://s3/bucket/a b#c?d%20[e]", "s3/bucket/a b#c?d%20[e]"),
        ("tffs://s3/bucket/folder/", "s3/bucket/folder"),
        ("tffs://s3://bucket/key", "s3/bucket/key"),
        ("tffs://file/abs/path", "file/abs/path"),
        ("tffs://file:///abs/path", "file/abs/path"),
    ],
)
def test_a_url_becomes_a_name_with_no_scheme_marker(url, name):
    fs, found = fsspec.url_to_fs(url)
    assert found == name == fs._strip_protocol(name)
    assert fs.unstrip_protocol(name) == f"tffs://{name}"


@pytest.mark.parametrize("path", ["", "/", "/tmp/x", "tffs:///tmp/x"])
def test_a_path_with_no_store_is_refused(fs, path):
    with pytest.raises(ValueError, match="must start with its store"):
        fs.ls(path)


def test_installing_leaves_s3_to_s3fs():
    script = (
        "import fsspec; fsspec.filesystem('tffs');"
        "from fsspec.registry import known_implementations as known, registry;"
        "print(known['s3']['class'], 's3' in registry)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["s3fs.S3FileSystem", "False"]


def test_info_is_the_same_from_a_listing_and_a_stat_on_s3(bucket):
    bucket.put("d/f", b"data")
    bucket.put("d/sub/g")
    fs, top = fsspec.url_to_fs(f"tffs://s3/{bucket.name}/d", options=bucket.options(), stat_ttl=0)
    listed = fs.ls(top, detail=True)
    assert listed == [fs.info(f"{top}/f"), fs.info(f"{top}/sub")]
    assert listed[0] == fs.find(top, detail=True)[f"{top}/f"]
    head = bucket.client.head_object(Bucket=bucket.name, Key="d/f")
    assert listed[0]["ETag"] == head["ETag"].strip('"')
    assert fs.modified(f"{top}/f") == head["LastModified"]
    assert listed[0]["mtime"] == head["LastModified"].timestamp()

    requests = fs._filesystem.metrics()["requests"]
    assert fs.find(top, withdirs=True) == [top, f"{top}/f", f"{top}/sub", f"{top}/sub/g"]
    assert fs._filesystem.metrics()["requests"] == requests + 1


def test_makedirs_leaves_no_marker_and_makes_no_bucket(bucket):
    fs, top = fsspec.url_to_fs(f"tffs://s3/{bucket.name}", options=bucket.options())
    fs.makedirs(f"{top}/a/b")
    fs.mkdir(f"{top}/c")
    assert fs.ls(f"{top}/c") == []
    fs.makedirs(top, exist_ok=True)
    assert bucket.keys() == []
    with pytest.raises(FileNotFoundError, match="bucket does not exist"):
        fs.mkdir(f"{top}-missing")


def test_a_made_folder_exists_for_every_instance_until_it_is_removed(fs, objects):
    top = objects.url.replace("://", "/")
    fs.makedirs(f"{top}/a/b")
    other = fsspec.filesystem("tffs", stat_ttl=0)
    assert other.isdir(f"{top}/a/b") and other.exists(f"{top}/a") and not other.isfile(f"{top}/a")
    assert other.info(f"{top}/a/b")["type"] == "directory"
    assert other.ls(f"{top}/a") == other.glob(f"{top}/a/*") == [f"{top}/a/b"]
    assert other.ls(f"{top}/a/b") == other.find(f"{top}/a") == []
    assert list(other.walk(f"{top}/a")) == [(f"{top}/a", ["b"], []), (f"{top}/a/b", [], [])]
    assert not other.exists(f"{top}/a/c") and objects.names() == []
    with pytest.raises(OSError, match="not empty"):
        other.rmdir(f"{top}/a")
    other.rmdir(f"{top}/a/b")
    assert fs.ls(f"{top}/a") == []


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize("files", [[], ["f"]])
def test_a_made_folder_moves_and_goes_with_its_tree(fs, objects, files, one_by_one):
    top = objects.url.replace("://", "/")
    fs.makedirs(f"{top}/a/b")
    fs.pipe({f"{top}/a/{name}": b"" for name in files})
    source = [f"{top}/a", f"{top}/a/b", *(f"{top}/a/{name}" for name in files)]
    if one_by_one:
        fs.mv(source, [name.replace(f"{top}/a", f"{top}/c") for name in source])
    else:
        fs.mv(f"{top}/a", f"{top}/c", recursive=True)
    assert not fs.exists(f"{top}/a") and not fs.exists(f"{top}/a/b") and fs.isdir(f"{top}/c/b")
    fs.rm(f"{top}/c", recursive=True)
    assert not fs.exists(f"{top}/c") and not fs.exists(f"{top}/c/b") and objects.names() == []


@pytest.mark.parametrize("how", ["open", "pipe", "put", "mv", "transaction"])
def test_a_folder_that_has_held_a_file_goes_with_its_last(fs, objects, tmp_path, how):
    top = objects.url.replace("://", "/") + "/top"
    path, local = f"{top}/a/b/f", tmp_path / "f"
    local.touch()
    fs.makedirs(f"{top}/a/b")
    fs.makedirs(f"{top}/kept")
    if how == "pipe":
        fs.pipe(path, b"")
    elif how == "put":
        fs.put(local, path)
    elif how == "mv":
        fs.mv(f"file{local}", path)
    else:
        with (
            fs.transaction if how == "transaction" else contextlib.nullcontext(),
            fsspec.open(f"tffs://{path}", "wb"),
        ):
            assert fs.isdir(f"{top}/a/b")
    tffs.remove(f"tffs://{path}")
    assert not fs.exists(f"{top}/a") and fs.ls(top) == [f"{top}/kept"]


def test_making_the_target_first_does_not_move_an_upload(fs, objects, tmp_path):
    top = objects.url.replace("://", "/")
    (tmp_path / "f").touch()
    fs.makedirs(f"{top}/model")
    fs.put(tmp_path, f"{top}/model", recursive=True)
    assert objects.names() == ["model/f"]


def test_listings(fs, spy, top):
    for name in ("a.txt", "b.bin", "d/c.txt", "d/e/f.txt"):
        spy.put(name, b"12")

    def names(paths):
        return [path.removeprefix(f"{top}/") for path in paths]

    assert names(fs.ls(f"tffs://{top}/")) == ["a.txt", "b.bin", "d"]
    assert names(fs.ls(f"{top}/a.txt")) == names(fs.find(f"{top}/a.txt")) == ["a.txt"]
    assert names(fs.find(top, maxdepth=2)) == ["a.txt", "b.bin", "d/c.txt"]
    assert names(fs.glob(f"{top}/**/*.txt")) == ["a.txt", "d/c.txt", "d/e/f.txt"]
    assert names(fs.glob(f"{top}/d*/c.*")) == ["d/c.txt"]
    assert [files for _, _, files in fs.walk(f"{top}/d")] == [["c.txt"], ["f.txt"]]
    assert fs.du(top) == 8
    assert fs.find(f"{top}/missing") == []
    with pytest.raises(FileNotFoundError):
        fs.ls(f"{top}/missing")


@pytest.fixture
def folders(objects):
    for number in range(200):
        objects.put(f"{number}/a.txt")
    for name in ("top.txt", "1/sub/b.txt", "1/empty/", "2", "3//odd"):
        objects.put(name)
    return objects.url.replace("://", "/")


@pytest.mark.parametrize("arguments", [{}, {"detail": True}, {"maxdepth": 2}, {"topdown": False}])
def test_walk_gives_what_fsspec_would_in_a_few_requests(fs, objects, folders, arguments):
    class Plain(fsspec.AbstractFileSystem):
        cachable, ls = False, staticmethod(fs.ls)

    found = list(fs.walk(folders, **arguments))
    assert len(objects.log) == 2
    assert found == list(Plain().walk(folders, **arguments))
    assert list(fs.walk(f"{folders}/top.txt")) == list(Plain().walk(f"{folders}/top.txt"))


def test_walk_can_be_pruned_and_tells_what_it_cannot_list(fs, objects, folders):
    def refuse(operation, path):
        raise PermissionError(f"Denied: {path}")

    steps = fs.walk(folders)
    next(steps)[1][:] = ["5"]
    assert [name for name, _, _ in steps] == [f"{folders}/5"]
    assert objects.counts() == {"list": 2}
    objects.before = refuse
    assert list(fs.walk(folders, on_error="omit")) == []
    with pytest.raises(PermissionError):
        list(fs.walk(folders))


def test_a_pattern_over_many_folders_takes_a_few_requests(fs, objects, folders):
    assert fs.glob(f"{folders}/*/*.txt") == sorted(f"{folders}/{n}/a.txt" for n in range(200))
    assert len(objects.log) == 2


@pytest.mark.parametrize("question", ["exists", "isdir", "isfile", "find"])
def test_a_refusal_does_not_pass_for_a_missing_file(fs, spy, top, question):
    def refuse(operation, path):
        raise PermissionError(path)

    spy.before = refuse
    with pytest.raises(PermissionError):
        getattr(fs, question)(f"{top}/f")


def test_invalidate_cache_shows_a_change_at_once(spy, top):
    fs = fsspec.filesystem("tffs", stat_ttl=600)
    spy.put("f", b"old")
    key = fs.ukey(f"{top}/f")
    spy.put("f", b"new")
    assert fs.ukey(f"{top}/f") == key
    fs.invalidate_cache(top)
    assert fs.ukey(f"{top}/f") != key
