import io
import os
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tffs
from tests.support.filesystems import Clock, new_filesystem, noise
from tffs.plugin import Download

DATA = noise(40_000)

sizes = st.sampled_from([-1, None, 0, 1, 7, 100, 2048, 4096, 9000, 50_000])
calls = st.one_of(
    st.tuples(st.sampled_from(["read", "readline"]), sizes),
    st.tuples(st.sampled_from(["readinto", "read1"]), sizes.filter(lambda n: n and n > 0)),
    st.tuples(st.just("seek"), st.integers(0, 41_000), st.just(0)),
    st.tuples(st.just("seek"), st.integers(0, 3000), st.just(1)),
    st.tuples(st.just("seek"), st.integers(-3000, 10), st.just(2)),
    st.just(("peek",)),
)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    paths = [str(tmp_path_factory.mktemp("reader") / "f"), "memory://reader/f"]
    for path in paths:
        tffs.FileSystem().write_bytes(path, DATA)
    return paths


@settings(max_examples=300)
@given(
    where=st.sampled_from([0, 1, 1, 1]),
    block_size=st.sampled_from([64, 1000, 8192, 1 << 18]),
    budget=st.sampled_from([0, 3000, 20_000, 1 << 20]),
    script=st.lists(calls, max_size=25),
)
def test_any_calls_give_what_a_plain_file_gives(copies, where, block_size, budget, script):
    model = io.BytesIO(DATA)
    fs = new_filesystem(Clock(), block_size=block_size, memory_cache_size=budget)
    with fs, fs.open(copies[where], "rb") as file:
        for name, *arguments in script:
            rest = DATA[model.tell() :]
            if name == "readinto":
                buffer = bytearray(*arguments)
                assert buffer[: file.readinto(buffer)] == model.read(*arguments)
            elif name in ("peek", "read1"):
                data = getattr(file, name)(*arguments)
                assert rest.startswith(data) and bool(data) == bool(rest)
                model.read(len(data) if name == "read1" else 0)
            else:
                assert getattr(file, name)(*arguments) == getattr(model, name)(*arguments)
            assert file.tell() == model.tell()


@pytest.mark.parametrize("where", [0, 1])
def test_a_closed_file_refuses_every_call(make_fs, copies, where):
    file = make_fs().open(copies[where], "rb")
    file.read(10)
    file.read(30_000)
    file.close()
    file.close()
    for call in (file.read, file.readline, file.tell, file.peek, file.read1):
        with pytest.raises(ValueError, match="closed file"):
            call()
    for call, argument in ((file.seek, 0), (file.read, 4096), (file.readinto, bytearray(4096))):
        with pytest.raises(ValueError, match="closed file"):
            call(argument)


def test_only_a_local_file_has_a_descriptor(make_fs, copies):
    with make_fs().open(copies[0], "rb") as local, make_fs().open(copies[1], "rb") as remote:
        local.seek(7)
        assert os.read(local.fileno(), 3) == DATA[7:10]
        with pytest.raises(io.UnsupportedOperation):
            remote.fileno()


def test_threads_that_share_a_file_get_each_record_once(make_fs, spy):
    records = [bytes([n]) * 3000 for n in range(200)]
    with (
        make_fs(block_size=10_000).open(spy.put("f", b"".join(records)), "rb") as file,
        ThreadPoolExecutor(8) as threads,
    ):
        assert sorted(threads.map(lambda _: file.read(3000), records)) == records


def test_a_small_file_costs_one_request_cold_and_none_warm(make_fs, spy):
    fs, path = make_fs(), spy.put("f", b"small")
    for _ in range(2):
        with fs.open(path) as file:
            assert file.read() == "small"
        assert len(spy.requests) == 1


def test_an_expired_stat_is_renewed_without_fetching_the_bytes_again(make_fs, spy, clock):
    fs, path = make_fs(), spy.put("f", b"small")
    fs.read_bytes(path)
    clock.tick(6)
    assert fs.open(path, "rb").read() == b"small"
    assert [operation for operation, _ in spy.requests] == ["read", "stat"]


def test_with_no_cache_lines_still_come_a_block_at_a_time(make_fs, spy):
    fs = make_fs(memory_cache_size=0, block_size=1000)
    assert list(fs.open(spy.put("f", b"line\n" * 600), "rb")) == [b"line\n"] * 600
    assert len(spy.requests) == 3


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_change_after_the_first_byte_is_an_error_and_the_next_open_works(make_fs, spy, change):
    fs, path = make_fs(block_size=100), spy.put("f", DATA)
    file = fs.open(path, "rb")
    assert file.read(10) == DATA[:10]
    spy.put("f", DATA[::-1]) if change == "replaced" else spy.delete("f")
    for _ in range(2):
        with pytest.raises(tffs.FileChangedError, match=path):
            file.read()
    assert file.tell() == 10
    if change == "deleted":
        spy.put("f", DATA[::-1])
    assert fs.open(path, "rb").read() == DATA[::-1]


