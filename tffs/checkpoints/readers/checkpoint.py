"""What every reader returns: a checkpoint's entries, and its tree if it has one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tffs.checkpoints.messages import first_few, similar_names
from tffs.checkpoints.state.stored import Differing, TensorRef
from tffs.checkpoints.tensors.entries import Entry
from tffs.errors import UnsupportedError, path_error

# TensorFlow keeps its iterators and handles in these. They are no weights, and stop no load.
OPAQUE_DTYPES = ("variant", "resource")


@dataclass(frozen=True, slots=True)
class Tree:
    """A nested state with a TensorRef in place of each tensor. Nothing may change `root`."""

    root: Any
    entries: Mapping[Any, Entry]
    """The entry for the key of each TensorRef."""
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
    metadata: Mapping[str, str] = field(default_factory=dict)
    unlisted: Sequence[str] = ()
    """Entries that a pickled module's `state_dict()` lacks. A flat load gives them by name."""
    is_from_torch: bool = False
    build_tree: Callable[[], Tree] | None = None
    """None if the format has no nesting. A function, so that a flat load does not pay for it."""
    read_headers: Callable[[Collection[str]], object] | None = None
    """In a format with a header for each tensor, fetches many of those in one round trip."""
    ranks_differ: bool = False
    """Whether it has values that differed between the ranks, of which a load must choose one."""
    rank_copies: Mapping[str, Differing] = field(default_factory=dict)
    """The ranks' entries for such a name, unless the one in `entries` knows the others."""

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

    def tree(self, flat_kind: str) -> Tree:
        """A format with no nesting gives one dict of all its tensors, of that kind."""
        if self.build_tree is not None:
            return self.build_tree()
        entries = self.default_entries()
        return Tree({name: TensorRef(name, flat_kind) for name in entries}, entries)

    def default_entries(self) -> dict[str, Entry]:
        """The entries of a flat load that is not told which."""
        return {
            name: entry
            for name, entry in self.look_up(self.names).items()
            if not (entry.problem and entry.info.dtype in OPAQUE_DTYPES)
        }


def check_readable(path: str, entries: Mapping[str, Entry], option: str = "keys=") -> None:
    """Raise if a tensor cannot be decoded. `option` is how the user chooses tensors."""
    if names := [name for name, entry in entries.items() if entry.problem]:
        shown = first_few([f"{name!r:.200}" for name in names])
        cause = f"Cannot load {shown}: {entries[names[0]].problem}. Choose the others with {option}"
        raise path_error(UnsupportedError, path, cause)
