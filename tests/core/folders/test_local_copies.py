"""`cached_path` and `release_path`."""

import errno
import multiprocessing
import os
import shutil
import signal
import sqlite3
import threading
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.filesystems import noise
from tests.support.local_copies import (
    MODEL,
    SIZE,
    Event,
    contents,
    fetched,
    released,
    survives_clear,
)
from tests.support.waiting import Child, until
from tffs.cache import machine
from tffs.cache.disk import copies, copy_files
from tffs.errors import UnsupportedError


def test_a_folder_is_copied_once_and_is_read_only(process, spy, model):
    local = process().cached_path(model)
    assert contents(local) == MODEL and Path(local).name == "model"
    assert not any(os.stat(f"{local}/{name}").st_mode & 0o222 for name in MODEL)
    assert fetched(spy) == ["config.json", "vocab.txt", "weights.bin"]
    assert process().cached_path(model + "/") == local
    assert fetched(spy) == []


def test_a_large_file_comes_in_ranges_and_is_kept_only_once(bucket, make_fs, tmp_path):
    fs = make_fs(disk_cache_dir=tmp_path, options=bucket.options())
    local = Path(fs.cached_path(bucket.put("dir/big.npy", data := noise(3_000_001))))
    assert local.read_bytes() == data and local.name == "big.npy"
    assert fs.metrics()["bytes_fetched"] == len(data)
    assert fs._core.disk.usage().entries == 0


def test_a_file_a_folder_and_a_selection_share_their_files(process, spy, model):
    fs = process()
    file = fs.cached_path(f"{model}/weights.bin")
    some = fs.cached_path(model, include=["*.bin", "sub/*"])
    assert sorted(contents(some)) == ["sub/vocab.txt", "weights.bin"]
    assert os.path.samefile(file, f"{fs.cached_path(model)}/weights.bin")
    assert fetched(spy) == ["config.json", "vocab.txt", "weights.bin"]
    with pytest.raises(FileNotFoundError, match="include"):
        fs.cached_path(model, include="*.onnx")


def test_excluded_files_are_neither_fetched_nor_in_the_copy(process, spy, model):
    fs = process()
    assert sorted(contents(fs.cached_path(model, exclude=["*.bin", "sub"]))) == [
        "config.json",
        "empty",
    ]
    assert fetched(spy) == ["config.json"]
    both = fs.cached_path(model, include=["*.json", "*.txt"], exclude="config.*")
    assert sorted(contents(both)) == ["sub/vocab.txt"]
    with pytest.raises(FileNotFoundError, match="exclude"):
        fs.cached_path(model, exclude="*")


def test_blocks_in_the_disk_tier_are_not_fetched_again(process, spy, model):
    fs = process()
    fs.prefetch(f"{model}/weights.bin")
    spy.reads.clear()
    assert contents(fs.cached_path(model)) == MODEL
    assert "weights.bin" not in fetched(spy)


@pytest.mark.parametrize("release", [False, True])
def test_a_change_gives_a_new_folder_and_costs_only_the_changed_file(process, spy, model, release):
    fs = process(size=1.6 * SIZE)
    old = released(fs, model) if release else fs.cached_path(model)
    spy.put("model/config.json", b"[]")
    spy.delete("model/empty")
    spy.reads.clear()
    new = contents(fs.cached_path(model))
    assert new == {name: data for name, data in MODEL.items() if data} | {"config.json": b"[]"}
    assert fetched(spy) == ["config.json"]
    assert release or contents(old) == MODEL


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_change_during_the_download_gives_the_new_version(process, spy, model, is_deleted):
    def change(operation, path):
        if operation == "read" and path.endswith("weights.bin"):
            spy.before = lambda *_: None
            spy.put("model/config.json", b"[]")
            spy.delete("model/weights.bin") if is_deleted else spy.put("model/weights.bin", b"new")

    spy.before = change
    fs = process()
    found = contents(fs.cached_path(model))
    assert found["config.json"] == b"[]"
    assert found.get("weights.bin") == (None if is_deleted else b"new")
    fs._core.disk.clear()
    assert fs._core.disk.usage().copies == 1  # The first try is not held.


def test_a_local_path_is_itself_and_a_missing_one_is_an_error(process, spy, tmp_path):
    fs = process()
    assert fs.cached_path(tmp_path) == fs.cached_path(f"file://{tmp_path}") == str(tmp_path)
    fs.release_path(tmp_path)
    for missing in f"{tmp_path}/none", f"{spy.url}/none":
        with pytest.raises(FileNotFoundError, match="none"):
            fs.cached_path(missing)
    with pytest.raises(ValueError, match="what cached_path returned"):
        fs.release_path(spy.url)


