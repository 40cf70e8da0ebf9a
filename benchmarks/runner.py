"""Runs a row: each contender in a fresh process, in turn, several times if it is quick."""

import json
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.row import Row
from benchmarks.rows import load_row
from benchmarks.samples import Sample
from benchmarks.targets import Verdict, Within
from benchmarks.units import format_seconds
from benchmarks.venue import Venue

_CHECKOUT = Path(__file__).resolve().parent.parent
_TIMEOUT_SECONDS = 600

# A run this long waits on the link, and hardly varies.
_REPEATED_BELOW_SECONDS = 20

# A row with a close call gets this many times the runs.
_CLOSE_CALL_FACTOR = 3

# A change may take this many times the time of the checkout that it is compared with.
_BASELINE_FACTOR = 1.1


class ContenderError(Exception):
    """A contender raised, hung or returned the wrong bytes."""


@dataclass(frozen=True)
class RowResult:
    name: str
    link: str
    row: Row
    samples: dict[str, list[Sample]]
    failures: dict[str, str]
    verdicts: list[Verdict]


def run_row(
    name: str,
    contenders: Sequence[str],
    venue: Venue,
    repeats: int,
    *,
    extend: bool = True,
    baseline: Path | None = None,
) -> RowResult:
    """Round n has seed n for every contender. `extend` gives a close call more rounds.

    With `baseline`, each of tffs's contenders also runs in that checkout, as `name@baseline`.
    """
    row = load_row(name)
    row.prepare(venue)
    targets = list(row.targets_on(venue.link_name))
    samples: dict[str, list[Sample]] = {}
    for contender in contenders:
        samples[contender] = []
        if baseline and contender.startswith("tffs") and "@" not in contender:
            samples[f"{contender}@baseline"] = []
            targets.append(Within(_BASELINE_FACTOR, [f"{contender}@baseline"], contender))
    failures = {}

    def run_round(seed: int, rounds: int) -> None:
        for contender in list(samples):
            if any(sample.seconds > _REPEATED_BELOW_SECONDS for sample in samples[contender]):
                continue
            try:
                samples[contender].append(_run_once(name, contender, venue, seed, baseline))
                outcome = format_seconds(samples[contender][-1].seconds / row.operations)
            except ContenderError as error:
                del samples[contender]
                failures[contender] = str(error)
                outcome = f"FAILED\n{error}"
            print(
                f"{name} {venue.link_name} {seed}/{rounds} {contender}: {outcome}", file=sys.stderr
            )

    def judge() -> list[Verdict]:
        return [target.judge(samples, venue) for target in targets]

    # Taking turns spreads any drift in the machine's speed over all contenders.
    for repeat in range(1, repeats + 1):
        run_round(repeat, repeats)
    # Decided once, and on either side of the target, so that stopping favours no outcome.
    # All run again, or a ratio would compare medians from different minutes.
    if extend and any(verdict.is_close_call for verdict in judge()):
        rounds = repeats * _CLOSE_CALL_FACTOR
        for repeat in range(repeats + 1, rounds + 1):
            run_round(repeat, rounds)
    return RowResult(name, venue.link_name, row, samples, failures, judge())


def _run_once(
    row_name: str, contender: str, venue: Venue, seed: int, baseline: Path | None
) -> Sample:
    contender, _, variant = contender.partition("@")
    sample_file = venue.scratch / "sample.json"
    sample_file.unlink(missing_ok=True)
    venue.empty_trash()
    environment = dict(os.environ)
    checkout = baseline if baseline and variant == "baseline" else _CHECKOUT
    environment["PYTHONPATH"] = os.pathsep.join([str(checkout), str(checkout / "plugins")])
    if variant == "unhedged":
        environment["TFFS_HEDGE"] = "false"
    elif variant == "ssl":
        venue = replace(venue, fast_tls=False)
    elif variant not in ("", "baseline"):
        venue = replace(venue, link_name=variant)
    if venue.endpoint:
        environment["AWS_ENDPOINT_URL"] = venue.endpoint
    if venue.ca_file:
        environment["SSL_CERT_FILE"] = venue.ca_file  # For clients with no setting of their own.
    try:
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker"],
            input=pickle.dumps((row_name, contender, venue, seed, sample_file)),
            stderr=subprocess.PIPE,
            cwd=checkout,
            env=environment,
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise ContenderError(f"no result after {_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        message = process.stderr.decode(errors="replace").strip()
        raise ContenderError(message or f"exit status {process.returncode}")
    return Sample(**json.loads(sample_file.read_text()))
