"""Importing each library into a bare interpreter. CPU includes starting it; memory is not its."""

import os
import subprocess
import sys

from benchmarks.row import Contender, Row, SelfTimed, Work
from benchmarks.targets import AtMost
from benchmarks.venue import Venue

SCRIPT = "import time; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"

row = Row(
    title="Importing the library",
    prepare=lambda venue: None,
    check=lambda result, venue: True,
    targets=[AtMost("seconds", 0.05, "imports in under 50 ms")],
    uses_store=False,
)


def importing(module: str) -> Contender:
    def work() -> SelfTimed:
        # The worker has already loaded much of the standard library, which would flatter all.
        output = subprocess.check_output([sys.executable, "-c", SCRIPT.format(module)])
        return SelfTimed(float(output))

    def set_up(venue: Venue) -> Work:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        work()  # Compiles the bytecode, as installing does.
        return work

    return set_up


for library in ("tffs", "boto3", "obstore", "s3fs", "smart_open"):
    row.contender(library)(importing(library))

# tffs loads its names on first use, so this shows what that use then costs.
row.contender("tffs-first-use")(importing("tffs; tffs.open"))