def test_odd_keys_stay_inside_the_folder(bucket, make_fs, tmp_path):
    fs = make_fs(disk_cache_dir=tmp_path, options=bucket.options())
    for key in "../../x", "/etc/y", "a/./b..", "hollow/":
        bucket.put(f"m/{key}", key.encode() * (key != "hollow/"))
    local = fs.cached_path(f"{bucket.url}/m")
    assert contents(local) == {
        "%2E%2E/%2E%2E/x": b"../../x",
        "etc/y": b"/etc/y",
        "a/b..": b"a/./b..",
    }
    assert os.listdir(f"{local}/hollow") == []
    bucket.put("m/etc/y", b"")
    with pytest.raises(UnsupportedError, match="the name is the same"):
        fs.cached_path(f"{bucket.url}/m")


def test_what_cannot_fit_is_refused_before_any_download_or_eviction(process, spy):
    fs = process()
    held = fs.cached_path(spy.put("held", noise(SIZE)))
    unused = released(fs, spy.put("unused", noise(SIZE)))
    spy.reads.clear()
    for size, cause in (3 * SIZE, "needs 307,200 bytes"), (2 * SIZE, "in use take 106,496"):
        with pytest.raises(OSError, match=f"{cause}.*disk_cache_size") as raised:
            fs.cached_path(path := spy.put("large", bytes(size)))
        assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, path)
    assert spy.reads == [] and unused.exists()
    fs.release_path(held)
    assert os.path.getsize(fs.cached_path(path)) == 2 * SIZE
    assert not os.path.exists(held) and not unused.exists()


def test_a_small_disk_limits_the_cache_too(process, spy, monkeypatch):
    fs = process(size="1GiB")
    unused = released(fs, spy.put("unused", noise(SIZE)))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=SIZE // 2))
    with pytest.raises(OSError, match="No room"):
        fs.cached_path(spy.put("large", bytes(2 * SIZE)))
    fs.cached_path(spy.put("next", bytes(SIZE)))
    assert not unused.exists()


def test_copies_and_blocks_evict_each_other_least_recently_used_first(process, spy):
    fs = process()
    a, b, c, d, e = (spy.put(name, noise(SIZE)) for name in "abcde")
    first, second = released(fs, a), released(fs, b)
    released(fs, a)
    fs.prefetch(c)
    assert first.exists() and not second.exists()
    fs.cached_path(d)
    assert not first.exists() and fs._core.disk.usage().entries == 1
    fs.cached_path(e)
    usage = fs._core.disk.usage()
    assert (usage.entries, usage.copies) == (0, 2)
    assert fs.read_bytes(c) == noise(SIZE) and fs._core.disk.usage() == usage


def test_prefetch_warns_if_held_copies_leave_it_no_room(process, spy, caplog):
    fs = process()
    local = fs.cached_path(spy.put("held", noise(SIZE)))
    shards = [spy.put(name, noise(SIZE)) for name in "ab"]
    fs.prefetch(shards)
    assert "disk_cache_size" in caplog.text
    caplog.clear()
    fs.release_path(local)
    fs.prefetch(shards)
    assert caplog.text == ""


def test_a_copy_stays_until_every_process_that_asked_has_ended_or_released_it(process, model):
    fs, has_asked = process(), Event()
    other = Child(lambda: (fs.cached_path(model), has_asked.set(), signal.pause()))
    assert has_asked.wait(30)
    local = released(fs, model)
    assert survives_clear(fs, local)
    fs.cached_path(model)
    fs.cached_path(model)
    other.kill()
    fs.close()
    assert survives_clear(process(), local)
    process().release_path(f"{local}/")
    assert not survives_clear(process(), local)


def test_a_forked_child_holds_its_parents_copies_apart_from_it(process, model):
    fs, has_started = process(), Event()
    local = fs.cached_path(model)
    assert Child(lambda: (fs.release_path(local), survives_clear(fs, local))[1]).result()
    worker = Child(lambda: (has_started.set(), signal.pause()))
    assert has_started.wait(30)
    fs.release_path(local)
    assert survives_clear(fs, local)
    worker.kill()
    assert not survives_clear(fs, local)


def test_threads_and_processes_that_ask_at_once_share_one_download(process, spy, model):
    fs, start = process(), multiprocessing.get_context("fork").Barrier(4)

    def ask():
        start.wait(30)
        with ThreadPoolExecutor(2) as pool:
            found = list(pool.map(lambda _: contents(fs.cached_path(model)), range(2)))
        return found == [MODEL] * 2, fs.metrics()["bytes_fetched"]

    results = [child.result() for child in [Child(ask) for _ in range(4)]]
    assert all(is_right for is_right, _ in results)
    assert sum(count for _, count in results) == sum(map(len, MODEL.values()))


