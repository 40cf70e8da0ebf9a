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
class FileChecksum:
    """A hash of a file's bytes. `algorithm` is a name in `hashlib`, and `digest` is in hex.

    With `part_sizes`, the file was cut into parts of one of those sizes, and `digest` is the hash
    of the parts' hashes, joined. Each size that tffs tries costs a pass over a local file.
    """

    algorithm: str
    digest: str
    part_sizes: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Page:
    """Part of a listing: (name, stat) pairs, and the token of the next page or None at the end."""

    entries: Sequence[tuple[str, Stat]]
    next_token: str | None = None
