import io

import pytest
from fsspec.callbacks import Callback

import tffs

TREE = {"a": b"1", "sub/b": b"22", "sub/deep/c": b"333"}


@pytest.fixture(params=["object store", "disk"])
def folder(request, fs, top, tmp_path):
    folder = top if request.param == "object store" else f"file{tmp_path}/store"
    fs.pipe({f"{folder}/src/{name}": data for name, data in TREE.items()})
    return folder


def contents(fs, top):
    return {name.removeprefix(f"{top}/"): fs.cat_file(name) for name in fs.find(top)}


class Recorder(Callback):
    def __init__(self):
        super().__init__()
        self.branches = []

    def branched(self, source, target):
        self.branches.append(Callback())
        return self.branches[-1]

    def totals(self):
        return self.size, self.value, sorted((b.size, b.value) for b in self.branches if b.size)


def test_callbacks_count_files_and_their_bytes(fs, folder, tmp_path):
    down, up = Recorder(), Recorder()
    fs.get(f"{folder}/src", tmp_path / "local", recursive=True, callback=down)
    fs.put(tmp_path / "local", f"{folder}/back", recursive=True, callback=up)
    assert contents(fs, f"{folder}/back") == TREE
    assert down.totals() == up.totals() == (6, 6, [(1, 1), (2, 2), (3, 3)])


def test_get_file_fills_a_file_object(fs, folder):
    target, callback = io.BytesIO(), Callback()
    fs.get_file(f"{folder}/src/sub/b", target, callback=callback)
    assert (target.getvalue(), callback.size, callback.value) == (b"22", 2, 2)


def test_put_can_refuse_to_replace(fs, folder, tmp_path):
    (tmp_path / "local").write_bytes(b"new")
    with pytest.raises(FileExistsError):
        fs.put(tmp_path / "local", f"{folder}/src/a", mode="create")
    assert contents(fs, f"{folder}/src") == TREE


