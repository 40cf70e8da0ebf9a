"""The case has a process of its own, which starts without moto and in which sockets fail."""

import os
import subprocess
import sys

SCRIPT = """
import functools, socket, sys
import boto3, tffs

attempts = []
def refuse(*arguments, **options):
    attempts.append(arguments)
    raise AssertionError("a socket was about to be used")
socket.getaddrinfo = socket.socket.connect = refuse

fs = tffs.FileSystem(stat_ttl=1000, options={"s3": {"part_size": 5 << 20}})
fs.invalidate("s3://bucket/f")  # Makes the session.
assert "botocore.client" in sys.modules and "moto" not in sys.modules
from moto import mock_aws

for content in (b"first", b"second"):
    with mock_aws():
        client = boto3.Session().client("s3")
        client.create_bucket(Bucket="bucket")
        assert not fs.exists("s3://bucket/f")
        client.put_object(Bucket="bucket", Key="f", Body=content)
        assert fs.read_bytes("s3://bucket/f") == content
        fs.write_bytes("s3://bucket/large", bytes(6 << 20))
        assert fs.read_bytes("s3://bucket/large") == bytes(6 << 20)
        assert fs.listdir("s3://bucket") == ["f", "large"]

with mock_aws():
    boto3.Session().client("s3").create_bucket(Bucket="bucket")
    left_open = fs.open("s3://bucket/late", "wb")
    left_open.write(b"abc")

def session_whose_mock_ends_mid_request():
    session = boto3.Session()
    session.events.register("before-sign.s3", lambda **_: stop_once())
    return session

mock = mock_aws()
stop_once = functools.cache(mock.stop)  # A late request is signed again.
hooked = tffs.FileSystem(options={"s3": {"session": session_whose_mock_ends_mid_request}})
for late in (left_open.close, lambda: mock.start() or hooked.read_bytes("s3://bucket/f")):
    try:
        late()
    except OSError as error:
        assert "mock_aws, which has ended" in str(error), error
    else:
        raise AssertionError("a request outlived its mock")
assert not attempts, attempts
"""


def test_no_socket_is_opened_under_consecutive_mocks_or_by_work_that_outlives_one():
    environment = {k: v for k, v in os.environ.items() if k != "AWS_ENDPOINT_URL"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
