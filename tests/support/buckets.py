"""S3 servers on loopback, and a fresh bucket on one."""

import contextlib
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import boto3


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def moto_server():
    """Yields the endpoint of moto's server. It has a process of its own, so tests can fork."""
    command = [sys.executable, "-P", Path(__file__).with_name("atomic_moto.py")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            port = process.stdout.readline().decode().strip()
            assert port, "moto did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


class Server:
    """How to reach a server: `options` for tffs, and a boto3 `client` to go behind its back."""

    def __init__(self, endpoint, access_key="testing", secret_key="testing", ca_file=None):
        self.endpoint = endpoint
        self.options = {
            "endpoint_url": endpoint,
            "region_name": "us-east-1",
            "aws_access_key_id": access_key,
            "aws_secret_access_key": secret_key,
            "verify": ca_file,
        }
        self.client = boto3.Session().client("s3", **self.options)
        self.environment = {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": access_key,
            "AWS_SECRET_ACCESS_KEY": secret_key,
            **({"AWS_CA_BUNDLE": ca_file} if ca_file else {}),
        }

    def new_bucket(self):
        return Bucket(self)


class Bucket:
    def __init__(self, server):
        self.server = server
        self.client = server.client
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def options(self, **more):
        """The `options` of a FileSystem that reaches this bucket."""
        return {"s3": {**self.server.options, **more}}

    def put(self, key, data=b"", **arguments):
        self.client.put_object(Bucket=self.name, Key=key, Body=data, **arguments)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def open_uploads(self):
        # MinIO lists the uploads of every bucket, such as those that a killed test left.
        listed = self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", [])
        return [upload for upload in listed if self._holds(upload)]

    def _holds(self, upload):
        try:
            self.client.list_parts(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])
        except self.client.exceptions.NoSuchUpload:
            return False
        return True
