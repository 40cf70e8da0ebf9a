"""Keys that end in "/" and hold bytes, checked alike on moto and MinIO."""

import os

import pytest

from tffs import UnsupportedError
from tffs.integrations.fsspec import TffsFileSystem

FULL_MARKERS = ["old/", "old/hollow/", "old/full/"]


def check_a_full_marker_is_kept(fs, bucket, folder, marker):
    path = bucket.put(marker, b"bytes")
    bucket.put("old/full/f", b"f")
    for call in (fs.copy, fs.rename):
        for source, target in (("old", f"{bucket.url}/new"), ("old/", folder / "new")):
            with pytest.raises(UnsupportedError, match="marker holds bytes") as caught:
                call(f"{bucket.url}/{source}", target)
            assert caught.value.filename == path
    assert (sorted(bucket.keys()), os.listdir(folder)) == (sorted([marker, "old/full/f"]), [])

    file_by_file = TffsFileSystem(options=bucket.options(), skip_instance_cache=True)
    with pytest.raises(UnsupportedError, match="marker holds bytes"):
        file_by_file.mv(f"{bucket.url}/old", f"{bucket.url}/new/", recursive=True)
    assert (bucket.get(marker), bucket.get("new/old/full/f")) == (b"bytes", b"f")
