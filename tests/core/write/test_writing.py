"""Only `close()`, or a clean exit from `with`, publishes a file."""

import array
import gc
import io
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.filesystems import noise
from tffs import FileChangedError, UnsupportedError
from tffs.core.write import UploadSession

NEW = [("wb", b"new"), ("w", "new")]


def test_a_write_is_invisible_until_closed_and_then_seen_at_once(place):
    path = place / "missing/parents/f"
    place.fs.write_bytes(path, b"old")
    file = place.fs.open(path, "wb")
    assert file.write(b"newer") == file.tell() == 5
    file.flush()
    assert place.fs.read_bytes(path) == b"old"
    file.close()
    file.close()
    file.discard()
    assert place.files() == {"missing/parents/f": b"newer"}
    with pytest.raises(ValueError, match="closed file"):
        file.write(b"late")


@pytest.mark.parametrize(("mode", "data"), NEW)
def test_nothing_but_a_close_publishes(place, mode, data):
    place.fill({"f": b"old"})
    for path in (place / "f", place / "absent"):
        for kind in (RuntimeError, KeyboardInterrupt):
            with pytest.raises(kind), place.fs.open(path, mode) as file:
                file.write(data)
                raise kind
            assert file.closed
        with place.fs.open(path, mode) as file:
            file.write(data)
            file.discard()
        place.fs.open(path, mode).write(data)
        cycle = [place.fs.open(path, mode)]
        cycle[0].write(data)
        cycle.append(cycle)
        del cycle
    gc.collect(1)
    assert place.files() == {"f": b"old"}


def test_forgetting_to_close_is_an_error_unless_nothing_is_lost(local, caplog):
    local.fs.open(local / "empty", "w")
    local.fs.open(local / "appended", "a").write("kept")
    local.fs.open(local / "forgotten", "w").write("lost")
    (message,) = [message for message in caplog.messages if local.root in message]
    assert message.startswith(f"{local / 'forgotten'!r} is not written: It was never closed")


@pytest.mark.parametrize(("mode", "data"), NEW)
def test_an_inherited_writer_raises_and_the_parent_goes_on(place, mode, data):
    closed, dropped = (place.fs.open(place / name, mode) for name in ("closed", "dropped"))
    closed.write(data)
    dropped.write(data)
    child = os.fork()
    if not child:
        try:
            for use in (lambda: closed.write(data), closed.close):
                with pytest.raises(UnsupportedError, match="forked child"):
                    use()
            del dropped
            assert place.files() == {}
            place.fs.write_bytes(place / "own", b"the child's own writers work")
            place.fs.remove(place / "own")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    for file in (closed, dropped):
        file.write(data)
        file.close()
    assert place.files() == {"closed": b"newnew", "dropped": b"newnew"}


def test_a_handler_cannot_write_or_close_in_the_middle_of_a_write(memory, monkeypatch):
    def interrupted(*arguments, write=UploadSession.write, **options):
        for use in (lambda: file.write(b"handler"), file.close):
            with pytest.raises(RuntimeError, match="signal handler"):
                use()
        write(*arguments, **options)

    with memory.fs.open(memory / "f", "wb") as file, monkeypatch.context() as patch:
        patch.setattr(UploadSession, "write", interrupted)
        file.write(b"whole")
    assert memory.files() == {"f": b"whole"}


def test_an_empty_file_is_published(place):
    for mode in ("w", "x", "a"):
        place.fs.open(place / mode, mode).close()
    assert place.fs.write_bytes(place / "bytes", b"").size == 0
    assert place.files() == dict.fromkeys(["w", "x", "a", "bytes"], b"")


def test_x_refuses_an_existing_file_at_once_and_a_later_one_on_close(place):
    first, second = (place.fs.open(place / "f", "x") for _ in range(2))
    first.write("first")
    second.write("second")
    first.close()
    with pytest.raises(FileExistsError) as caught:
        second.close()
    assert caught.value.filename == place / "f"
    with pytest.raises(FileExistsError):
        place.fs.open(place / "f", "xb")
    with pytest.raises(FileExistsError):
        place.fs.write_bytes(place / "f", b"third", overwrite=False)
    assert place.files() == {"f": b"first"}


