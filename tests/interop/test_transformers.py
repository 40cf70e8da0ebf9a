"""Hugging Face's Trainer, with MinIO as the only storage."""

import pytest

from tests.support.jobs import run_on_own_minio


@pytest.mark.timeout(600)
def test_runs_resume_on_empty_machines_and_end_with_the_best_model(tmp_path):
    run_on_own_minio("transformers_job", tmp_path, GLOO_SOCKET_IFNAME="lo")
