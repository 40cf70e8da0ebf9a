import gzip
import io
import itertools
import pickle
import threading
import zipfile

import fsspec
import pytest

import tffs
from tffs.core.read import Reader
from tffs.core.write import Writer

DATA = bytes(range(10))
EDGES = (None, 0, 3, 10, 20, -1, -4, -20)


def test_files_are_our_own_with_what_fsspec_adds(fs, top):
    with fs.open(f"{top}/f", "wb", block_size=5) as file:
        assert isinstance(file, Writer)
        file.write(DATA)
    with fs.open(f"{top}/f", cache_type="readahead") as file:
        assert isinstance(file, Reader)
        assert (file.size, file.path, file.fs) == (10, f"{top}/f", fs)
        assert file.details == fs.info(f"{top}/f")
        assert file.full_name == f"tffs://{top}/f"
        assert file.read() == DATA
    assert fs.read_block(f"{top}/f", 2, 3) == DATA[2:5]


def test_a_pickled_reader_goes_on_in_the_same_version(fs, top):
    fs.pipe(f"{top}/f", DATA)
    with fs.open(f"{top}/f") as file:
        file.read(4)
        pickled = pickle.dumps(file)
    assert pickle.loads(pickled).read() == DATA[4:]
    fs.pipe(f"{top}/f", DATA[::-1])
    with pytest.raises(tffs.FileChangedError):
        pickle.loads(pickled).read()


@pytest.mark.parametrize("mode", ["r+b", "w+", "rw", "q"])
def test_a_mode_that_is_not_one_of_reading_and_writing_is_refused(fs, top, mode):
    with pytest.raises(tffs.UnsupportedError, match="never both"):
        fs.open(f"{top}/f", mode)
    assert not fs.exists(f"{top}/f")


def test_mode_x_fails_at_once_if_the_file_exists(fs, top):
    fs.pipe(f"{top}/f", DATA)
    with pytest.raises(FileExistsError):
        fs.open(f"{top}/f", "xb")


def test_ranges_are_python_slices(fs, top):
    path = f"{top}/f"
    fs.pipe(path, DATA)
    starts, ends = zip(*itertools.product(EDGES, EDGES), strict=True)
    expected = [DATA[start:end] for start, end in zip(starts, ends, strict=True)]
    assert [fs.cat_file(path, *edges) for edges in zip(starts, ends, strict=True)] == expected
    assert fs.cat_ranges([path] * len(starts), starts, ends) == expected


def test_errors_are_returned_omitted_or_raised(fs, top):
    there, missing = f"{top}/there", f"{top}/missing"
    fs.pipe({there: DATA, f"{top}/d/f": b"x"})
    first, second = fs.cat_ranges([missing, there], 1, 3)
    assert isinstance(first, FileNotFoundError) and second == DATA[1:3]
    assert fs.cat([there, missing], on_error="omit") == {there: DATA}
    assert isinstance(fs.cat([missing], on_error="return")[missing], FileNotFoundError)
    assert fs.cat(f"{top}/*") == {there: DATA}
    assert fs.cat(f"{top}/d", recursive=True) == {f"{top}/d/f": b"x"}
    with pytest.raises(FileNotFoundError):
        fs.cat([there, missing])
    with pytest.raises(FileNotFoundError):
        fs.cat_ranges([missing], 0, 1, on_error="raise")


@pytest.mark.parametrize("call", ["cat", "cat_ranges", "get", "put", "pipe", "copy"])
def test_many_files_move_in_parallel(fs, spy, top, tmp_path, call):
    names = [f"{top}/{index}" for index in range(4)]
    for index in range(4):
        spy.put(str(index), DATA)
        (tmp_path / str(index)).write_bytes(DATA)
    together = threading.Barrier(4, timeout=20)
    wanted = "write" if call in ("put", "pipe", "copy") else "read"
    passed = []
    spy.before = lambda operation, path: operation == wanted and passed.append(together.wait())
    {
        "cat": lambda: fs.cat(names),
        "cat_ranges": lambda: fs.cat_ranges(names, 1, 2, on_error="raise"),
        "get": lambda: fs.get(names, str(tmp_path)),
        "put": lambda: fs.put(f"{tmp_path}/*", f"{top}/"),
        "pipe": lambda: fs.pipe(dict.fromkeys(names, DATA)),
        "copy": lambda: fs.copy(names, f"{top}/copies/"),
    }[call]()
    assert len(passed) == 4


@pytest.mark.parametrize("mode", ["wb", "w"])
@pytest.mark.parametrize("compression", [None, "gzip", "zip", "bz2", "xz"])
def test_a_file_lands_unless_an_exception_ends_it(fs, top, mode, compression):
    path, content = f"{top}/f", b"data" if "b" in mode else "data"
    with pytest.raises(KeyError), fs.open(path, mode, compression=compression) as file:
        file.write(content)
        raise KeyError
    with pytest.raises(KeyError), fsspec.open(f"tffs://{path}", mode, compression) as file:
        file.write(content)
        raise KeyError
    assert not fs.exists(path)
    with fs.open(path, mode, compression=compression) as file:
        file.write(content)
    fs.open(f"{path}-unclosed", mode, compression=compression).write(content)
    for name in (path, f"{path}-unclosed"):
        with fs.open(name, mode.replace("w", "r"), compression=compression) as file:
            assert file.read() == content


