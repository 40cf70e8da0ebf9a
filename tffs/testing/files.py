"""Reading and writing, through a FileSystem."""

from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, cast

import pytest

from tffs.core import FileSystem
from tffs.errors import FileChangedError
from tffs.testing.base import BLOCK, Fixtures, Ground, fails, noise

_ODD_NAMES = ["a #1", "a?b", "a+b", "100%25", "f[1].txt", ".hidden", "\u65e5\u672c"]


def through_a_file(ground: Ground) -> type[OSError]:
    """The error for a path such as `file/x`. To an object store it is just another missing key."""
    return NotADirectoryError if ground.plugin.real_directories else FileNotFoundError


class FileCases(Fixtures):
    def test_every_way_to_read_gives_the_same_bytes(self, _fs: FileSystem, _ground: Ground) -> None:
        data, path = noise(2 * BLOCK + 100), _ground / "f"
        _ground.put("f", data)
        assert _fs.read_bytes(path, BLOCK - 2, 4) == data[BLOCK - 2 : BLOCK + 2]
        assert _fs.read_bytes(path) == data
        assert _fs.read_bytes(path, len(data) - 1, 2) == data[-1:]
        assert _fs.read_bytes(path, len(data) + 1, 2) == b""
        assert _fs.read_ranges(path, [(2 * BLOCK, 500), (3, 4)]) == [data[2 * BLOCK :], data[3:7]]
        buffer = bytearray(len(data))
        assert _fs.read_into(path, buffer, 10) == len(data) - 10
        assert buffer == data[10:] + bytes(10)
        with _fs.open(path, "rb") as file:
            assert file.seek(-5, 2) == len(data) - 5
            assert (file.read(6), file.read(1)) == (data[-5:], b"")
            file.seek(1)
            assert (file.read(3), file.tell()) == (data[1:4], 4)

    def test_threads_share_a_file(self, _fs: FileSystem, _ground: Ground) -> None:
        data = noise(4 * BLOCK)
        _ground.put("f", data)
        offsets = range(0, len(data), 3000)
        with ThreadPoolExecutor(4) as threads:
            pieces = threads.map(lambda at: _fs.read_bytes(_ground / "f", at, 3000), offsets)
            assert b"".join(pieces) == data

    def test_only_a_file_opens_for_reading(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill({"file": b"", "folder/f": b"x"})
        assert _fs.read_bytes(_ground / "file") == b""
        for name, kind in [
            ("absent", FileNotFoundError),
            ("absent/f", FileNotFoundError),
            ("folder", IsADirectoryError),
            ("file/f", through_a_file(_ground)),
        ]:
            with fails(kind, name):
                _fs.open(_ground / name, "rb")

    def test_writing_creates_and_replaces(self, _fs: FileSystem, _ground: Ground) -> None:
        path = _ground / "new/parents/f"
        for data in (b"the longer, first", b"second", b"third!", b""):
            with _fs.open(path, "wb") as file:
                assert file.tell() == 0
                file.write(data)
                assert file.tell() == len(data)
            assert _fs.read_bytes(path) == data
        assert _ground.contents() == {"new/parents/f": b""}

    def test_appending_creates_and_keeps(self, _fs: FileSystem, _ground: Ground) -> None:
        path = _ground / "new/f"
        for size, piece, whole in [(0, "caf\u00e9", "caf\u00e9"), (5, "s\n", "caf\u00e9s\n")]:
            with _fs.open(path, "a", encoding="utf-8") as file:
                assert cast(BinaryIO, file.buffer).tell() == size
                file.write(piece)
            assert _fs.read_bytes(path) == whole.encode()

    @pytest.mark.parametrize("mode", ["wb", "ab"])
    def test_a_write_where_no_file_fits_loses_nothing(
        self, _fs: FileSystem, _ground: Ground, mode: str
    ) -> None:
        before = {"file": b"1", "folder/f": b"2"}
        _ground.fill(before)

        def write(name: str) -> None:
            with _fs.open(_ground / name, mode) as file:
                file.write(b"new")

        if _ground.plugin.real_directories:
            with fails(IsADirectoryError, "folder"):
                write("folder")
            with fails(NotADirectoryError, "file/f"):
                write("file/f")
            assert _ground.contents() == before
            return
        # An object store lets `p` stand beside `p/f`, though MinIO then lists only `p`.
        write("file/f")
        assert (_ground.read("file")[1], _ground.read("file/f")[1]) == (b"1", b"new")
        assert _fs.isfile(_ground / "file")
        assert _fs.listdir(_ground.top) == ["file", "folder"]
        if mode == "wb":
            write("folder")
            assert _fs.read_bytes(_ground / "folder") == b"new"
            assert _fs.read_bytes(_ground / "folder/f") == b"2"

    def test_an_unfinished_write_is_not_published(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.put("old", b"old")
        with pytest.raises(ZeroDivisionError), _fs.open(_ground / "old", "wb") as file:
            file.write(b"half")
            file.flush()
            raise ZeroDivisionError
        text = _fs.open(_ground / "new", "w")
        text.write("half")
        text.discard()
        assert _ground.contents() == {"old": b"old"}

    def test_conditional_writes(self, _fs: FileSystem, _ground: Ground) -> None:
        path = _ground / "target"
        with _fs.open(path, "xb") as file:
            file.write(b"first")
        with fails(FileExistsError, "target"):
            _fs.open(path, "xb")
        with fails(FileExistsError, "target"):
            _fs.write_bytes(path, b"no", overwrite=False)
        first = _fs.stat(path).version
        second = _fs.write_bytes(path, b"second", if_version=first).version
        with fails(FileChangedError, "target"):
            _fs.write_bytes(path, b"no", if_version=first)
        assert (_fs.read_bytes(path), _fs.stat(path).version) == (b"second", second)

    def test_a_reader_never_mixes_versions(self, _fs: FileSystem, _ground: Ground) -> None:
        old, new = noise(100 * BLOCK, 1), noise(100 * BLOCK, 2)
        _ground.put("f", old)
        with _fs.open(_ground / "f", "rb") as file:
            assert file.read(10) == old[:10]
            _ground.put("f", new)
            file.seek(90 * BLOCK)
            try:
                assert file.read(10) == old[90 * BLOCK :][:10]
            except FileChangedError:
                assert _fs.read_bytes(_ground / "f", 0, 10) == new[:10]

    def test_invalidate_shows_a_foreign_change(self, _fs: FileSystem, _ground: Ground) -> None:
        assert not _fs.exists(_ground / "f")
        _ground.put("f", b"old")
        assert _fs.read_bytes(_ground / "f") == b"old"
        _ground.put("f", b"new")
        _fs.invalidate(_ground / "f")
        assert _fs.read_bytes(_ground / "f") == b"new"

    def test_names_are_taken_literally(self, _fs: FileSystem, _ground: Ground) -> None:
        for name in _ODD_NAMES:
            _fs.write_bytes(_ground / name, name.encode())
        assert _fs.listdir(_ground.top) == sorted(_ODD_NAMES)
        read = _fs.read_many([_ground / name for name in _ODD_NAMES])
        assert [data.decode() for data in read] == _ODD_NAMES
