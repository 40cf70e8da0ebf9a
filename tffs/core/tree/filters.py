"""`include` and `exclude`: which files of a tree an operation takes."""

import copy
import fnmatch
import re
from collections.abc import Iterable

from tffs.core.store import Entry
from tffs.plugin import as_directory

Patterns = str | Iterable[str] | None

_ANY_DIRECTORIES = re.compile(r"(?<![^/])(?:\*\*/)+")
_EVERYTHING = re.compile(r"(\.?/)?(\*\*/)*\*+")
_TOP = re.compile(r"\.?/")


class Filter:
    """Tests a file's name relative to the top of its tree: `Filter("*.json")("a/b.json")`.

    Patterns match the whole name, and `*` matches slashes too, as in `aws s3` and the Hugging Face
    Hub. With `include`, only what matches it is selected. `exclude` wins, but an `exclude` of
    everything beside an `include` is how `aws s3` and rsync say "only these".
    """

    def __init__(self, include: Patterns = None, exclude: Patterns = None) -> None:
        excluded = [pattern for pattern in _as_list(exclude, "exclude") if pattern]
        included = ["*"] if include is None else _as_list(include, "include")
        self.selects_all = include is None
        self._include = _compile(included)
        if include is None:
            self._set_excluded(excluded)
        else:
            self._set_excluded([each for each in excluded if not _EVERYTHING.fullmatch(each)])
            if included and all(map(self._excludes_all_that_match, included)):
                raise ValueError(
                    f"Nothing is selected: exclude wins, and {excluded} covers all of {included}. "
                    "To take only the included files, leave out the exclude"
                )

    def _set_excluded(self, excluded: list[str]) -> None:
        self.selects_all &= not excluded
        self._excluded = excluded
        # To exclude `.git` is to exclude all that is in it.
        directories = [pattern.removesuffix("/") + "/" for pattern in excluded]
        self._exclude = _compile(excluded + directories)
        self._exclude_tree = _compile(directories + [p for p in excluded if p.endswith("*")])

    def _excludes_all_that_match(self, pattern: str) -> bool:
        """Tries each `*` as nothing, and as text that only another `*` matches."""
        names = (
            form.replace("*", text) for form in _plain_forms(pattern) for text in ("", "\0" * 99)
        )
        return all(map(self.excludes, names))

    def __call__(self, name: str) -> bool:
        return self.selects_all or (bool(self._include.match(name)) and not self.excludes(name))

    def excludes(self, name: str) -> bool:
        return bool(self._exclude.match(name))

    def inside(self, directory: str) -> "Filter":
        """The filter for what is in `directory`. In `best`, excluding `best/a` excludes `a`."""
        rests = [
            form.partition("/")[2] or "*"
            for pattern in self._excluded
            if pattern.strip("*/")  # `*/*` is about depth, and names no directory.
            for form in _plain_forms(pattern)
            if fnmatch.fnmatchcase(directory, form.partition("/")[0])
        ]
        if not rests:
            return self
        narrower = copy.copy(self)
        narrower._set_excluded(self._excluded + rests)
        return narrower

    def refuse_excludes_with_path(self, directory: str) -> None:
        """Patterns are relative, so in `runs`, excluding `runs/best` would not spare `best`."""
        start = as_directory(directory.removeprefix("./"))
        for pattern in self._excluded if start != "/" else ():
            if as_directory(pattern.removeprefix("./")).startswith(start):
                raise ValueError(
                    f"The exclude pattern {pattern!r} is matched inside {directory!r}, so it must "
                    "not repeat that path. If it is there twice, start the pattern with '**/'"
                )

    def entries(self, entries: Iterable[Entry]) -> list[Entry]:
        """The selected part of a listing. A directory is tested with a slash after its name."""
        return [(name, stat) for name, stat in entries if self(name + "/" * stat.is_dir)]

    def excludes_all_in(self, directory: str) -> bool:
        """Whether all in a directory is excluded, so that it need not be listed."""
        return bool(self._exclude_tree.match(directory + "/"))


def _as_list(patterns: Patterns, argument: str) -> list[str]:
    if patterns is None:
        return []
    listed = list(patterns) if isinstance(patterns, Iterable) else [patterns]
    if not all(isinstance(pattern, str) for pattern in listed):
        raise TypeError(f"{argument} takes a pattern or a list of them, as str: {patterns!r}")
    return [patterns] if isinstance(patterns, str) else listed


def _compile(patterns: list[str]) -> re.Pattern[str]:
    plain = [fnmatch.translate(form) for pattern in patterns for form in _plain_forms(pattern)]
    return re.compile("|".join(plain) or "(?!)")


def _plain_forms(pattern: str) -> list[str]:
    """Rewrite for `fnmatch`: `logs/` is `logs/*`, `./a` is `a`, and `**/` is `*/` or nothing."""
    if pattern.endswith("/"):
        pattern += "*"
    if top := _TOP.match(pattern):
        pattern = pattern[top.end() :]
    first, *rest = _ANY_DIRECTORIES.split(pattern)
    forms = [first]
    for part in rest:
        forms = [form + between + part for form in forms for between in ("", "*/")]
    return forms
