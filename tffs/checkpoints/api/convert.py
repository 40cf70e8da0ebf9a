"""An open checkpoint with its tensors chosen and renamed, as `tffs convert` writes it."""

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from tffs.checkpoints.api.lazy_tensors import Tensors
from tffs.checkpoints.readers.checkpoint import Checkpoint
from tffs.core.runtime import log


def converted(
    tensors: Tensors, include: Sequence[str], exclude: Sequence[str], prefixes: Sequence[str]
) -> Tensors:
    """A view that reads through `tensors`. The patterns match the names as they are there."""
    source = tensors._checkpoint
    names = _chosen(source, include, exclude)
    found = tensors._files.read_twice(lambda: source.look_up(names))
    entries = {new: found[name] for new, name in _renamed(source, names, prefixes).items()}
    checkpoint = replace(source, entries=entries, names=entries.keys(), read_headers=None)
    return Tensors(checkpoint, tensors._files, tensors._destination)


def _chosen(source: Checkpoint, include: Sequence[str], exclude: Sequence[str]) -> list[str]:
    def matching(pattern: str) -> set[str]:
        return {name for name in source.names if fnmatchcase(name, pattern)}

    chosen = set() if include else set(source.names)
    for pattern in include:
        if not (found := matching(pattern)):
            raise _no_tensor(source, f"matches {pattern!r}")
        chosen |= found
    for pattern in exclude:
        if not (found := matching(pattern)):
            log.warning("%s", _no_tensor(source, f"matches {pattern!r}"))
        chosen -= found
    if source.names and not chosen:
        raise _no_tensor(source, "is left to convert")
    return [name for name in source.names if name in chosen]


def _renamed(source: Checkpoint, names: list[str], prefixes: Sequence[str]) -> dict[str, str]:
    """The old name of each new one."""
    new_names = names
    for prefix in prefixes:
        new_names = [name.removeprefix(prefix) for name in new_names]
    old_names: dict[str, str] = {}
    for new_name, name in zip(new_names, names, strict=True):
        if (other := old_names.setdefault(new_name, name)) != name:
            raise ValueError(f"{other!r} and {name!r} would both be named {new_name!r}")
    return old_names


def _no_tensor(source: Checkpoint, what: str) -> ValueError:
    return ValueError(f"No tensor of {source.path!r} {what}")
