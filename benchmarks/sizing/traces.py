"""Traces: read from a file that `trace_file=` recorded, or generated."""

import itertools
import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tffs.cache.blocks import FileKey
from tffs.core.runtime.tracing import FORMAT_VERSION

KIB, MIB = 2**10, 2**20


class Read(NamedTuple):
    file: FileKey
    offset: int
    length: int
    bulk: bool = False


def load(path: Path, process: int | None = None) -> list[Read]:
    """The reads of one process, by default the busiest: each has a memory cache of its own."""
    reads: list[tuple[int, Read]] = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, start=1):
            if number > 1 and not line.endswith(b"\n"):
                break  # The program was killed in the middle of a record.
            try:
                record = json.loads(line)
                if number == 1 or "format" in record:
                    _check_header(record)
                    continue
                file = FileKey(("", record["path"]), record["file_version"], int(record["size"]))
                reads += [
                    (record["process"], Read(file, int(offset), int(length), record["bulk"]))
                    for offset, length in record["ranges"]
                ]
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path}, line {number}: not a tffs trace ({error})") from None
    counts = Counter(owner for owner, _ in reads)
    if not counts or process not in (None, *counts):
        raise ValueError(f"{path} has no such reads; its processes are {sorted(counts)}")
    chosen = counts.most_common(1)[0][0] if process is None else process
    return [read for owner, read in reads if owner == chosen]


def _check_header(record: dict[str, object]) -> None:
    if record["format"] != "tffs-trace" or record["version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"format {record['format']!r}, version {record['version']!r}")


def scan() -> list[Read]:
    """1 GiB from start to end, twice."""
    return _whole(_file("data", 1024 * MIB)) * 2


def shuffled_epochs() -> list[Read]:
    """Four epochs over 4,096 files of 256 KiB, each in a new order."""
    reads = [Read(_file(str(n), 256 * KIB), 0, 256 * KIB) for n in range(4096)]
    generator = random.Random(0)
    return [read for _ in range(4) for read in generator.sample(reads, len(reads))]


def zipf() -> list[Read]:
    """60,000 lookups of 4 KiB among 16,384 rows spread over 4 GiB, by Zipf's law."""
    generator = random.Random(0)
    table = _file("table", 4096 * MIB)
    rows = [Read(table, page * 4 * KIB, 4 * KIB) for page in generator.sample(range(2**20), 2**14)]
    weights = itertools.accumulate(1 / rank for rank in range(1, len(rows) + 1))
    return generator.choices(rows, cum_weights=list(weights), k=60_000)


def hot_set_under_scan() -> list[Read]:
    """A 32 MiB index that is read twice, and then again after every 512 MiB of an 8 GiB scan."""
    index = _whole(_file("index", 32 * MIB))
    shards = (_whole(_file(f"shard{n}", 512 * MIB)) for n in range(16))
    return index * 2 + [read for shard in shards for read in shard + index]


def _file(name: str, size: int) -> FileKey:
    return FileKey(("", name), "1", size)


def _whole(file: FileKey) -> list[Read]:
    return [Read(file, offset, 256 * KIB) for offset in range(0, file.size, 256 * KIB)]


GENERATORS: dict[str, Callable[[], list[Read]]] = {
    "scan": scan,
    "epochs": shuffled_epochs,
    "zipf": zipf,
    "hot-scan": hot_set_under_scan,
}
