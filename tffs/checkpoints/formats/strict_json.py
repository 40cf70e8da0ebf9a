"""JSON from a file that may lie: no repeated keys, and no error but Damaged."""

import json
from typing import Any

from tffs.formats.errors import Damaged


def parse_object(data: bytes | str, what: str) -> dict[str, Any]:
    try:
        text = data if isinstance(data, str) else data.decode("utf-8-sig")
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise Damaged(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise Damaged(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Damaged(f"{what} is not a JSON object")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        repeated = next(key for key, _ in pairs if value.pop(key, value) is value)
        raise ValueError(f"the key {repeated!r:.200} appears twice")
    return value
