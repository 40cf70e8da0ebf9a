"""Which machines, containers and releases share a cache's folder."""

import os
from types import SimpleNamespace

import pytest

from tests.support.waiting import Child
from tffs.cache import machine
from tffs.cache.disk import copy_files


@pytest.mark.parametrize(
    ("kind", "boot", "host", "is_shared"),
    [
        ("nfs4", "other", "other", False),
        ("lustre", "other", "other", False),
        ("nfs4", "first", "container", True),
        ("nfs4", "restarted", "first", True),
        ("ext4", "restarted", "container", True),
    ],
)
def test_each_machine_has_one_folder(
    make_fs, spy, tmp_path, monkeypatch, kind, boot, host, is_shared
):
    def fetched_on(boot, host):
        monkeypatch.setattr(machine, "boot_id", lambda: boot)
        monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename=host))
        fs = make_fs(disk_cache_dir=tmp_path / "new/cache")
        assert fs.read_bytes(path) == b"data"
        return fs.metrics()["bytes_fetched"]

    path = spy.put("f", b"data")
    monkeypatch.setattr(machine, "filesystem_type", lambda device: kind)
    assert [fetched_on("first", "first"), fetched_on(boot, host)] == [4, 0 if is_shared else 4]


def test_the_type_of_a_mount_is_found():
    has_proc = os.path.exists("/proc/self/mountinfo")
    assert not has_proc or machine.filesystem_type(os.stat("/proc").st_dev) == "proc"


def test_the_folder_of_version_3_is_taken_over_once_it_is_not_in_use(make_fs, spy, tmp_path):
    block, copied, older = spy.put("a", b"1"), spy.put("b", b"2"), f"{tmp_path}/tffs-v3-"
    older += str(os.geteuid())

    def use():
        fs = make_fs(disk_cache_dir=tmp_path)
        return fs.read_bytes(block), fs.cached_path(copied), fs.metrics()["bytes_fetched"]

    def root():
        return make_fs(disk_cache_dir=tmp_path)._core.disk.root

    Child(use).result()
    os.rename(newer := root(), older)
    locks = copy_files.copy_locks(older)
    assert locks.share(copy_files.boot_lock(), locks)
    assert Child(root).result() == newer and os.path.exists(older)
    locks.unshare(copy_files.boot_lock(), locks)
    assert use()[-1] == 0 and not os.path.exists(older)
