"""What checkpoints tell the user: what a load left out, and short lists of names."""

import difflib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class LeftOut(NamedTuple):
    """Something in the file `path` that a load does not give, to be named in a warning."""

    what: str
    path: str
    why: str


def names_left_out(names: Iterable[str], path: str, why: str) -> list[LeftOut]:
    shown = ", ".join(f"{name!r:.200}" for name in names)
    return [LeftOut(shown, path, why)] if shown else []


def bytes_left_out(count: int, path: str) -> list[LeftOut]:
    why = "they are no part of its tensors. Was more written to the same file?"
    return [LeftOut(f"{count} bytes", path, why)] if count else []


def first_few(items: Sequence[str]) -> str:
    return ", ".join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def similar_names(name: object, names: Iterable[str]) -> str:
    """A hint to end the message about an unknown name with."""
    similar = difflib.get_close_matches(str(name), itertools.islice(names, 2000))
    return f". Similar names: {', '.join(map(repr, similar))}" if similar else ""
