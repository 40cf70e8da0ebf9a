"""Asking about paths and changing them, through a FileSystem."""

import errno

import pytest

from tffs.core import FileSystem
from tffs.testing.base import Fixtures, Ground, fails
from tffs.testing.files import through_a_file

_START = {"file": b"four", "folder/f": b"inner"}


class NameCases(Fixtures):
    def test_asking_about_a_path(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill(_START)
        file, folder = _ground / "file", _ground / "folder"
        assert (_fs.stat(file).size, _fs.stat(file).is_dir) == (4, False)
        assert (_fs.exists(file), _fs.isfile(file), _fs.isdir(file)) == (True, True, False)
        assert (_fs.exists(folder), _fs.isfile(folder), _fs.isdir(folder)) == (True, False, True)
        for name, kind in _missing(_ground):
            assert not _fs.exists(_ground / name)
            with fails(kind, name):
                _fs.stat(_ground / name)

    def test_listdir(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill({**_START, "void/": None})
        assert _fs.listdir(_ground.top) == ["file", "folder", "void"]
        assert _fs.listdir(_ground / "folder/") == ["f"]
        assert _fs.listdir(_ground / "void") == []
        for name, kind in _missing(_ground, file=NotADirectoryError):
            with fails(kind, name):
                _fs.listdir(_ground / name)

    def test_walk_and_glob(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill({"d/a1": b"", "d/a2": b"", "d/b": b"", "d/s/a3": b"", "d/void/": None})
        assert list(_fs.walk(_ground / "d")) == [
            (_ground / "d", ["s", "void"], ["a1", "a2", "b"]),
            (_ground / "d/s", [], ["a3"]),
            (_ground / "d/void", [], []),
        ]
        for pattern, names in {
            "d/a*": ["d/a1", "d/a2"],
            "d/a[!1]": ["d/a2"],
            "?/*/a?": ["d/s/a3"],
            "d/**/a[23]": ["d/a2", "d/s/a3"],
            "d/b": ["d/b"],
            "d/void": ["d/void"],
            "d/void/*": [],
            "absent/*": [],
        }.items():
            assert _fs.glob(_ground / pattern) == [_ground / name for name in names], pattern

    def test_mkdir(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill(_START)
        _fs.mkdir(_ground / "made")
        for name, kind in [
            ("absent/d", FileNotFoundError),
            ("file", FileExistsError),
            ("folder", FileExistsError),
            ("file/d", NotADirectoryError),
        ]:
            with fails(kind, name):
                _fs.mkdir(_ground / name)
        assert _ground.contents() == {**_START, "made/": None}

    def test_makedirs(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill(_START)
        _fs.makedirs(_ground / "folder/a/b")
        _fs.makedirs(_ground / "folder", exist_ok=True)
        with fails(FileExistsError, "folder"):
            _fs.makedirs(_ground / "folder")
        for name, kind in [("file", FileExistsError), ("file/a/b", NotADirectoryError)]:
            with fails(kind, name):
                _fs.makedirs(_ground / name, exist_ok=True)
        assert _ground.contents() == {**_START, "folder/a/b/": None}

    def test_remove(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill(_START)
        for name, kind in _missing(_ground, folder=IsADirectoryError):
            with fails(kind, name):
                _fs.remove(_ground / name)
        assert _fs.read_bytes(_ground / "file") == b"four"
        _fs.remove(_ground / "file")
        assert not _fs.exists(_ground / "file")
        assert _ground.contents() == {"folder/f": b"inner"}

    def test_rmdir(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill({**_START, "void/": None})
        for name, kind in _missing(_ground, file=NotADirectoryError):
            with fails(kind, name):
                _fs.rmdir(_ground / name)
        with pytest.raises(OSError, match="folder") as caught:
            _fs.rmdir(_ground / "folder")
        assert caught.value.errno == errno.ENOTEMPTY
        _fs.rmdir(_ground / "void")
        assert _ground.contents() == _START

    def test_rmtree(self, _fs: FileSystem, _ground: Ground) -> None:
        _ground.fill({**_START, "fold/a/b": b"1", "fold/void/": None, "void/": None})
        for name, kind in _missing(_ground, file=NotADirectoryError):
            with fails(kind, name):
                _fs.rmtree(_ground / name)
        assert _fs.exists(_ground / "fold/a/b")
        _fs.rmtree(_ground / "fold")
        _fs.rmtree(_ground / "void")
        assert not _fs.exists(_ground / "fold/a/b")
        assert _ground.contents() == _START

    @pytest.mark.parametrize("operation", ["copy", "rename"])
    def test_a_file_goes_to_its_new_name(
        self, _fs: FileSystem, _ground: Ground, operation: str
    ) -> None:
        sources = {"a": b"same size 1", "empty": b""}
        _ground.fill({**sources, "taken": b"same size 2"})
        assert _fs.read_bytes(_ground / "taken") == b"same size 2"
        getattr(_fs, operation)(_ground / "a", _ground / "taken", overwrite=True)
        getattr(_fs, operation)(_ground / "empty", _ground / "new/f")
        assert _fs.read_bytes(_ground / "taken") == b"same size 1"
        assert _fs.exists(_ground / "a") == (operation == "copy")
        left = sources if operation == "copy" else {}
        assert _ground.contents() == {**left, "taken": b"same size 1", "new/f": b""}

    @pytest.mark.parametrize("operation", ["copy", "rename"])
    def test_a_tree_goes_without_its_neighbours(
        self, _fs: FileSystem, _ground: Ground, operation: str
    ) -> None:
        tree = {"ckpt-1/s/f": b"1", "ckpt-1/void/": None}
        _ground.fill({**tree, "ckpt-10/f": b"10"})
        getattr(_fs, operation)(_ground / "ckpt-1", _ground / "best")
        left = tree if operation == "copy" else {}
        arrived = {"best/s/f": b"1", "best/void/": None}
        assert _ground.contents() == {**left, **arrived, "ckpt-10/f": b"10"}

    @pytest.mark.parametrize("operation", ["copy", "rename"])
    def test_a_refused_transfer_changes_nothing(
        self, _fs: FileSystem, _ground: Ground, operation: str
    ) -> None:
        _ground.fill(_START)
        refused: list[tuple[str, str, bool, type[OSError]]] = [
            *((name, "target", False, kind) for name, kind in _missing(_ground)),
            ("file", "folder/f", False, FileExistsError),
            ("file", "folder", True, IsADirectoryError),
            ("folder", "file", True, NotADirectoryError),
            ("folder", "folder/inside", True, OSError),
        ]
        if _ground.plugin.real_directories:
            refused.append(("folder/f", "file/f", True, NotADirectoryError))
        for source, target, overwrite, kind in refused:
            with fails(kind, _ground / source, _ground / target):
                getattr(_fs, operation)(_ground / source, _ground / target, overwrite=overwrite)
        getattr(_fs, operation)(_ground / "file", _ground / "file", overwrite=True)
        assert _ground.contents() == _START


def _missing(ground: Ground, **more: type[OSError]) -> list[tuple[str, type[OSError]]]:
    """A missing target, a missing parent, a path through a file and `more`, each with its error."""
    return [
        ("absent", FileNotFoundError),
        ("absent/f", FileNotFoundError),
        ("file/f", through_a_file(ground)),
        *more.items(),
    ]
