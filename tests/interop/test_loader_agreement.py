import json
import os
import subprocess
import sys

from tests.support.examples import ROOT


def test_ranks_that_would_lose_samples_raise_and_no_others(tmp_path):
    for name in "01":
        (tmp_path / f"{name}.txt").write_text("line\n" * 12)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.interop.agreement_job", tmp_path],
        cwd=ROOT,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "XDG_CACHE_HOME": str(tmp_path)},
        timeout=300,
    )
    errors = json.loads(output.splitlines()[-1])
    assert {name: text.split()[3].partition("=")[0] for name, text in errors.items()} == {
        "seed": "seed",
        "seed, with the rank given": "seed",
        "files": "dataset",
        "shares of whole files": "seed",
        "state": "progress",
        "two batches on one rank": "progress",
    }
