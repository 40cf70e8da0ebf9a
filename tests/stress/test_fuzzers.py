"""Runs each coverage-guided fuzzer for FUZZ_SECONDS."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.checkpoint_fuzzing import TARGETS as CHECKPOINT_TARGETS
from tests.support.examples import ROOT

SECONDS = int(os.environ.get("FUZZ_SECONDS", 120))
FUZZERS = [
    *(("checkpoints", target) for target in CHECKPOINT_TARGETS),
    *(("dataset_formats", target) for target in ("tar", "tfrecord", "example", "lines")),
    *(("s3_replies", target) for target in ("http", "listing")),
]


@pytest.mark.parametrize(("module", "target"), FUZZERS)
def test_only_typed_errors_come_out(module, target, tmp_path):
    command = [sys.executable, "-m", f"tests.stress.fuzz.fuzz_{module}", target]
    command += [f"-max_total_time={SECONDS}", f"-artifact_prefix={tmp_path}/"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, errors="replace")
    assert ended.returncode == 0 and "\nDone " in ended.stderr, ended.stderr[-4000:]
    # A parser that was imported outside atheris's block is fuzzed blindly.
    assert int(re.findall(r"cov: (\d+)", ended.stderr)[-1]) > 20