@pytest.mark.parametrize("source", ["d", "d/", "d/**"])
@pytest.mark.parametrize("target", ["{}/out", "{}/out/", "file://{}/out", "out", "./a/../out", "."])
def test_get_writes_nothing_outside_its_target(fs, spy, top, tmp_path, monkeypatch, source, target):
    spy.put("d/fine", b"1")
    spy.put("d/../escaped", b"2")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="outside"):
        fs.get(f"{top}/{source}", target.format(tmp_path), recursive=True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("method", ["copy", "mv"])
def test_a_copy_to_a_disk_writes_nothing_outside_its_target(fs, spy, top, tmp_path, method):
    spy.put("d/fine", b"1")
    spy.put("d/../../escaped", b"2")
    with pytest.raises(tffs.UnsupportedError, match="outside"):
        getattr(fs, method)(f"{top}/d", f"file{tmp_path}/in/out/", recursive=True)
    assert list(tmp_path.iterdir()) == []


def test_copy_refuses_to_replace_one_of_its_sources(fs, folder):
    source = f"{folder}/src"
    with pytest.raises(OSError, match="its own source"):
        fs.copy([f"{source}/a", f"{source}/sub/b"], [f"{source}/sub/b", f"{source}/new"])
    assert contents(fs, source) == TREE


def test_mv_renames_a_tree_or_moves_it_into_a_directory(fs, folder):
    fs.mv(f"{folder}/src", f"{folder}/new", recursive=True)
    assert contents(fs, f"{folder}/new") == TREE
    fs.pipe(f"{folder}/other/kept", b"")
    fs.mv(f"{folder}/new", f"{folder}/other", recursive=True)
    assert fs.ls(folder) == [f"{folder}/other"]
    assert contents(fs, f"{folder}/other/new") == TREE
    assert fs.exists(f"{folder}/other/kept")


def test_mv_deletes_only_what_it_moved(fs, folder):
    fs.mv(f"{folder}/src", f"{folder}/new", recursive=True, maxdepth=2)
    assert contents(fs, f"{folder}/src") == {"sub/deep/c": b"333"}
    assert contents(fs, f"{folder}/new") == {"a": b"1", "sub/b": b"22"}


def test_mv_onto_another_spelling_of_itself_keeps_the_file(fs, folder):
    fs.mv(f"{folder}/src/a", f"tffs://{folder}/src/a")
    fs.mv(f"{folder}/src/a", f"{folder}/src/")
    fs.mv(f"{folder}/src", f"{folder}/src/", recursive=True)
    assert contents(fs, f"{folder}/src") == TREE


def test_mv_refuses_what_would_lose_a_file(fs, folder):
    source = f"{folder}/src"
    with pytest.raises(IsADirectoryError):
        fs.mv(source, f"{folder}/new")
    with pytest.raises(OSError, match="inside the source"):
        fs.mv(source, f"{source}/sub", recursive=True)
    with pytest.raises(OSError, match="another file"):
        fs.mv([f"{source}/a", f"{source}/sub/b"], [f"{folder}/same"] * 2)
    with pytest.raises(ValueError, match="2 sources, but 1 targets"):
        fs.mv([f"{source}/a", f"{source}/sub/b"], [f"{folder}/one"])
    assert contents(fs, folder) == {f"src/{name}": data for name, data in TREE.items()}


def test_rm(fs, folder):
    with pytest.raises(IsADirectoryError):
        fs.rm([f"{folder}/src/a", f"{folder}/src/sub"])
    with pytest.raises(FileNotFoundError):
        fs.rm(f"{folder}/missing")
    assert contents(fs, f"{folder}/src") == TREE
    fs.rm(f"{folder}/src/*")
    fs.rm(f"{folder}/src/sub", recursive=True, maxdepth=1)
    assert contents(fs, f"{folder}/src") == {"sub/deep/c": b"333"}
    fs.rm(f"{folder}/src/**", recursive=True)
    assert not fs.exists(f"{folder}/src")


def test_mv_and_rm_follow_no_link(fs, tmp_path):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/f").touch()
    (tmp_path / "tree").mkdir()
    for link in ("link", "tree/link"):
        (tmp_path / link).symlink_to(tmp_path / "kept")
    fs.mv(f"file{tmp_path}/link", f"file{tmp_path}/tree/inner/", recursive=True)
    fs.rm(f"file{tmp_path}/tree/inner/link", recursive=True)
    fs.rm(f"file{tmp_path}/tree", recursive=True, maxdepth=3)
    assert fs.find(f"file{tmp_path}", withdirs=True)[1:] == [
        f"file{tmp_path}/kept",
        f"file{tmp_path}/kept/f",
    ]


def test_rm_takes_a_file_and_the_prefix_that_it_hides(fs, spy, top):
    spy.put("d", b"")
    spy.put("d/f", b"")
    fs.rm(f"{top}/d", recursive=True)
    assert fs.find(top) == []


@pytest.mark.parametrize("argument", ["acl", "ServerSideEncryption", "version_id"])
def test_an_s3_argument_of_one_call_is_refused_and_not_ignored(fs, top, argument):
    for call in (
        lambda **given: fs.open(f"{top}/f", "wb", **given),
        lambda **given: fs.pipe(f"{top}/f", b"", **given),
        lambda **given: fs.put(__file__, f"{top}/f", **given),
    ):
        with pytest.raises(tffs.UnsupportedError, match=argument):
            call(**{argument: "value"})
    assert not fs.exists(f"{top}/f")


@pytest.mark.parametrize("name", ["f[1]", "f?"])
def test_a_name_that_exists_is_no_pattern_in_any_call(fs, folder, tmp_path, name):
    top, local, match = f"{folder}/odd", tmp_path / "local", "f1"
    fs.pipe({f"{top}/{name}": b"itself", f"{top}/{match}": b"match"})
    local.mkdir()
    (local / match).write_bytes(b"match")
    assert fs.glob(f"{top}/{name}") == fs.expand_path([f"{top}/{name}"], True) == [f"{top}/{name}"]
    assert fs.cat(f"{top}/{name}") == b"itself"
    fs.get(f"{top}/{name}", local / name)
    fs.put(local / name, f"{top}/put")
    fs.copy(f"{top}/{name}", f"{top}/copy")
    fs.copy([f"{top}/{name}"], f"{top}/list/")
    fs.rm(f"{top}/list/{name}")
    fs.mv(f"{top}/{name}", f"{top}/moved")
    assert contents(fs, top) == {match: b"match"} | dict.fromkeys(
        ["put", "copy", "moved"], b"itself"
    )
    fs.pipe(f"{top}/{name}", b"itself")
    fs.rm(f"{top}/{name}")
    assert fs.cat(f"{top}/{name}") == {f"{top}/{match}": b"match"}


def test_a_name_that_is_also_a_pattern_for_others_is_refused(fs, folder):
    name, other = f"{folder}/odd/*.csv", f"{folder}/odd/1.csv"
    fs.pipe(name, b"itself")
    assert fs.cat(name) == b"itself"
    fs.pipe(other, b"match")
    for call in (fs.cat, fs.rm, lambda name: fs.mv(name, f"{folder}/to/")):
        with pytest.raises(ValueError, match=r"\[\*\]\.csv' for it alone"):
            call(name)
    assert fs.cat(fs.glob(name)) == {name: b"itself", other: b"match"}
    fs.rm(f"{folder}/odd/[*].csv")
    assert fs.ls(f"{folder}/odd") == [other]


def test_a_file_url_is_the_path_that_it_stands_for(fs, top, tmp_path):
    fs.pipe(f"file://localhost{tmp_path}/a%20b", b"data")
    fs.put((tmp_path / "a b").as_uri(), f"{top}/f")
    fs.get(f"{top}/f", (tmp_path / "c d").as_uri())
    assert (tmp_path / "c d").read_bytes() == b"data"


def test_a_directory_that_exists_is_no_pattern(fs, folder, tmp_path):
    fs.pipe({f"{folder}/run[1]/[a].txt": b"itself", f"{folder}/run1/a.txt": b"match"})
    assert fs.glob(f"{folder}/run[1]/*.txt") == [f"{folder}/run[1]/[a].txt"]
    fs.get(f"{folder}/run[1]", tmp_path / "got[1]", recursive=True)
    fs.put(tmp_path / "got[1]", f"{folder}/put", recursive=True)
    with pytest.raises(IsADirectoryError):
        fs.rm(f"{folder}/run[1]")
    fs.mv(f"{folder}/run[1]", f"{folder}/moved", recursive=True)
    assert (
        contents(fs, f"{folder}/put") == contents(fs, f"{folder}/moved") == {"[a].txt": b"itself"}
    )
    assert contents(fs, f"{folder}/run1") == {"a.txt": b"match"}


@pytest.mark.parametrize("pattern", ["d/{}", "{}/f"])
def test_rm_of_a_list_takes_a_few_requests(fs, objects, pattern):
    top = objects.url.replace("://", "/")
    names = [pattern.format(number) for number in range(100)]
    for name in (*names, "d/kept/f"):
        objects.put(name)
    with pytest.raises(IsADirectoryError):
        fs.rm([f"{top}/{name}" for name in (*names, "d/kept")])
    objects.log.clear()
    fs.rm([f"{top}/{name}" for name in (*names, "d/missing")])
    assert objects.names() == ["d/kept/f"]
    assert objects.counts() == {"list_tree": 1, "delete_many": 1}


def test_rm_of_a_list_in_a_large_folder_misses_none(fs, objects):
    paths = [f"{number:05}" for number in range(9000)]
    for name in paths:
        objects.put(name)
    fs.rm([f"{objects.url}/{name}" for name in paths[::300]])
    assert objects.names() == [name for name in paths if int(name) % 300]
    assert objects.counts()["list_tree"] == 4