def test_fsspec_open_infers_compression_and_makes_parents(tmp_path):
    with fsspec.open(f"tffs://file{tmp_path}/new/f.gz", "wt", compression="infer") as file:
        file.write("é\n")
    assert gzip.decompress((tmp_path / "new/f.gz").read_bytes()).decode() == "é\n"


def test_it_works_under_chained_urls(fs, top, tmp_path):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("inner", DATA)
    fs.pipe(f"{top}/a.zip", archive.getvalue())
    with fsspec.open(f"zip://inner::tffs://{top}/a.zip") as file:
        assert file.read() == DATA
    cached = {"simplecache": {"cache_storage": str(tmp_path)}}
    with fsspec.open(f"simplecache::tffs://{top}/b", "wb", **cached) as file:
        file.write(DATA)
    with fsspec.open(f"simplecache::tffs://{top}/b", **cached) as file:
        assert file.read() == DATA == fs.cat(f"{top}/b")


@pytest.mark.parametrize("together", [False, True])
def test_an_exception_leaves_the_old_file_under_simplecache(fs, top, tmp_path, together):
    def write(name, data):
        files = fsspec.open_files([f"simplecache::tffs://{top}/{name}"], "wb", **cached)
        with files if together else files[0] as opened:
            (opened[0] if together else opened).write(data)
            if data == b"half":
                raise RuntimeError

    def fail_and_clean_up():
        try:
            write("f", b"half")
        finally:
            write("dump", b"whole")

    cached = {"simplecache": {"cache_storage": str(tmp_path)}}
    fs.pipe(f"{top}/f", DATA)
    with pytest.raises(RuntimeError):
        fail_and_clean_up()
    with fsspec.open(f"simplecache::tffs://{top}/f", **cached) as file:
        assert file.read() == DATA == fs.cat(f"{top}/f")
    assert fs.cat(f"{top}/dump") == b"whole"


def test_a_mapper_is_a_dict(fs, top):
    mapper = fs.get_mapper(top)
    mapper.setitems({"a": b"1", "b/c": b"2"})
    del mapper["a"]
    assert dict(mapper) == {"b/c": b"2"}
    with pytest.raises(KeyError):
        del mapper["a"]


@pytest.fixture(params=["object store", "disk"])
def folder(request, top, tmp_path):
    return top if request.param == "object store" else f"file{tmp_path}/store"


def write_in_every_way(fs, folder, tmp_path):
    (tmp_path / "local").write_bytes(b"put")
    with fs.open(f"{folder}/old", "wb") as file:
        file.write(b"binary")
    with fsspec.open(f"tffs://{folder}/text", "wt") as file:
        file.write("text")
    fs.pipe(f"{folder}/piped", b"piped")
    fs.put(tmp_path / "local", f"{folder}/put")
    fs.copy(f"{folder}/old", f"{folder}/copied")


def test_a_transaction_publishes_at_its_end(fs, folder, tmp_path):
    fs.pipe(f"{folder}/old", b"old")
    with fs.transaction:
        write_in_every_way(fs, folder, tmp_path)
        with pytest.raises(KeyError), fs.open(f"{folder}/given-up", "wb"):
            raise KeyError
        with pytest.raises(KeyError), fsspec.open(f"tffs://{folder}/closed-for-it", "wb"):
            raise KeyError
        assert fs.cat(f"{folder}/[!.]*") == {f"{folder}/old": b"old"}
    contents = {name.rpartition("/")[2]: data for name, data in fs.cat(f"{folder}/*").items()}
    expected = {"old": b"binary", "text": b"text", "piped": b"piped", "put": b"put"}
    assert contents == {**expected, "copied": b"old"}


def test_a_failed_transaction_leaves_nothing(fs, folder, tmp_path):
    fs.pipe(f"{folder}/old", b"old")
    with pytest.raises(KeyError), fs.transaction:
        write_in_every_way(fs, folder, tmp_path)
        raise KeyError
    assert fs.cat(f"{folder}/*") == {f"{folder}/old": b"old"}


@pytest.mark.parametrize(("denied", "size"), [("put", 1), ("part", 40 << 20), ("read", 1)])
def test_a_denied_transaction_raises_what_no_library_ignores(fs, objects, denied, size):
    def deny(operation, path):
        if operation == denied:
            raise PermissionError(13, "No such right", path)

    objects.before = deny
    mode = "ab" if denied == "read" else "wb"
    with (
        pytest.raises(OSError, match="No such right") as caught,
        fs.transaction,
        fs.open(f"{objects.url}/f", mode) as file,
    ):
        file.write(bytes(size))
    assert not isinstance(caught.value, PermissionError) and objects.names() == []


def test_a_transaction_refuses_to_append_in_place(fs, tmp_path):
    with fs.transaction, pytest.raises(tffs.UnsupportedError, match="in place"):
        fs.open(f"file{tmp_path}/f", "ab")
