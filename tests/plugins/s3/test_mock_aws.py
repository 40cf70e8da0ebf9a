"""The case has a process of its own, which starts without moto and in which sockets fail."""

import os
import subprocess
import sys

SCRIPT = """
import socket, sys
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
    left_open.write(bytes(11 << 20))
try:
    left_open.close()
except OSError as error:
    assert "mock_aws, which has ended" in str(error), error
else:
    raise AssertionError("a write outlived its mock")
assert not attempts, attempts
"""


def test_no_socket_is_opened_under_consecutive_mocks_or_by_a_write_that_outlives_one():
    environment = {k: v for k, v in os.environ.items() if k != "AWS_ENDPOINT_URL"}
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
