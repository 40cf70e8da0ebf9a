"""MinIO's ETags are real ones: by parts, and no checksum at all for an encrypted object."""

import os
import shutil

import pytest

PART = 5 << 20


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_sync_skips_only_what_is_known_to_be_equal(
    make_fs, minio_tls, tmp_path, monkeypatch, is_encrypted
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    bucket, source = minio_tls.new_bucket(), tmp_path / "source"
    key = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32} if is_encrypted else {}
    fs = make_fs(options=bucket.options(part_size=PART, extra_args=key))
    files = {"large": os.urandom(PART + 1), "small": b"one"}
    for name, data in files.items():
        fs.write_bytes(source / name, data)
    hops = [(source, f"{bucket.url}/a"), (f"{bucket.url}/a", f"{bucket.url}/b")]
    hops.append((f"{bucket.url}/b", tmp_path / "back"))

    def copies():
        return [len(fs.sync(*hop).copied) for hop in hops]

    assert copies() == [2, 2, 2]
    assert copies() == [0, 0, 0]
    files = {"large": files["large"][::-1], "small": b"two"}
    for name, data in files.items():
        (source / name).write_bytes(data)
    assert copies() == [2, 2, 2]
    assert {name: (tmp_path / "back" / name).read_bytes() for name in files} == files

    shutil.rmtree(tmp_path / "cache")
    assert len(fs.sync(*hops[0]).copied) == (2 if is_encrypted else 0)