def test_a_killed_download_is_taken_over_and_its_whole_files_are_kept(process, spy, model, stalled):
    fs = process()
    assert list(Path(fs._core.disk.root).glob("copies/**/weights.bin")) == []
    threading.Timer(0.05, stalled.kill).start()
    assert contents(fs.cached_path(model)) == MODEL
    assert fetched(spy) == ["weights.bin"]


def test_what_a_killed_download_leaves_is_counted_and_evicted(process, stalled):
    stalled.kill()
    disk = process()._core.disk
    assert disk.usage().size > SIZE
    disk.clear()
    assert disk.usage().size == 0
    assert not [name for name in contents(disk.root) if "/" in name]


def test_a_stalled_download_is_not_waited_for_and_does_no_harm(
    process, model, stalled, monkeypatch
):
    monkeypatch.setattr(copies, "_STALLED_SECONDS", 0.01)
    local = process().cached_path(model)
    before = os.stat(f"{local}/weights.bin").st_ino
    stalled.go_on()
    assert stalled.result() == contents(local) == MODEL
    assert os.stat(f"{local}/weights.bin").st_ino == before
    root = Path(process()._core.disk.root)
    until(lambda: not list(root.glob("unsynced/*/*")))  # The second download takes no room.


def test_a_failed_download_names_the_file_and_holds_nothing(process, spy, model):
    def refuse(operation, path):
        if operation == "read":
            raise PermissionError(errno.EACCES, "Denied", path)

    fs, spy.before = process(), refuse
    with pytest.raises(PermissionError, match=model):
        fs.cached_path(model)
    fs._core.disk.clear()
    assert fs._core.disk.usage().size == 0


def test_files_that_someone_overwrote_or_moved_away_are_restored(process, spy, model, tmp_path):
    local = Path(process().cached_path(model))
    (local / "config.json").chmod(0o600)
    (local / "config.json").write_bytes(b"[]")
    (local / "weights.bin").rename(tmp_path / "moved")
    spy.reads.clear()
    assert contents(process().cached_path(model)) == MODEL
    assert fetched(spy) == ["config.json"]


@pytest.mark.parametrize("added", ["model.safetensors", "sub/Vocab.txt", "new/f", "../f"])
def test_a_file_that_was_added_is_not_served(process, spy, model, added):
    fs = process()
    old = fs.cached_path(model)
    (file := Path(old, added)).parent.mkdir(exist_ok=True)
    file.write_bytes(b"mine")
    spy.reads.clear()
    new = fs.cached_path(model)
    assert contents(new) == MODEL and not os.path.exists(f"{new}/{added}")
    assert process().cached_path(model) == new and file.read_bytes() == b"mine"
    fs.release_path(old)
    assert contents(process().cached_path(model)) == contents(old) == MODEL
    assert fetched(spy) == []


@pytest.mark.parametrize("names", ["A.txt a.txt", "D/x d/y", "A a/x", "\xe9 e\u0301"])
def test_names_that_the_disk_takes_for_one_are_refused(process, spy, monkeypatch, names):
    def fold(name):
        return unicodedata.normalize("NFD", name).lower()

    def lexists(path):
        folder, name = os.path.split(path)
        return os.path.isdir(folder) and fold(name) in map(fold, os.listdir(folder))

    for name in names.split():
        spy.put(f"m/{name}", name.encode())
    fs = process()
    monkeypatch.setattr(os.path, "lexists", lexists)
    with pytest.raises(UnsupportedError, match=r"cannot tell.*exclude"):
        fs.cached_path(f"{spy.url}/m")
    first = names.split()[0]
    assert contents(fs.cached_path(f"{spy.url}/m", include=first)) == {first: first.encode()}


def test_a_damaged_file_that_is_discarded_is_fetched_again(process, spy, model):
    fs = process()
    fs.prefetch(path := f"{model}/weights.bin")
    weights = Path(fs.cached_path(model), "weights.bin")
    spy.reads.clear()
    with weights.open("rb") as old:
        fs._core.local_copies().discard(fs._core.locate(path), fs.stat(path))
        assert contents(process().cached_path(model)) == MODEL
        assert not os.path.samestat(weights.stat(), os.fstat(old.fileno()))
    assert fetched(spy) == ["weights.bin"]


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_evicts_whatever_a_killed_download_was_charged(
    process, spy, monkeypatch, number
):
    def free(root):
        return int(2.5 * SIZE) - sum(file.stat().st_size for file in Path(root).glob("files/*"))

    def pwrite(descriptor, data, offset, pwrite=os.pwrite):
        if offset + len(data) > free(fs._core.disk.root):
            raise OSError(number, os.strerror(number))
        return pwrite(descriptor, data, offset)

    def die_in_a_download():
        spy.before = lambda operation, _: operation == "read" and os._exit(0)
        fs.cached_path(spy.put("killed", bytes(2 * SIZE)))

    fs = process(size="1GiB")
    first, second = (released(fs, spy.put(name, noise(SIZE))) for name in "ab")
    with pytest.raises(AssertionError, match="died"):
        Child(die_in_a_download).result()
    monkeypatch.setattr(os, "pwrite", pwrite)
    monkeypatch.setattr(shutil, "disk_usage", lambda root: SimpleNamespace(free=free(root)))
    spy.reads.clear()
    assert Path(fs.cached_path(spy.put("c", noise(SIZE)))).read_bytes() == noise(SIZE)
    assert fetched(spy) == ["c"] and second.exists() and not first.exists()
    with pytest.raises(OSError, match="No room"):
        fs.cached_path(spy.put("d", noise(2 * SIZE)))


