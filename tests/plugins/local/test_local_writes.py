"""Local writes replace a file in one step, and otherwise behave as built-in `open` does."""

import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.filesystems import noise
from tffs import FileChangedError
from tffs_local import plugin, publishing


def failing(number):
    def fail(*arguments, **options):
        raise OSError(number, os.strerror(number))

    return fail


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(params=["this system", "no nameless files", "no links", "no renameat2", "cached"])
def fs(request, make_fs, monkeypatch, tmp_path):
    """Each case runs on what the system offers, and on the fallbacks for other systems."""
    monkeypatch.chdir(tmp_path)
    if request.param == "no nameless files":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    if request.param == "no links":
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    if request.param in ("no links", "no renameat2"):
        monkeypatch.setattr(publishing, "_renameat2", None)
    mask = os.umask(0o027)
    yield make_fs(options={"file": {"cache": request.param == "cached"}})
    os.umask(mask)


def test_a_new_file_obeys_the_umask_and_an_old_one_keeps_its_mode(fs, tmp_path):
    path = tmp_path / "f"
    fs.write_bytes(path, b"one")
    assert mode_of(path) == 0o640
    path.chmod(0o755)
    written = fs.write_bytes(path, noise(600_000))
    assert (mode_of(path), path.read_bytes()) == (0o755, noise(600_000))
    assert fs.stat(path) == written


def test_no_temporary_file_or_descriptor_is_left(fs):
    descriptors = len(os.listdir("/dev/fd"))
    winner, loser, discarded = (fs.open("f", "xb") for _ in range(3))
    for file in (winner, loser, discarded):
        file.write(bytes(1 << 20))
    winner.close()
    discarded.discard()
    with pytest.raises(FileExistsError):
        loser.close()
    assert os.listdir() == ["f"]
    assert len(os.listdir("/dev/fd")) <= descriptors


def test_a_write_goes_through_a_link_but_x_does_not(fs, tmp_path):
    os.symlink("real", "link")
    with pytest.raises(FileExistsError):
        fs.open("link", "x")
    for data in (b"creates", b"replaces"):
        fs.write_bytes("link", data)
        assert (os.readlink("link"), (tmp_path / "real").read_bytes()) == ("real", data)
        assert fs.read_bytes("real") == data


def test_changing_directory_does_not_move_an_open_file(fs, tmp_path):
    os.mkdir("elsewhere")
    with fs.open("f", "w") as file:
        file.write("here")
        os.chdir("elsewhere")
    assert (tmp_path / "f").read_text() == "here"


def test_the_longest_name_works(fs):
    fs.write_bytes("n" * 255, b"data")
    assert fs.read_bytes("n" * 255) == b"data"


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("d", IsADirectoryError),
        ("f/g", NotADirectoryError),
        ("", FileNotFoundError),
        ("missing/.", (FileNotFoundError, IsADirectoryError)),
    ],
)
def test_a_bad_path_fails_at_open_and_is_named(fs, path, error):
    os.mkdir("d")
    fs.write_bytes("f", b"")
    for mode in ("w", "a"):
        with pytest.raises(error) as caught:
            fs.open(path, mode)
        assert caught.value.filename == path


def test_a_read_only_file_is_treated_as_builtin_open_treats_it(fs, tmp_path):
    path = tmp_path / "f"
    path.write_bytes(b"old")
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # Root may.
        fs.write_bytes(path, b"new")
        assert (path.read_bytes(), mode_of(path)) == (b"new", 0o444)
    else:
        with pytest.raises(PermissionError):
            fs.write_bytes(path, b"new")


def test_pipes_and_devices_are_written_directly(fs, tmp_path):
    os.mkfifo("pipe")
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit((tmp_path / "pipe").read_bytes)
        fs.write_bytes("pipe", noise(200_000))
        assert received.result() == noise(200_000)
    assert (tmp_path / "pipe").is_fifo()
    with open("held", "w+b") as held:
        fs.write_bytes(f"/dev/fd/{held.fileno()}", b"in place")
        assert os.pread(held.fileno(), 100, 0) == b"in place"


