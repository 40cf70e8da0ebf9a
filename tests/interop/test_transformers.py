"""Hugging Face's Trainer, with MinIO as the only storage."""

import os
import subprocess
import sys

import pytest

from benchmarks.minio import Minio
from tests.support.buckets import Server
from tests.support.examples import ROOT


@pytest.mark.timeout(600)
def test_runs_resume_on_empty_machines_and_end_with_the_best_model(tmp_path):
    with Minio() as minio:
        server = Server(minio.endpoint, minio.access_key, minio.secret_key)
        server.client.create_bucket(Bucket="my-bucket")
        ended = subprocess.run(
            [sys.executable, "-m", "tests.interop.transformers_job", tmp_path],
            cwd=ROOT,
            env={**os.environ, **server.environment, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
    assert ended.returncode == 0, ended.stderr[-5000:]
