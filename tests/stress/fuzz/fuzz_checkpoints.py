"""Fuzzes one checkpoint parser: `python -m tests.stress.fuzz.fuzz_checkpoints pickle`.

Needs atheris. Further arguments go to libFuzzer, which stops after a minute unless told otherwise.
"""

import sys
import tempfile
from pathlib import Path

import atheris

# atheris instruments whatever part of tffs is first imported in its block, and `import tffs` loads
# nothing by itself. So the core comes before the block, and the parsers by name inside it.
import tffs.core

with atheris.instrument_imports(include=["tffs"]):
    import tffs.checkpoints  # noqa: F401

from tests.support.checkpoint_fuzzing import TARGETS


def main(name, *options):
    exercise, seeds = TARGETS[name]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        limits = ["-max_total_time=60", "-timeout=20", "-rss_limit_mb=1024"]
        atheris.Setup([sys.argv[0], corpus, *limits, *options], lambda data: exercise(data))
        atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
        sys.exit(f"Name a target: {' '.join(TARGETS)}")
    main(*sys.argv[1:])
