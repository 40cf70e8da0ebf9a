"""Which machines and containers share a cache's folder."""

import os
from types import SimpleNamespace

import pytest

from tffs.cache import machine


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
