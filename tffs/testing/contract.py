"""The required operations, called on the plugin itself."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tffs.errors import FileChangedError
from tffs.plugin import Condition, Upload
from tffs.testing.base import BLOCK, Fixtures, Ground, fails, noise

_NOT_THERE = (FileNotFoundError, NotADirectoryError)
_RACERS = 4


class ContractCases(Fixtures):
    def test_stat_describes_files_and_directories(self, _ground: Ground) -> None:
        _ground.fill({"d/f": b"four", "empty": b""})
        file = _ground.stat("d/f")
        assert (file.size, file.is_dir) == (4, False)
        assert file.mtime_ns == 0 or abs(file.mtime_ns - time.time_ns()) < 86_400 * 10**9
        assert (_ground.stat("empty").size, _ground.stat("empty").is_dir) == (0, False)
        for name in ("d", "d/"):
            assert (_ground.stat(name).is_dir, _ground.stat(name).version) == (True, "")

    def test_stat_finds_nothing_else(self, _ground: Ground) -> None:
        _ground.put("folder/file", b"x")
        for name in ("absent", "absent/file", "fold", "folder/fi"):
            with fails(FileNotFoundError, name):
                _ground.stat(name)
        for name in ("folder/file/", "folder/file/below"):
            with fails(_NOT_THERE, "folder/file"):
                _ground.stat(name)

    def test_every_operation_reports_the_same_version(self, _ground: Ground) -> None:
        written = _ground.put("f", b"content")
        assert written.version
        [(_, listed)] = _ground.entries("")
        for seen in (written, _ground.stat("f"), _ground.read("f", 2, 3)[0], listed):
            assert (seen.size, seen.is_dir, seen.version) == (7, False, written.version)

    def test_version_changes_with_content_of_the_same_size(self, _ground: Ground) -> None:
        assert len({_ground.put("f", data).version for data in (b"a", b"b", b"c")}) == 3

    def test_read_serves_exactly_its_range(self, _ground: Ground) -> None:
        data = noise(2 * BLOCK + 7)
        size, version = len(data), _ground.put("f", data).version
        ranges = [(0, 1), (0, size), (5, BLOCK + 9), (size - 1, 1), (size - 3, 9), (size, 1)]
        for offset, length in [*ranges, (size + 99, 1)]:
            stat, served = _ground.read("f", offset, length, version if offset % 2 else None)
            assert served == data[offset : offset + length], (offset, length)
            assert (stat.size, stat.version) == (size, version), (offset, length)

    def test_read_of_an_empty_file_is_empty(self, _ground: Ground) -> None:
        version = _ground.put("f", b"").version
        stat, served = _ground.read("f", 0, 10)
        assert (stat.size, stat.version, served) == (0, version, b"")

    def test_read_refuses_what_is_not_a_file(self, _ground: Ground) -> None:
        _ground.put("folder/file", b"x")
        with fails(FileNotFoundError, "absent"):
            _ground.read("absent")
        with fails(IsADirectoryError, "folder"):
            _ground.read("folder")

    def test_read_never_passes_new_bytes_off_as_an_old_version(self, _ground: Ground) -> None:
        old, new = _ground.put("f", b"old"), _ground.put("f", b"new")
        with contextlib.suppress(FileChangedError):
            stat, served = _ground.read("f", version=old.version)
            assert (stat.version, served) in [(old.version, b"old"), (new.version, b"new")]

    def test_a_download_may_be_given_up(self, _ground: Ground) -> None:
        data = noise(40 * BLOCK)
        _ground.put("f", data)
        download = _ground.call(_ground.plugin.read, _ground / "f", 0, len(data), None)
        assert download.readinto(memoryview(bytearray(1))) == 1
        download.interrupt()
        download.close()
        assert _ground.read("f", 7, 9)[1] == data[7:16]

    def test_parts_appear_at_the_commit_and_not_before(self, _ground: Ground) -> None:
        _ground.put("f", b"old")
        upload, data = _upload_two_parts(_ground, "f", Condition())
        assert _ground.read("f")[1] == b"old"
        stat = _ground.call(upload.commit)
        served_stat, served = _ground.read("f")
        assert (stat.size, stat.version) == (len(data), served_stat.version)
        assert (served == data) is True  # Spares pytest a diff of megabytes.

    def test_abort_leaves_no_trace(self, _ground: Ground) -> None:
        _ground.put("old", b"old")
        for name in ("old", "new"):
            upload = _ground.call(_ground.plugin.write, _ground / name, Condition(), None)
            _ground.call(upload.write, 0, memoryview(b"never published"))
            _ground.call(upload.abort)
            _ground.call(upload.abort)
        assert _ground.contents() == {"old": b"old"}

    def test_must_be_absent_refuses_an_existing_file(self, _ground: Ground) -> None:
        _ground.put("target", b"first", Condition(must_be_absent=True))
        with fails(FileExistsError, "target"):
            _ground.put("target", b"second", Condition(must_be_absent=True))
        assert _ground.contents() == {"target": b"first"}

    def test_a_version_condition_refuses_any_other(self, _ground: Ground) -> None:
        first = Condition(version=_ground.put("target", b"first").version)
        _ground.put("target", b"second", first)
        for name in ("target", "absent"):
            with fails(FileChangedError, name):
                _ground.put(name, b"third", first)
        assert _ground.contents() == {"target": b"second"}

    @pytest.mark.parametrize("kind", ["absent", "version"])
    def test_a_condition_is_judged_at_the_commit(self, _ground: Ground, kind: str) -> None:
        condition, refusal = _condition(_ground, kind)
        upload, _ = _upload_two_parts(_ground, "target", condition)
        _ground.put("target", b"the rival's")
        with fails(refusal, "target"):
            _ground.call(upload.commit)
        _ground.call(upload.abort)
        assert _ground.contents() == {"target": b"the rival's"}

    @pytest.mark.parametrize("kind", ["absent", "version"])
    def test_one_of_several_racing_writers_wins(self, _ground: Ground, kind: str) -> None:
        condition, refusal = _condition(_ground, kind)
        start = threading.Barrier(_RACERS, timeout=60)

        def race(data: bytes) -> bytes | None:
            start.wait()
            with contextlib.suppress(refusal):
                _ground.put("target", data, condition)
                return data
            return None

        with ThreadPoolExecutor(_RACERS) as threads:
            entrants = [b"writer %d" % number for number in range(_RACERS)]
            winners = [data for data in threads.map(race, entrants) if data]
        assert winners == [_ground.read("target")[1]]

    def test_list_gives_bare_names_one_level_down(self, _ground: Ground) -> None:
        _ground.fill({"d/a": b"1", "d/ab": b"22", "d/sub/x": b"", "d/sub/y": b"", "d2/z": b""})
        for name in ("d", "d/"):
            entries = _ground.entries(name)
            kinds = [(child, stat.is_dir) for child, stat in entries]
            assert kinds == [("a", False), ("ab", False), ("sub", True)]
            assert [stat.size for _, stat in entries[:2]] == [1, 2]
        assert {"a", "ab"} <= dict(_ground.entries("d", "a")).keys()
        assert "sub" in dict(_ground.entries("d", "su"))

    def test_list_of_no_directory_has_no_entries(self, _ground: Ground) -> None:
        _ground.put("file", b"x")
        for name in ("absent", "file", "fi"):
            with contextlib.suppress(*_NOT_THERE):
                assert _ground.entries(name) == []

    def test_delete_removes_one_file(self, _ground: Ground) -> None:
        _ground.fill({"f": b"1", "f2": b"2"})
        _ground.call(_ground.plugin.delete, _ground / "f")
        with contextlib.suppress(FileNotFoundError):
            _ground.call(_ground.plugin.delete, _ground / "f")
        assert _ground.contents() == {"f2": b"2"}


def _condition(ground: Ground, kind: str) -> tuple[Condition, type[OSError]]:
    """A condition that holds for "target" now, and the error for when it no longer does."""
    if kind == "absent":
        return Condition(must_be_absent=True), FileExistsError
    return Condition(version=ground.put("target", b"original").version), FileChangedError


def _upload_two_parts(ground: Ground, name: str, condition: Condition) -> tuple[Upload, bytes]:
    upload = ground.call(ground.plugin.write, ground / name, condition, None)
    parts = [noise(upload.part_size(0) or BLOCK), b"the last part"]
    for index in (1, 0) if upload.parallel else (0, 1):
        buffer = bytearray(parts[index])
        ground.call(upload.write, index, memoryview(buffer))
        buffer[:4] = b"gone"  # The bytes were only lent.
    return upload, b"".join(parts)