@pytest.mark.parametrize("size", [-1, 10, 4096])
def test_a_listed_file_that_grew_reads_whole(make_fs, spy, size):
    fs, path = make_fs(), spy.put("f", b"old")
    fs.listdir(spy.url)
    spy.put("f", b"0123456789")
    assert fs.open(path, "rb").read(size) == b"0123456789"


def test_a_file_that_goes_before_its_first_byte_is_missing(make_fs, spy):
    fs, path = make_fs(), spy.put("f", b"old")
    fs.stat(path)
    file = fs.open(path, "rb")
    spy.delete("f")
    with pytest.raises(FileNotFoundError):
        file.read()


def test_the_size_and_the_bytes_are_of_one_version(make_fs, spy):
    fs, path = make_fs(block_size=4), spy.put("f", b"old")
    fs.stat(path)
    spy.put("f", b"0123456789")
    file = fs.open(path, "rb")
    assert file.seek(0, os.SEEK_END) == 10
    spy.put("f", b"a much longer third version")
    file.seek(0)
    with pytest.raises(tffs.FileChangedError):
        file.read()


def test_a_failed_read_can_be_repeated_from_the_same_place(make_fs, spy):
    file = make_fs(block_size=10, memory_cache_size=0).open(spy.put("f", b"x" * 25 + b"\ny"), "rb")
    spy.before = lambda operation, path: 1 / 0
    with pytest.raises(ZeroDivisionError):
        file.readline()
    spy.before = lambda operation, path: None
    assert file.readline() == b"x" * 25 + b"\n"


def test_a_local_reader_keeps_its_file_through_a_replace_and_follows_an_append(make_fs, tmp_path):
    fs, path = make_fs(), tmp_path / "f"
    path.write_bytes(b"one")
    with fs.open(path, "rb") as file, path.open("ab", buffering=0) as appender:
        fs.write_bytes(path, b"another file")
        assert file.read() == b"one"
        appender.write(b"two")
        assert file.read() == b"two"


def test_a_pipe_reads_as_a_stream(make_fs, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for read in (make_fs().read_bytes, lambda path: make_fs().open(path, "rb").read()):
        writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=(DATA,))
        writer.start()
        assert read(tmp_path / "pipe") == DATA
        writer.join()


@pytest.mark.parametrize(
    "read", [tffs.load_tensors, lambda path: tffs.read_into(path, bytearray(1))]
)
def test_the_error_for_a_device_owns_no_descriptor(read):
    def lowest_free_descriptor():
        with open(os.devnull) as file:
            return file.fileno()

    free = lowest_free_descriptor()
    with pytest.raises(tffs.UnsupportedError, match="Not a regular file") as caught:
        read(os.devnull)
    assert lowest_free_descriptor() <= free
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.filename, vars(copy)) == (tffs.UnsupportedError, os.devnull, {})


@pytest.mark.parametrize("read", [lambda file: file.read(12), lambda file: file.readline()])
def test_a_first_read_that_begins_in_a_cached_block_follows_a_change(make_fs, spy, read):
    file = make_fs(block_size=8).open(spy.put("f", b"old old old\nold"), "rb")
    spy.put("f", b"new new new\nnew")
    assert read(file) == b"new new new\n"


def test_open_follows_a_file_that_changes_while_its_first_block_resumes(make_fs, spy):
    def cut_and_replace(download):
        spy.wrap_download = lambda download: download
        spy.put("f", b"new")
        return Download(download.stat, io.BytesIO(b"o"))

    spy.wrap_download = cut_and_replace
    assert make_fs().open(spy.put("f", b"old"), "rb").read() == b"new"


@pytest.mark.parametrize(
    ("mode", "read"),
    [
        ("rb", lambda file: file.read(100)),
        ("rb", lambda file: file.readinto(buffer := bytearray(100)) and buffer),
        ("rb", lambda file: b"".join(file.readlines(99))),
        ("r", lambda file: file.read(100).encode()),
    ],
)
def test_a_first_read_across_the_end_of_a_block_follows_a_change(make_fs, spy, mode, read):
    file = make_fs().open(spy.put("f", b"old\n" * 100_000), mode)
    spy.put("f", b"new\n" * 100_000)
    file.seek((256 << 10) - 52)
    assert read(file) == b"new\n" * 25
