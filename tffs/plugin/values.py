"""What a backend reports about files and directories."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stat:
    """A file or directory at one moment.

    `version` is opaque. It changes whenever the content does, and is the same whether it came
    from a stat, a listing, a read or the write that made the file. A directory's is empty.
    """

    size: int
    mtime_ns: int
    is_dir: bool
    version: str


DIRECTORY = Stat(size=0, mtime_ns=0, is_dir=True, version="")
"""The stat of a directory that the store knows nothing more about."""


@dataclass(frozen=True, slots=True)
class Page:
    """Part of a listing: (name, stat) pairs, and the token of the next page or None at the end."""

    entries: Sequence[tuple[str, Stat]]
    next_token: str | None = None
