"""Results as a table and as JSON."""

import importlib.metadata
import json
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from benchmarks.runner import RowResult
from benchmarks.samples import Sample, summarize
from benchmarks.units import format_metric

_HEADINGS = {
    "seconds": "time",
    "cpu_seconds": "CPU",
    "peak_memory": "peak memory",
    "memory_growth": "growth",
    "requests": "requests",
    "bytes_down": "down",
    "bytes_up": "up",
    "first_run_seconds": "first run",
    "timeouts": "timeouts",
    "training_lost_seconds": "training lost",
    "first_batch_seconds": "first batch",
    "classes": "classes",
    "error_rate": "errors",
    "worker_memory": "a worker's growth",
}
_LIBRARIES = (
    "boto3",
    "litdata",
    "mosaicml-streaming",
    "obstore",
    "pyarrow",
    "runai-model-streamer",
    "s3fs",
    "s3torchconnector",
    "smart_open",
    "tffs",
    "webdataset",
)


def format_table(result: RowResult) -> str:
    every_sample = [sample for samples in result.samples.values() for sample in samples]
    metrics = [metric for metric in _HEADINGS if summarize(every_sample, metric)]
    table = [["contender", "worst", *map(_HEADINGS.get, metrics)]]
    for contender, samples in result.samples.items():
        cells = [_format_cell(samples, metric, result.row.operations) for metric in metrics]
        worst = max(sample.seconds for sample in samples) / result.row.operations
        table.append([contender, format_metric("seconds", worst), *cells])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]

    lines = [
        f"{result.name}, {result.link or 'local'}: {result.row.title} (median ± half the range)"
    ]
    for name, *cells in table:
        lines.append("  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]))
    for contender, message in result.failures.items():
        lines.append(f"  FAILED: {contender}: {message.splitlines()[-1]}")
    for verdict in result.verdicts:
        detail = f" ({verdict.detail})" if verdict.detail else ""
        lines.append(f"  {verdict.status}: {verdict.target}{detail}")
    return "\n".join(lines)


def write_json(results: Sequence[RowResult], path: Path) -> None:
    document = {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "platform": platform.platform(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "versions": {library: _version(library) for library in _LIBRARIES},
        "rows": [_describe_row(result) for result in results],
    }
    path.write_text(json.dumps(document, indent=2) + "\n")


def _format_cell(samples: Sequence[Sample], metric: str, operations: int) -> str:
    if (summary := summarize(samples, metric)) is None:
        return "-"
    divisor = operations if metric.endswith("seconds") else 1
    text = format_metric(metric, summary.median / divisor)
    spread = (summary.high - summary.low) / 2 / summary.median if summary.median else 0
    return f"{text} ±{spread:.0%}" if spread >= 0.005 else text


def _describe_row(result: RowResult) -> dict[str, Any]:
    return {
        "name": result.name,
        "link": result.link,
        "title": result.row.title,
        "operations": result.row.operations,
        "contenders": {name: _describe_samples(runs) for name, runs in result.samples.items()},
        "failures": result.failures,
        "targets": [asdict(verdict) for verdict in result.verdicts],
    }


def _describe_samples(samples: Sequence[Sample]) -> dict[str, Any]:
    summaries = {metric.name: summarize(samples, metric.name) for metric in fields(Sample)}
    described = {name: summary and asdict(summary) for name, summary in summaries.items()}
    return {**described, "samples": [asdict(sample) for sample in samples]}


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
