import errno
import hashlib
import itertools

import pytest

from tests.support import faults
from tests.support.wire import raises_naming
from tffs import FileChangedError
from tffs.plugin import Condition, Stat
from tffs_s3 import S3Plugin

MIB, GIB, TIB = 1 << 20, 1 << 30, 1 << 40
PATH = "s3://bucket/f"
VERSION = hashlib.md5(b"stands in").hexdigest()


def part_sizes(size, **options):
    upload = S3Plugin("s3", options).write(PATH, Condition(), size)
    return [upload.part_size(index) for index in range(10_000)]


@pytest.mark.parametrize("part_size", [5 * MIB, 8 * MIB, 200 * MIB])
def test_a_stream_of_unknown_size_reaches_a_tebibyte_and_starts_with_equal_parts(part_size):
    sizes = part_sizes(None, part_size=part_size)
    assert sum(sizes) >= TIB
    assert set(sizes[:9000]) == {part_size}
    assert sizes == sorted(sizes) and sizes[-1] <= 5 * GIB


def test_parts_that_reach_a_tebibyte_by_themselves_stay_equal_to_the_end():
    assert set(part_sizes(None, part_size=128 * MIB)) == {128 * MIB}


@pytest.mark.parametrize("size", [1, 80 * GIB, TIB + 1, 48 * TIB])
def test_a_known_size_gets_equal_parts(size):
    [part_size] = set(part_sizes(size))
    assert 8 * MIB <= part_size <= 5 * GIB
    assert part_size * 10_000 >= size


def test_past_the_limits_is_refused_before_any_request():
    with raises_naming(OSError, PATH) as too_large:
        part_sizes(49 * TIB)
    with raises_naming(OSError, PATH, "part_size") as too_many:
        S3Plugin("s3", {}).write(PATH, Condition(), None).write(10_000, memoryview(b"x"))
    assert too_large.value.errno == too_many.value.errno == errno.EFBIG


@pytest.fixture
def copy_of_six_gigabytes(bucket, plain_proxy):
    source = bucket.put("source", b"stands in", ContentType="text/csv", Metadata={"by": "me"})
    plugin = S3Plugin("s3", plain_proxy.options()["s3"])
    stat = Stat(6 * 10**9, 0, False, VERSION)
    yield plugin.copy(source, stat, f"{bucket.url}/copy", Condition())
    plugin.close()


def test_a_copy_over_five_gigabytes_goes_in_pinned_parts(plain_proxy, copy_of_six_gigabytes):
    upload, steps = copy_of_six_gigabytes
    for operation, root in (
        ("UploadPartCopy", "CopyPartResult"),
        ("CompleteMultipartUpload", "CompleteMultipartUploadResult"),
    ):
        document = f"<{root}><ETag>e</ETag></{root}>".encode()
        plain_proxy.script(faults.answer(200, document), on=operation, times=None)
    for step in steps:
        step()
    assert upload.commit().size == 6 * 10**9
    parts = [request.headers for request in plain_proxy.seen("UploadPartCopy")]
    ranges = [[int(n) for n in part["x-amz-copy-source-range"][6:].split("-")] for part in parts]
    assert (ranges[0][0], ranges[-1][1]) == (0, 6 * 10**9 - 1)
    assert all(a[1] + 1 == b[0] for a, b in itertools.pairwise(ranges))
    assert {end + 1 - start for start, end in ranges[:-1]} == {128 * MIB}
    assert {part["x-amz-copy-source-if-match"] for part in parts} == {f'"{VERSION}"'}
    [created] = plain_proxy.seen("CreateMultipartUpload")
    assert (created.headers["content-type"], created.headers["x-amz-meta-by"]) == ("text/csv", "me")


def test_a_source_that_changes_during_a_copy_is_named(bucket, plain_proxy, copy_of_six_gigabytes):
    upload, steps = copy_of_six_gigabytes

    def change_and_refuse(exchange):
        bucket.put("source", b"changed")
        faults.refuse(412, "PreconditionFailed")(exchange)

    plain_proxy.script(change_and_refuse, on="UploadPartCopy")
    with raises_naming(FileChangedError, f"{bucket.url}/source"):
        steps[0]()
    upload.abort()
    assert bucket.open_uploads() == []
