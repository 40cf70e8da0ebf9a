"""Reads the traces that `trace_file=` records. docs/stored-formats.md has the format."""

import json
from typing import Any, NamedTuple

from tffs.cache.names import FileKey

_VERSIONS = 1, 2


class Read(NamedTuple):
    file: FileKey
    offset: int
    length: int
    bulk: str | None = None
    process: int = 0


def load_trace(path: str) -> list[Read]:
    """The reads of all processes, in order. Raises ValueError if the file is no trace."""
    reads = []
    with open(path, "rb") as lines:
        for number, line in enumerate(lines, start=1):
            if number > 1 and not line.endswith(b"\n"):
                break  # The program was killed in the middle of a record.
            try:
                record = json.loads(line)
                if number > 1 and "format" not in record:
                    reads += _reads_of(record)
                elif record["format"] != "tffs-trace" or record["version"] not in _VERSIONS:
                    raise ValueError(f"format {record['format']!r}, version {record['version']!r}")
            except (ValueError, KeyError, TypeError) as error:
                cause = f"not a trace that this tffs can read ({error})"
                raise ValueError(f"{path}, line {number}: {cause}") from None
    return reads


def _reads_of(record: dict[str, Any]) -> list[Read]:
    file = FileKey(("", str(record["path"])), str(record["file_version"]), int(record["size"]))
    bulk = "other" if record["bulk"] is True else record["bulk"] or None  # Version 1 has a flag.
    process = int(record["process"])
    return [Read(file, int(at), int(length), bulk, process) for at, length in record["ranges"]]
