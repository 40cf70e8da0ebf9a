"""The JSON index of a sharded Hugging Face model."""

import json
import re
from collections.abc import Collection, Mapping

from tffs.checkpoints.formats.strict_json import parse_object
from tffs.formats.errors import Damaged

SUFFIX = ".index.json"
MAX_SIZE = 100_000_000  # As for a safetensors header: about a million tensors.

_SHARD_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_NUMBERED = re.compile(r"([^/]*)-[0-9]{5}-of-([0-9]{5})(\.[^/]*)")
_MOST_UNNAMED = 1000  # Each may cost a request.


def parse(data: bytes) -> tuple[dict[str, str], dict[str, str]]:
    """The shard of each tensor, and the metadata as text."""
    index = parse_object(data, "The shard index")
    shards, metadata = index.get("weight_map"), index.get("metadata")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise Damaged("This is JSON with no weight_map of names, not a shard index or tensors")
    for name in set(shards.values()):
        if not stays_inside(name):
            raise Damaged(f"The shard name {name!r:.200} leaves the model's folder")
        if not name.endswith(_SHARD_SUFFIXES):
            raise Damaged(f"The shard name {name!r:.200} is not that of a tensor file")
    items = metadata.items() if isinstance(metadata, dict) else ()
    return shards, {key: str(value) for key, value in items if isinstance(value, str | int | float)}


def unnamed_shards(shards: Collection[str]) -> list[str]:
    """The files that the numbers in these names imply, and that are not among them."""
    series = {match.groups() for match in map(_NUMBERED.fullmatch, shards) if match}
    return [
        name
        for stem, count, suffix in sorted(series)
        if int(count) * len(series) <= len(shards) + _MOST_UNNAMED
        for number in range(1, int(count) + 1)
        if (name := f"{stem}-{number:05d}-of-{count}{suffix}") not in shards
    ]


def build(shards: Mapping[str, str], total_size: int) -> bytes:
    index = {"metadata": {"total_size": total_size}, "weight_map": shards}
    return json.dumps(index, indent=2).encode() + b"\n"


def stays_inside(name: str) -> bool:
    """Whether a name from a file is a plain relative path, with no way up, on any store."""
    parts = re.split(r"[/\\]", name)
    return (
        name.isprintable()
        and not re.search(r"^[A-Za-z]:|:[/\\]|%2[eEfF]|%5[cC]", name)
        and all(part not in ("", "..") and len(part.encode()) < 256 for part in parts)
        and len(name) < 768
    )
