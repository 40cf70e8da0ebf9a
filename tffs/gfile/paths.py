"""Paths and patterns as TensorFlow takes them."""

import os
import re

Path = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_TOKEN = re.compile(r"\\(?P<escaped>.)|\[(?P<not>[!^]?)(?P<set>\]?(?:\[:\w+:\]|\\.|[^]])*)\]", re.S)
_IN_SET = re.compile(r"\\(?P<escaped>.)|\[:(?P<named>\w+):\]", re.S)
_NAMED_SETS = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t-\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}


def as_core_pattern(pattern: str) -> str:
    """Rewrite what C's `fnmatch` has and Python's lacks: escapes, `[^x]` and named sets."""
    return _TOKEN.sub(_rewrite, pattern.rstrip("/"))


def _rewrite(token: re.Match[str]) -> str:
    if (escaped := token["escaped"]) is not None:
        return f"[{escaped}]" if escaped in "*?[" else escaped

    # Python takes `]` literally only at the start of a set, and `-` only at its end.
    first: list[str] = []
    last: list[str] = []

    def member(match: re.Match[str]) -> str:
        if match["named"]:
            return _NAMED_SETS.get(match["named"], match[0])
        (first if match["escaped"] == "]" else last).append(match["escaped"])
        return ""

    members = _IN_SET.sub(member, token["set"])
    last.sort(key=lambda character: (character == "-", character == "!"))
    members = "".join(first[:1]) + members + "".join(last)
    if members == "!" and not token["not"]:
        return "!"
    return f"[{'!' if token['not'] else ''}{members}]"
