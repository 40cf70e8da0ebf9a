"""What a backend reports about files and directories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Stat:
    """A file's or directory's size, modification time and version.

    `version` is opaque. It changes whenever the content does, and is the same whether it came
    from a stat, a listing, a read or the write that made the file. A directory's is empty.
    `attributes` holds whatever else the reply said, in the backend's own terms. Comparisons
    ignore it.
    """

    size: int
    mtime_ns: int
    is_dir: bool
    version: str
    attributes: Mapping[str, Any] | None = field(
        default=None, kw_only=True, compare=False, repr=False
    )


DIRECTORY = Stat(size=0, mtime_ns=0, is_dir=True, version="")
"""The stat of a directory that the store knows nothing more about."""


@dataclass(frozen=True, slots=True)
class Page:
    """Part of a listing: (name, stat) pairs, and the token of the next page or None at the end."""

    entries: Sequence[tuple[str, Stat]]
    next_token: str | None = None
