"""Short lists of names, for messages."""

import difflib
import itertools
from collections.abc import Iterable, Sequence


def first_few(items: Sequence[str]) -> str:
    return ", ".join(items[:5]) + (f" and {len(items) - 5} more" if len(items) > 5 else "")


def similar_names(name: object, names: Iterable[str]) -> str:
    """A hint to end the message about an unknown name with."""
    similar = difflib.get_close_matches(str(name), itertools.islice(names, 2000))
    return f". Similar names: {', '.join(map(repr, similar))}" if similar else ""
