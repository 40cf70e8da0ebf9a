"""The file that commits a CheckpointManager's step. docs/stored-formats.md defines it."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.arrays import are_counts
from tffs.formats.errors import Damaged, Refused

VERSION = 3
MAX_SIZE = 1 << 20
NAME = re.compile(r"step-(0|[1-9][0-9]*)\.tffs\.json")
HINT_NAME = "step-newest.tffs.json"
DATA_NAME = re.compile(
    r"step-(0|[1-9][0-9]*)\.[0-9a-f]{16}\.tffs\.(safetensors|delta|(?:delta\.)?ranks\.json)"
)


@dataclass(frozen=True, slots=True)
class StepManifest:
    file: str
    metrics: dict[str, float]
    needs: tuple[str, ...] = ()
    """The data files of earlier steps that a delta is made from. That takes version 3."""


def data_name(step: int, token: str, *, by_ranks: bool, is_delta: bool) -> str:
    kind = (
        "delta." * is_delta + "ranks.json" if by_ranks else "delta" if is_delta else "safetensors"
    )
    return f"step-{step}.{token}.tffs.{kind}"


def names_delta(name: str) -> bool:
    return ".tffs.delta" in name


def step_of(name: object) -> int:
    """-1 if it is not the name of a data file."""
    match = DATA_NAME.fullmatch(name) if isinstance(name, str) else None
    return int(match[1]) if match else -1


def folder_of(name: str) -> str | None:
    """Where the ranks' files are, if the data file is an index of such."""
    return name.removesuffix(".json") if name.endswith(".json") else None


def checked_metrics(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    """Python's numbers, from those or from arrays and tensors of one element."""
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must map str to numbers, not be a {type(metrics).__name__}")
    numbers = {}
    for name, value in (metrics or {}).items():
        is_scalar = hasattr(value, "item") and math.prod(value.shape) == 1
        numbers[name] = number = value.item() if is_scalar else value
        if not (isinstance(name, str) and isinstance(number, int | float)):
            raise TypeError(f"metrics must map str to numbers, not {name!r} to {value!r:.100}")
    if len(json.dumps(numbers)) > MAX_SIZE // 2:
        raise ValueError(f"metrics take over {MAX_SIZE // 2} bytes. Put them in the state")
    return numbers


def build(step: int, manifest: StepManifest) -> bytes:
    metrics = {
        name: repr(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in manifest.metrics.items()
    }
    document = {"version": 2, "step": step, "file": manifest.file, "metrics": metrics}
    if manifest.needs:
        document |= {"version": 3, "needs": manifest.needs}
    return f"{json.dumps(document)}\n".encode()


def parse(data: bytes, step: int) -> StepManifest:
    document = parse_object(data, "The manifest")
    version, name = document.get("version"), document.get("file")
    if type(version) is int and version > VERSION:
        raise Refused(f"The manifest is in format version {version}, which needs a newer tffs")
    if version not in (1, 2, 3) or not isinstance(name, str) or step_of(name) != step:
        raise Damaged(f"The manifest does not name a data file of step {step}")
    metrics = document.get("metrics", {})
    if not isinstance(metrics, dict):
        raise Damaged("The manifest's metrics are not a JSON object")
    needs = document.get("needs") if names_delta(name) else []
    if not isinstance(needs, list) or not all(0 <= step_of(each) < step for each in needs):
        raise Damaged("The manifest does not list the earlier files that its delta needs")
    return StepManifest(name, {key: _number(value) for key, value in metrics.items()}, tuple(needs))


def build_hint(steps: Iterable[int]) -> bytes:
    return f"{json.dumps({'version': 1, 'steps': sorted(steps)})}\n".encode()


def parse_hint(data: bytes) -> list[int]:
    match parse_object(data, "The hint"):
        case {"version": 1, "steps": list(steps)} if are_counts(steps):
            return steps
    return []


def _number(value: Any) -> float:
    if value in ("inf", "-inf", "nan"):
        return float(value)
    if not isinstance(value, int | float):
        raise Damaged(f"The manifest has a metric that is no number: {value!r:.100}")
    return value
