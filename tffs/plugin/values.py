"""What a backend reports about files and directories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


class WithAttributes:
    """`attributes` is no dataclass field, so pickles, `astuple` and subclasses do not see it."""

    __slots__ = ("_attributes",)

    @property
    def attributes(self) -> Mapping[str, Any] | None:
        return getattr(self, "_attributes", None)


@dataclass(frozen=True, slots=True, init=False)
class Stat(WithAttributes):
    """A file's or directory's size, modification time and version.

    `version` is opaque. It changes whenever the content does, and is the same whether it came
    from a stat, a listing, a read or the write that made the file. A directory's is empty.
    `attributes` holds whatever else the reply said, in the backend's own terms.
    """

    size: int
    mtime_ns: int
    is_dir: bool
    version: str

    def __init__(
        self,
        size: int,
        mtime_ns: int,
        is_dir: bool,
        version: str,
        *,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        assign = object.__setattr__
        assign(self, "size", size)
        assign(self, "mtime_ns", mtime_ns)
        assign(self, "is_dir", is_dir)
        assign(self, "version", version)
        assign(self, "_attributes", attributes)


DIRECTORY = Stat(size=0, mtime_ns=0, is_dir=True, version="")
"""The stat of a directory that the store knows nothing more about."""


@dataclass(frozen=True, slots=True)
class Page:
    """Part of a listing: (name, stat) pairs, and the token of the next page or None at the end."""

    entries: Sequence[tuple[str, Stat]]
    next_token: str | None = None
