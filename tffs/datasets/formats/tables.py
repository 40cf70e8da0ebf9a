"""Files of rows as one table: their columns agree, and folders such as `label=cat/` add more."""

import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

from tffs.formats.urls import split_query

_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")
_BELOW_ROOT = re.compile(r"(?:(?:^|(?<=/))[^/=]+=[^/]*/)*[^/]*$")

_NULL = "__HIVE_DEFAULT_PARTITION__"

# With a leading zero it was text, such as a postal code.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def table_root(path: str) -> str:
    """The folder above a file's partition folders, with its slash."""
    return _BELOW_ROOT.sub("", path, 1)


def partition_values(paths: Iterable[str]) -> list[dict[str, Any]]:
    """Each file's values. A column is of integers if all its values are, and otherwise of text."""
    paths = [split_query(path)[0] for path in paths]
    # Above the table, a folder such as `lr=0.1/` is no partition.
    start = len(table_root(os.path.commonprefix(paths)))  # noqa: RUF071 (URLs, by character)
    found: list[dict[str, Any]] = [
        {
            unquote(name): None if value == _NULL else unquote(value)
            for name, value in _PARTITION.findall(path, start)
        }
        for path in paths
    ]
    for name in {name for values in found for name in values}:
        filled = [values for values in found if values.get(name) is not None]
        if all(_INTEGER.fullmatch(values[name]) for values in filled):
            for values in filled:
                values[name] = int(values[name])
    return found


def check_one_schema(schemas: Iterable[tuple[str, dict[str, Any]]]) -> None:
    """Takes each file's path, and the `value_type` of each column by its name."""
    known: dict[str, Any] | None = None
    for path, schema in schemas:
        if known is None:
            first, known = path, dict(schema)
        for name in {**known, **schema}:
            try:
                known[name] = _merged(known[name], schema[name])
            except LookupError:
                raise ValueError(
                    f"The column {name!r} is {known.get(name, 'missing')} in {first!r}, but "
                    f"{schema.get(name, 'missing')} in {path!r}. Pass the columns= that they share"
                ) from None


def _merged(one: Any, other: Any) -> Any:
    """The type that fits both, since null fits any. Raises LookupError if there is none."""
    if one is None or other is None or one == other:
        return other if one is None else one
    if isinstance(one, list) and isinstance(other, list):
        return [_merged(one[0], other[0])]
    if isinstance(one, dict) and isinstance(other, dict):
        return {name: _merged(one[name], other[name]) for name in {**one, **other}}
    raise LookupError