def test_a_slow_sync_leaves_a_newer_download_of_its_file_alone(process, spy, monkeypatch):
    in_fsync, may_end, syncing = threading.Event(), threading.Event(), []

    def fsync(descriptor):
        syncing.append(threading.current_thread())
        in_fsync.set()
        may_end.wait(30)

    def end_the_sync(operation, path):
        if operation == "read":
            may_end.set()
            syncing[0].join(30)

    monkeypatch.setattr(os, "fsync", fsync)
    fs, path = process(), spy.put("f", b"data")
    local = released(fs, path)
    assert in_fsync.wait(30) and not survives_clear(fs, local)
    spy.reads.clear()
    spy.before = end_the_sync
    assert Path(fs.cached_path(path)).read_bytes() == b"data"
    assert fetched(spy) == ["f"]


@pytest.mark.parametrize("was_synced", [False, True])
def test_after_a_reboot_only_synced_files_are_trusted(process, spy, model, monkeypatch, was_synced):
    if not was_synced:
        monkeypatch.setattr(copy_files, "sync", lambda paths, locks: None)

    def before_reboot():
        fs = process()
        weights = Path(fs.cached_path(model), "weights.bin")
        until(lambda: not (was_synced and list(Path(fs._core.disk.root).glob("unsynced/*/*"))))
        if not was_synced:  # Its size and time reached the disk, but its bytes did not.
            status = weights.stat()
            weights.chmod(0o600)
            weights.write_bytes(bytes(SIZE))
            os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))

    Child(before_reboot).result()
    monkeypatch.setattr(machine, "boot_id", lambda: "next")
    spy.reads.clear()
    assert contents(process().cached_path(model)) == MODEL
    assert len(spy.reads) == (0 if was_synced else 3)


def test_a_sandbox_on_one_cache_spoils_no_download(process, spy, model, stalled, monkeypatch):
    monkeypatch.setattr(machine, "boot_id", lambda: "another")
    process().cached_path(f"{model}/config.json")
    stalled.go_on()
    assert contents(process().cached_path(model)) == stalled.result() == MODEL
    assert fetched(spy) == []


def test_copies_are_evicted_on_a_disk_with_no_room_for_a_journal(process, spy, monkeypatch):
    class OnFullDisk(sqlite3.Connection):
        def execute(self, statement, *arguments):
            is_write = statement.startswith(("INSERT", "DELETE"))
            if is_write and super().execute("PRAGMA journal_mode").fetchone() != ("memory",):
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            return super().execute(statement, *arguments)

    first = released(process(), spy.put("first", noise(2 * SIZE)))
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=OnFullDisk))
    second = released(fs := process(), spy.put("second", noise(2 * SIZE)))
    assert second.exists() and not first.exists()
    assert not survives_clear(fs, second)


def test_a_cache_that_cannot_be_made_says_how_to_move_it(process, model, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(NotADirectoryError) as raised:
        process().cached_path(model)
    assert "TFFS_DISK_CACHE_DIR" in raised.value.__notes__[0]


def test_a_resolved_path_is_released_too(process, model, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "cache").symlink_to("disk")
    fs = process()
    fs.release_path(local := Path(fs.cached_path(model)).resolve())
    assert not survives_clear(fs, local)


def test_the_cache_may_be_deleted_during_a_download(process, spy, tmp_path):
    def delete(operation, path):
        if operation == "read":
            spy.before = lambda *_: None
            shutil.rmtree(tmp_path / "cache")

    fs, spy.before = process(), delete
    local = fs.cached_path(spy.put("f", b"data"))
    assert Path(local).read_bytes() == b"data" and survives_clear(fs, local)


def test_a_lost_index_is_rebuilt_with_the_copies(process, model):
    fs = process()
    local = released(fs, model)
    released(fs, f"{model}/weights.bin")
    before = fs._core.disk.usage()
    os.unlink(f"{fs._core.disk.root}/index.sqlite")
    assert process()._core.disk.usage() == before
    assert not survives_clear(process(), local)
    assert os.listdir(f"{fs._core.disk.root}/files") == []
