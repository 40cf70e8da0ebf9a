"""Which file goes where in a `get`, `put` or `copy`.

fsspec's rules for patterns, trailing slashes and existing directories are intricate, and are
written inside methods that then move one file at a time. So those methods are run on a stand-in,
which notes each transfer in place of making it.
"""

from collections.abc import Callable
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.utils import stringify_path

Pair = tuple[str, str]


class _DryRun:
    expand_path = AbstractFileSystem.expand_path

    def __init__(self, fs: Any) -> None:
        self.pairs: list[Pair] = []
        self._fs = fs
        self._is_directory: dict[str, bool] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._fs, name)

    def glob(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._remember(self._fs.glob(*args, **{**kwargs, "detail": True}))

    def find(self, *args: Any, **kwargs: Any) -> list[str]:
        return self._remember(self._fs.find(*args, **{**kwargs, "detail": True}))

    def isdir(self, path: str) -> bool:
        if path in self._is_directory:
            return self._is_directory[path]
        try:
            return bool(self._fs.isdir(path))
        except PermissionError:  # Someone who may only write can still upload.
            return False

    def get_file(self, source: Any, target: Any, **_: Any) -> None:
        self.pairs.append((stringify_path(source), stringify_path(target)))

    put_file = cp_file = get_file

    def _remember(self, found: dict[str, Any]) -> list[str]:
        self._is_directory |= {name: info["type"] == "directory" for name, info in found.items()}
        return list(found)


def plan(
    method: Callable[..., None],
    fs: Any,
    source: Any,
    target: Any,
    *,
    recursive: bool,
    maxdepth: int | None,
) -> list[Pair]:
    """The (source, target) of each file and directory that a method of fsspec's would transfer."""
    source, target = (
        [stringify_path(path) for path in side]
        if isinstance(side, list | tuple)
        else stringify_path(side)
        for side in (source, target)
    )
    if isinstance(source, list) and isinstance(target, list) and len(source) != len(target):
        raise ValueError(f"Got {len(source)} sources, but {len(target)} targets")
    dry_run = _DryRun(fs)
    if source != []:
        method(dry_run, source, target, recursive=recursive, maxdepth=maxdepth)
    return dry_run.pairs
