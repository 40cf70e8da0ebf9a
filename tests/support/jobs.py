"""Runs a job of tests/interop with a MinIO of its own, which frees all that the job leaves."""

import os
import subprocess
import sys

from benchmarks.minio import Minio
from tests.support.buckets import Server
from tests.support.examples import ROOT


def run_on_own_minio(job, *arguments, **variables):
    """Returns what the job printed. The server has one bucket, my-bucket."""
    with Minio() as minio:
        server = Server(minio.endpoint, minio.access_key, minio.secret_key)
        server.client.create_bucket(Bucket="my-bucket")
        ended = subprocess.run(
            [sys.executable, "-m", f"tests.interop.{job}", *arguments],
            cwd=ROOT,
            env={**os.environ, **server.environment, **variables},
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 0, ended.stderr[-5000:]
    return ended.stdout
