"""The guides, with MinIO as the only storage, and the real distilgpt2."""

import os
import subprocess
import sys

import pytest

from benchmarks.minio import Minio
from tests.support.buckets import Server
from tests.support.examples import ROOT, guides


@pytest.mark.timeout(600)  # It takes a minute of CPU, on cores that other tests share.
def test_every_guide_does_what_it_says():
    with Minio() as minio:  # One of its own, to give back the 3 GB that this leaves in it.
        server = Server(minio.endpoint, minio.access_key, minio.secret_key)
        server.client.create_bucket(Bucket="my-bucket")
        ended = subprocess.run(
            [sys.executable, "-m", "tests.interop.guides_job"],
            cwd=ROOT,
            env={**os.environ, **server.environment},
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("Passed:") == len(guides())
