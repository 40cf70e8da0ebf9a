import uuid

import pytest

import tffs
from tffs import gfile


@pytest.fixture(params=["local", "memory", "s3"])
def top(request, tmp_path):
    """An empty directory on each kind of store."""
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        with tffs.configure(options=bucket.options()):
            yield bucket.url
    else:
        path = str(tmp_path) if request.param == "local" else f"memory://{uuid.uuid4().hex}"
        gfile.makedirs(path)
        yield path
