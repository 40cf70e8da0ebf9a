"""The braces of a pattern, such as `{08..10}` and `{a,b}`, which expand as in a shell."""

import math
import re
from collections.abc import Iterator

from braceexpand import braceexpand

_MOST_NAMES = 10_000_000

_RANGE = re.compile(r"\{(?:(-?\d+)\.\.(-?\d+)|([A-Za-z])\.\.([A-Za-z]))(?:\.\.-?(\d+))?\}")
_INNERMOST_GROUP = re.compile(r"\{([^{}]*)\}")

# No path holds a NUL, so a pair of them can mark a place in a pattern.
_MARK = "\0"


def expand_braces(pattern: str) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each name, and the members of ranges that it holds. Unbalanced braces do not expand."""
    if _MARK in pattern:
        raise ValueError(f"A path cannot hold a NUL: {pattern!r}")
    if _count_names(pattern) > _MOST_NAMES:
        raise ValueError(f"The braces name more than {_MOST_NAMES:,} files: {pattern!r:.200}")
    try:
        names = braceexpand(_RANGE.sub(rf"{_MARK}\g<0>{_MARK}", pattern), escape=False)
    except ValueError:  # The braces are unbalanced.
        names = iter([pattern])
    for name in names:
        yield name.replace(_MARK, ""), tuple(name.split(_MARK)[1::2])


def has_unpadded_numbers(pattern: str) -> bool:
    """Whether braces hold numbers of different widths, which do not sort as text does."""
    groups = _INNERMOST_GROUP.findall(pattern)
    members = (group.split("..")[:2] if ".." in group else group.split(",") for group in groups)
    return any(len({len(each) for each in some if each.isdigit()}) > 1 for some in members)


def _count_names(pattern: str) -> int:
    """Replaces each group by its count, from the inside out.

    braceexpand builds every range in memory before its first name, so it cannot be asked.
    """

    def count_range(match: re.Match[str]) -> str:
        first, last = map(int, match.group(1, 2)) if match[1] else map(ord, match.group(3, 4))
        return f"{_MARK}{abs(last - first) // (int(match[5] or 1) or 1) + 1}{_MARK}"

    def count_group(match: re.Match[str]) -> str:
        return f"{_MARK}{sum(map(product, match[1].split(',')))}{_MARK}"

    def product(text: str) -> int:
        return math.prod(map(int, text.split(_MARK)[1::2]))

    text = _RANGE.sub(count_range, pattern)
    while _INNERMOST_GROUP.search(text):
        text = _INNERMOST_GROUP.sub(count_group, text)
    return product(text)