def test_appends_land_at_once_and_interleave(fs, tmp_path):
    with fs.open("log", "a") as one, fs.open("log", "a") as two:
        for file, text in ((one, "a"), (two, "b"), (one, "c")):
            file.write(text)
        assert (tmp_path / "log").read_text() == "abc"


@pytest.mark.parametrize("call", ["write", "fsync"])
def test_a_full_disk_keeps_the_old_file(fs, monkeypatch, call):
    fs.write_bytes("f", b"old")
    with monkeypatch.context() as patch:
        patch.setattr(os, call, failing(errno.ENOSPC))
        with pytest.raises(OSError) as caught, fs.open("f", "wb") as file:
            file.write(bytes(1 << 20))
        with pytest.raises(OSError, match="No space"), fs.open("log", "ab") as file:
            file.write(b"line")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, "f")
    assert (sorted(os.listdir()), fs.read_bytes("f")) == (["f", "log"], b"old")


def test_a_mount_that_cannot_sync_still_works(fs, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    fs.write_bytes("f", b"data")
    assert fs.read_bytes("f") == b"data"


def test_quick_rewrites_of_one_size_have_different_versions(fs):
    versions = [fs.write_bytes("f", b"x").version for _ in range(10)]
    assert len(set(versions)) == 10
    with pytest.raises(FileChangedError):
        fs.write_bytes("f", b"y", if_version=versions[-3])


def test_a_rename_keeps_the_file_itself_and_replaces_nothing_unasked(fs):
    fs.write_bytes("a", b"a")
    inode = os.stat("a").st_ino
    fs.rename("a", "d/b")
    fs.rename("d", "e/d")
    assert (os.listdir(), os.stat("e/d/b").st_ino) == (["e"], inode)


def test_one_link_replaces_another(fs):
    for name in ("one", "two"):
        fs.write_bytes(f"{name}/f", name.encode())
    for name, target in (("latest", "one"), ("next", "two"), ("broken", "nowhere")):
        os.symlink(target, name)
    with pytest.raises(FileExistsError):
        fs.rename("next", "latest")
    assert fs.read_bytes("latest/f") == b"one"
    fs.rename("next", "latest", overwrite=True)
    fs.rename("broken", "moved")
    assert (fs.read_bytes("latest/f"), fs.read_bytes("one/f")) == (b"two", b"one")
    assert sorted(os.listdir()) == ["latest", "moved", "one", "two"]


def test_a_move_to_another_device_copies_with_the_permissions(fs, monkeypatch, tmp_path):
    monkeypatch.setattr(plugin, "publish", failing(errno.EXDEV))
    monkeypatch.setattr(plugin, "_COPY_STEP", 1000)
    for name, mode in (("secret", 0o600), ("script", 0o750)):
        fs.write_bytes(f"old/{name}", noise(2500, mode))
        os.chmod(f"old/{name}", mode)
    fs.rename("old", "new")
    assert os.listdir() == ["new"]
    for name, mode in (("secret", 0o600), ("script", 0o750)):
        path = tmp_path / "new" / name
        assert (mode_of(path), path.read_bytes()) == (mode, noise(2500, mode))


def test_a_new_file_replaces_one_that_appeared_while_it_was_written(fs, tmp_path):
    with fs.open("f", "wb") as file:
        file.write(b"mine")
        (tmp_path / "f").write_bytes(b"theirs")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("f", b"mine")]


def test_a_write_stays_in_the_folder_that_a_link_led_to_when_it_began(fs, tmp_path):
    (tmp_path / "one").mkdir(), (tmp_path / "two").mkdir()
    os.symlink("one", "latest")
    with fs.open("latest/f", "wb") as file:
        file.write(b"data")
        os.unlink("latest"), os.symlink("two", "latest")
    assert (os.listdir("one"), os.listdir("two")) == (["f"], [])