def test_if_version_replaces_only_that_version(place):
    path = place / "f"
    first = place.fs.write_bytes(path, b"one")
    assert first.version == place.fs.stat(path).version
    place.fs.write_bytes(path, b"two", if_version=first.version)
    for target in (path, place / "missing"):
        with pytest.raises(FileChangedError) as caught:
            place.fs.write_bytes(target, b"three", if_version=first.version)
        assert caught.value.filename == target
    assert place.files() == {"f": b"two"}


@pytest.mark.parametrize("backend", ["local", "memory"])
def test_racing_conditional_writers_have_one_winner(request, backend):
    place = request.getfixturevalue(backend)
    barrier = threading.Barrier(6)

    def race(**condition):
        def write(data):
            barrier.wait()
            try:
                return place.fs.write_bytes(place / "f", data, **condition) and data
            except (FileExistsError, FileChangedError):
                return None

        with ThreadPoolExecutor(6) as pool:
            winners = list(filter(None, pool.map(write, [b"%d" % n for n in range(6)])))
        assert winners == list(place.files().values())

    race(overwrite=False)
    for _ in range(5):
        race(if_version=place.fs.stat(place / "f").version)


def test_append_adds_to_the_end(place):
    for size, data in ((0, b"one"), (3, b"two")):
        with place.fs.open(place / "new/f", "ab") as file:
            assert file.tell() == size
            file.write(data)
    assert place.files() == {"new/f": b"onetwo"}


def test_a_remote_append_never_undoes_another_write(s3, bucket):
    s3.fill({"f": b"cached"})
    s3.fs.read_bytes(s3 / "f")
    bucket.put("f", b"one")
    first, second, third = (s3.fs.open(s3 / "f", "ab") for _ in range(3))
    for file in (first, second, third):
        file.write(b"+")
    third.discard()
    first.close()
    with pytest.raises(FileChangedError):
        second.close()
    assert bucket.get("f") == b"one+"


def test_a_large_file_goes_in_parts_and_a_discarded_one_leaves_none(s3, bucket):
    data = noise((5 << 20) + 1000)
    for name in ("kept", "discarded"):
        with s3.fs.open(s3 / name, "wb") as file:
            file.write(data[:77])
            file.write(data[77:])
            if name == "discarded":
                file.discard()
    assert (bucket.keys(), bucket.open_uploads()) == (["kept"], [])
    assert bucket.get("kept") == data
    assert bucket.client.head_object(Bucket=bucket.name, Key="kept")["ETag"].endswith('-2"')


def test_any_buffer_is_written_as_its_bytes(memory):
    grid = np.arange(12, dtype="<i4").reshape(3, 4)
    buffers = [bytearray(b"a"), array.array("d", [1.5]), grid, grid.T, memoryview(b"abcd")[::2]]
    with memory.fs.open(memory / "f", "wb") as file:
        counts = [file.write(buffer) for buffer in buffers]
        with pytest.raises(TypeError):
            file.write("text")
    assert counts == [1, 8, 48, 48, 2]
    assert memory.files() == {"f": b"".join(memoryview(buffer).tobytes() for buffer in buffers)}


def test_a_writer_does_not_read_or_seek(memory):
    with memory.fs.open(memory / "f", "wb") as file:
        assert (file.name, file.mode) == (memory / "f", "wb")
        assert (file.writable(), file.readable(), file.seekable()) == (True, False, False)
        for use in (file.read, file.fileno, file.truncate, lambda: file.seek(0)):
            with pytest.raises(io.UnsupportedOperation):
                use()


@pytest.mark.parametrize(
    ("mode", "arguments", "error"),
    [
        ("rw", {}, ValueError),
        ("wbt", {}, ValueError),
        ("", {}, ValueError),
        ("w+", {}, UnsupportedError),
        ("ab", {"encoding": "utf-8"}, ValueError),
        ("a", {"newline": "x"}, ValueError),
        ("a", {"encoding": "no-such"}, LookupError),
    ],
)
def test_bad_arguments_create_nothing(local, mode, arguments, error):
    with pytest.raises(error):
        local.fs.open(local / "d/f", mode, **arguments)
    assert os.listdir(local.root) == []


@pytest.mark.parametrize("mode", ["w", "x", "a"])
def test_a_name_that_ends_in_a_slash_is_no_file(place, mode):
    with pytest.raises(IsADirectoryError):
        place.fs.open(place / "d/", mode)
    assert place.fs.listdir(place.root) == []
