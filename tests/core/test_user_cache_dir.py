"""The default folder for copies, indexes and the records of syncs."""

import os
import pwd
import tempfile

import pytest

import tffs
from tffs.core import user_cache_dir


@pytest.fixture(autouse=True)
def _user_with_no_entry(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(pwd, "getpwuid", lambda number: {}[number])
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, f"tffs-{os.geteuid()}"),
        ({"HOME": "{}/file"}, f"tffs-{os.geteuid()}"),
        ({"HOME": "{}", "XDG_CACHE_HOME": "relative"}, ".cache/tffs"),
        ({"HOME": "{}", "XDG_CACHE_HOME": "{}/xdg"}, "xdg/tffs"),
    ],
)
def test_it_is_a_proper_folder_and_private(tmp_path, monkeypatch, variables, expected):
    (tmp_path / "file").touch()
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(tmp_path))
    for _ in range(2):
        assert user_cache_dir() == str(tmp_path / expected)
        assert (tmp_path / expected).stat().st_mode & 0o777 == 0o700
        (tmp_path / expected).chmod(0o755)


def test_a_link_in_its_place_is_refused(tmp_path):
    (tmp_path / f"tffs-{os.geteuid()}").symlink_to(tmp_path)
    with pytest.raises(PermissionError, match="own"):
        user_cache_dir()


def test_a_setting_never_names_a_folder_called_tilde():
    with pytest.raises(ValueError, match="Set HOME"):
        tffs.FileSystem(disk_cache_dir="~/cache")
