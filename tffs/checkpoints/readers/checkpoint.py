"""What every reader returns: a checkpoint's entries, and its tree if it has one."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tffs.checkpoints.messages import LeftOut, names_left_out, similar_names
from tffs.checkpoints.tensors.entries import Entry
from tffs.errors import UnsupportedError, path_error


@dataclass(frozen=True, slots=True)
class Tree:
    """A nested state with a TensorRef in place of each tensor. Nothing may change `root`."""

    root: Any
    entries: Mapping[Any, Entry]
    """The entry for the key of each TensorRef."""
    left_out: Sequence[LeftOut] = ()
    """The tensors that a load of this state does not give."""
    has_str_keys: bool = False
    """Whether the format turned each key of a dict into a string."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """One version of a checkpoint in any format, of which no tensor has been read yet."""

    path: str
    entries: Mapping[str, Entry]
    """The tensors by their flat names. If only some were asked for, the rest may be missing."""
    names: Collection[str]
    """The tensors that a load gives unless it is told which."""
    left_out: Sequence[LeftOut]
    """What the files hold beside the entries. Every reader must account for it."""
    metadata: Mapping[str, str] = field(default_factory=dict)
    unlisted: Sequence[str] = ()
    """Entries that are not in `names`, and so load only if asked for."""
    is_from_torch: bool = False
    build_tree: Callable[[], Tree] | None = None
    """None if the format has no nesting. A function, so that a flat load does not pay for it."""
    read_headers: Callable[[Collection[str]], object] | None = None
    """In a format with a header for each tensor, fetches many of those in one round trip."""
    ranks_differ: bool = False
    """Whether it has values that differed between the ranks, of which a load must choose one."""

    def __contains__(self, name: object) -> bool:
        return name in self.names or name in self.entries

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise KeyError(f"No tensor {name!r} in {self.path!r}{similar_names(name, self.names)}")
        return self.entries[name]

    def look_up(self, names: Collection[str]) -> dict[str, Entry]:
        """The entries of tensors that are about to be read together."""
        if self.read_headers is not None:
            self.read_headers([name for name in names if name in self.entries])
        return {name: self.entry(name) for name in names}

    def check_readable(self, name: str, entry: Entry) -> None:
        if entry.problem:
            raise path_error(UnsupportedError, self.path, f"Cannot load {name!r}: {entry.problem}")

    def readable_entries(
        self, names: Collection[str] | None
    ) -> tuple[dict[str, Entry], list[LeftOut]]:
        """The entries of a flat load, and the tensors that it skips. It skips none of `names`."""
        entries = self.look_up(self.names if names is None else names)
        if names is not None:
            for name, entry in entries.items():
                self.check_readable(name, entry)
            return entries, []
        if skipped := unreadable(entries.items(), self.path):
            entries = {name: entry for name, entry in entries.items() if not entry.problem}
        return entries, self.unlisted_left_out() + skipped

    def unlisted_left_out(self) -> list[LeftOut]:
        why = "a state_dict() would not hold them. Ask for them by name to load them"
        return names_left_out(self.unlisted, self.path, why)


def unreadable(entries: Iterable[tuple[str, Entry]], path: str) -> list[LeftOut]:
    return [LeftOut(f"{name!r:.200}", path, why) for name, e in entries if (why := e.problem)]
