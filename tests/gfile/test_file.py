import csv
import gzip
import json
import os
import pickle
import threading

import numpy as np
import pytest

import tffs
from tffs import gfile
from tffs.gfile import GFile
from tffs.gfile import read_file_to_string as content
from tffs.plugin import path_error


def test_flush_publishes_what_was_written_so_far(top):
    path = f"{top}/log"
    gfile.write_string_to_file(path, "older")
    with GFile(path, "w") as log:
        log.write("one\n")
        assert content(path) == "older"
        log.flush()
        assert content(path) == "one\n"
        log.write(b"two\n")
        log.flush()
        log.flush()
        assert (content(path), log.tell(), log.size()) == ("one\ntwo\n", 8, 8)
        log.write("three\n")
    with GFile(path, "a") as log:
        log.write("four\n")
        log.flush()
        assert content(path) == "one\ntwo\nthree\nfour\n"


def test_a_failed_block_publishes_nothing(top):
    gfile.write_string_to_file(f"{top}/f", "good")
    with pytest.raises(KeyError), GFile(f"{top}/f", "w") as file:
        file.write("half")
        raise KeyError
    assert file.closed
    assert content(f"{top}/f") == "good"


def test_a_file_that_is_never_closed_lands(top):
    GFile(f"{top}/f", "w").write("one")
    log = GFile(f"{top}/f", "a")
    log.write(" two")
    log.flush()
    log.write(" three")
    del log
    assert content(f"{top}/f") == "one two three"


def test_plus_modes_read_what_is_published(top):
    path = f"{top}/f"
    gfile.write_string_to_file(path, "older")
    with GFile(path, "w+") as file:
        file.write("ab")
        assert file.read() == ""
        file.flush()
        assert file.read(1) == "a"
        file.write("c")
        file.flush()
        assert file.read() == "bc"
    for mode in ("r+", "a+"):
        with GFile(path, mode) as file:
            assert file.read(2) == "ab"
            file.write("!")
    assert content(path) == "abc!!"


def test_text_is_read_in_whole_characters_and_positions_count_bytes(top):
    gfile.write_string_to_file(f"{top}/f", "\u65e5\u672c\r\na\rb\nlast")
    with GFile(f"{top}/f") as file:
        assert (file.read(1), file.tell()) == ("\u65e5", 3)
        assert file.readline(2) == "\u672c"
        assert file.readlines() == ["\n", "a\rb\n", "last"]
        file.seek(-4, 2)
        assert file.read(None) == "last"
        with pytest.raises(gfile.OutOfRangeError):
            file.seek(99)
        with pytest.raises(gfile.InvalidArgumentError):
            file.seek(-1)
    with GFile(f"{top}/f", "rb") as file:
        assert next(file) == "\u65e5\u672c\r\n".encode()


@pytest.mark.parametrize("data", [b"\xe6\x97", b"\xff"])
def test_bytes_that_are_not_text_are_an_error(spy, data):
    with pytest.raises(UnicodeDecodeError):
        GFile(spy.put("f", data)).read()


def test_libraries_take_it_for_a_file(top):
    path, array = f"{top}/f", np.arange(6).reshape(2, 3)
    for mode, dump, load, value in [
        ("", lambda file, value: json.dump(value, file), json.load, {"\u00e9": 1}),
        (
            "",
            lambda file, rows: csv.writer(file).writerows(rows),
            lambda file: list(csv.reader(file)),
            [["a\nb"]],
        ),
        ("b", lambda file, value: pickle.dump(value, file), pickle.load, bytes(200_000)),
        ("b", np.save, np.load, array),
        ("b", np.savez, lambda file: np.load(file)["arr_0"], array),
        (
            "b",
            lambda file, data: file.write(gzip.compress(data)),
            lambda file: gzip.GzipFile(fileobj=file).read(),
            b"x",
        ),
    ]:
        with GFile(path, "w" + mode) as file:
            dump(file, value)
        with GFile(path, "r" + mode) as file:
            np.testing.assert_equal(load(file), value)


def test_the_wrong_direction_and_a_closed_file_are_refused(tmp_path):
    with GFile(tmp_path / "f", "w") as writer:
        writer.write("kept")
        with pytest.raises(gfile.PermissionDeniedError):
            writer.read()
    with GFile(tmp_path / "f") as reader, pytest.raises(gfile.PermissionDeniedError):
        reader.write("x")
    for call in (reader.read, reader.tell, lambda: writer.write("x")):
        with pytest.raises(ValueError, match="closed"):
            call()
    writer.flush()
    writer.close()
    assert (content(tmp_path / "f"), writer.size()) == ("kept", 4)


def test_a_log_keeps_its_place_when_the_directory_changes(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with GFile("log", "w") as log:
        monkeypatch.chdir("elsewhere")
        for piece in "ab":
            log.write(piece)
            log.flush()
    assert (tmp_path / "log").read_text() == "ab"


def test_a_flush_does_not_end_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append((tmp_path / "pipe").read_text()))
    reader.start()
    with GFile(tmp_path / "pipe", "w") as pipe:
        for piece in "ab":
            pipe.write(piece)
            pipe.flush()
    reader.join()
    assert received == ["ab"]


@pytest.mark.parametrize("theirs", [b"other", None])
def test_a_flushed_file_that_someone_replaced_is_not_added_to(spy, theirs):
    log = GFile(f"{spy.url}/log", "w")
    log.write("first")
    log.flush()
    spy.put("log", theirs) if theirs else spy.delete("log")
    with pytest.raises(gfile.AbortedError):
        log.write("second")
    with pytest.raises(gfile.OpError):
        log.close()
    assert (tffs.read_bytes(log.name) if gfile.exists(log.name) else None) == theirs


def test_a_failed_flush_leaves_no_hole(spy):
    log = GFile(spy.put("log", b"start"), "a")
    log.write("lost")
    spy.put("log", b"rival")
    with pytest.raises(gfile.AbortedError):
        log.flush()
    with pytest.raises(gfile.OpError, match="earlier flush failed"):
        log.write("more")
    assert content(log.name) == "rival"


def test_a_failed_read_is_not_the_end_of_the_file(spy):
    def deny(operation, path):
        raise path_error(PermissionError, path)

    tffs.configure(block_size=4, memory_cache_size=0)
    with GFile(spy.put("f", b"a long line\n")) as file:
        spy.before = deny
        with pytest.raises(gfile.PermissionDeniedError):
            file.readline()
