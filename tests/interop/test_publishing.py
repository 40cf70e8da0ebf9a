"""The example in which three processes follow a trainer's deltas, on MinIO."""

import os
import subprocess
import sys

from tests.support.examples import ROOT


def test_early_late_and_restarted_followers_end_with_the_trainers_weights(bucket):
    ended = subprocess.run(
        [sys.executable, ROOT / "examples" / "publish_weights.py", f"{bucket.url}/run"],
        env={**os.environ, **bucket.server.environment},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr[-5000:]
    digests = [line.split("digest ")[1][:16] for line in ended.stdout.splitlines()]
    assert len(digests) == 4 and len(set(digests)) == 1
    keys = bucket.keys()
    steps = sorted(int(key.split(".")[0].removeprefix("run/step-")) for key in keys)
    assert steps == sorted([*range(85, 101), 99, 100])
