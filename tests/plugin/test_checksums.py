import hashlib

import pytest

import tffs
from tffs.plugin import FileChecksum
from tffs_memory import MemoryPlugin


def sha256(data):
    return hashlib.sha256(data).digest()


@pytest.mark.parametrize(
    "checksum",
    [
        FileChecksum("sha256", sha256(b"one").hex()),
        FileChecksum("sha256", sha256(sha256(b"on") + sha256(b"e")).hex(), (1, 2)),
    ],
)
def test_sync_skips_what_matches_a_plugins_checksum(tmp_path, monkeypatch, checksum):
    monkeypatch.setattr(MemoryPlugin, "checksum", lambda self, stat: checksum)
    source, target = tmp_path / "source", f"memory://{tmp_path.name}"
    with tffs.FileSystem() as fs:
        for name, data in {"same": b"one", "other": b"two"}.items():
            fs.write_bytes(source / name, data)
            fs.write_bytes(f"{target}/{name}", b"one")
        assert fs.sync(source, target, dry_run=True).copied == [f"{target}/other"]
        fs.rmtree(target)
