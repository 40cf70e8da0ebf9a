"""An empty directory on each backend, so that one test body runs on them all."""

import posixpath
import uuid

import pytest


class Place:
    """`place / "a/b"` is a path inside it, taken literally."""

    def __init__(self, fs, root):
        self.fs = fs
        self.root = root

    def __truediv__(self, name):
        return f"{self.root}/{name}"

    def fill(self, files):
        for name, data in files.items():
            self.fs.write_bytes(self / name, data)

    def files(self, inside=""):
        """The bytes of every file, by relative name."""
        top = self / inside if inside else self.root
        paths = [
            posixpath.join(directory, name)
            for directory, _, names in self.fs.walk(top)
            for name in names
        ]
        return {path[len(top) + 1 :]: self.fs.read_bytes(path) for path in paths}


@pytest.fixture
def local(make_fs, tmp_path):
    (tmp_path / "top").mkdir()
    return Place(make_fs(), str(tmp_path / "top"))


@pytest.fixture
def memory(make_fs):
    place = Place(make_fs(), f"memory://{uuid.uuid4().hex}")
    place.fs.makedirs(place.root)
    yield place
    place.fs.rmtree(place.root)


@pytest.fixture
def s3(make_fs, bucket):
    return Place(make_fs(options=bucket.options(part_size=5 << 20)), bucket.url)


@pytest.fixture(params=["local", "memory", "s3"])
def place(request):
    return request.getfixturevalue(request.param)
