"""The guides, with MinIO as the only storage, and the real distilgpt2."""

import pytest

from tests.support.examples import guides
from tests.support.jobs import run_on_own_minio


@pytest.mark.timeout(600)  # It takes a minute of CPU, on cores that other tests share.
def test_every_guide_does_what_it_says():
    assert run_on_own_minio("guides_job").count("Passed:") == len(guides())
