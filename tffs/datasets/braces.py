"""`{08..10}` and `{a,b}` in a pattern, as a shell expands them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

_MOST_NAMES = 10_000_000

_LIST = r"[^{},]*(?:,[^{},]*)+"
_SIMPLE = re.compile(rf"\{{(\d+\.\.\d+|{_LIST})\}}")
_EXTENDED = re.compile(
    rf"\{{((?:\d+\.\.\d+|[a-z]\.\.[a-z]|[A-Z]\.\.[A-Z])(?:\.\.[1-9]\d*)?|{_LIST})\}}"
)

Expansion = tuple[str, tuple[int, ...]]
"""A name, and the members of ranges that it was made with."""


@dataclass(frozen=True)
class Braces:
    """`text` and `groups` refer to a group by its index between two NULs, which no path has."""

    text: str
    groups: tuple[str, ...]

    @classmethod
    def parse(cls, pattern: str, *, extended: bool) -> Self:
        """`extended` adds nested braces, `{a..e}` and `{0..8..2}`. Other braces are plain text."""
        if "\0" in pattern:
            raise ValueError(f"A path cannot hold a NUL: {pattern!r}")
        groups: list[str] = []

        def set_aside(match: re.Match[str]) -> str:
            groups.append(match[1])
            return f"\0{len(groups) - 1}\0"

        text, count = (_EXTENDED if extended else _SIMPLE).subn(set_aside, pattern)
        while extended and count:
            text, count = _EXTENDED.subn(set_aside, text)
        return cls(text, tuple(groups))

    def first(self) -> str:
        return next(self._expand(self.text))[0]

    def expand(self) -> Iterator[Expansion]:
        if self._count(self.text) > _MOST_NAMES:
            cause = f"The braces name more than {_MOST_NAMES:,} files"
            raise ValueError(f"{cause}, starting with {self.first()!r}")
        return self._expand(self.text)

    def _count(self, text: str) -> int:
        counts = []
        for group in (self.groups[int(index)] for index in text.split("\0")[1::2]):
            if "," in group:
                counts.append(sum(map(self._count, group.split(","))))
            else:
                counts.append(len(_members(group)[: _MOST_NAMES + 1]))
        return math.prod(counts)

    def _expand(self, text: str) -> Iterator[Expansion]:
        if "\0" not in text:
            yield text, ()
            return
        before, index, after = text.split("\0", 2)
        for middle, members in self._choices(self.groups[int(index)]):
            for end, later in self._expand(after):
                yield before + middle + end, members + later

    def _choices(self, group: str) -> Iterator[Expansion]:
        if "," in group:
            for choice in group.split(","):
                yield from self._expand(choice)
            return
        ends = group.split("..")[:2]
        is_padded = any(len(end) > 1 and end.startswith("0") for end in ends)
        width = max(map(len, ends)) if is_padded else 0
        for member in _members(group):
            yield chr(member) if group[0].isalpha() else str(member).zfill(width), (member,)


def _members(group: str) -> range:
    first, last, step, *_ = (
        ord(end) if end.isalpha() else int(end) for end in f"{group}..1".split("..")
    )
    return range(first, last + 1, step) if first <= last else range(first, last - 1, -step)[::-1]
