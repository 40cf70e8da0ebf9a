"""The file that commits a CheckpointManager's step. docs/stored-formats.md defines it."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.errors import Damaged, Refused

VERSION = 2
MAX_SIZE = 1 << 20
NAME = re.compile(r"step-(0|[1-9][0-9]*)\.tffs\.json")
DATA_NAME = re.compile(r"step-(0|[1-9][0-9]*)\.[0-9a-f]{16}\.tffs\.(safetensors|ranks\.json)")


@dataclass(frozen=True, slots=True)
class StepManifest:
    file: str
    metrics: dict[str, float]


def data_name(step: int, token: str, *, by_ranks: bool) -> str:
    return f"step-{step}.{token}.tffs.{'ranks.json' if by_ranks else 'safetensors'}"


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
    document = {"version": VERSION, "step": step, "file": manifest.file, "metrics": metrics}
    return f"{json.dumps(document)}\n".encode()


def parse(data: bytes, step: int) -> StepManifest:
    document = parse_object(data, "The manifest")
    version, name = document.get("version"), document.get("file")
    if type(version) is int and version > VERSION:
        raise Refused(f"The manifest is in format version {version}, which needs a newer tffs")
    match = DATA_NAME.fullmatch(name) if isinstance(name, str) else None
    if version not in (1, VERSION) or match is None or int(match[1]) != step:
        raise Damaged(f"The manifest does not name a data file of step {step}")
    metrics = document.get("metrics", {})
    if not isinstance(metrics, dict):
        raise Damaged("The manifest's metrics are not a JSON object")
    return StepManifest(match[0], {name: _number(value) for name, value in metrics.items()})


def _number(value: Any) -> float:
    if value in ("inf", "-inf", "nan"):
        return float(value)
    if not isinstance(value, int | float):
        raise Damaged(f"The manifest has a metric that is no number: {value!r:.100}")
    return value
