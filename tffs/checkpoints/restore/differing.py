"""`differing=`: which copy a rank gets of a value that differed between the ranks that saved it."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.formats.sharding import Splits
from tffs.checkpoints.messages import first_few
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree
from tffs.checkpoints.readers.rank_files import RanksTensor
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.stored import Differing, TensorRef
from tffs.checkpoints.state.walk import ABSENT, Keys, Node, children, place, walk, with_children
from tffs.checkpoints.tensors.entries import Entry, UnreadableTensor
from tffs.formats.arrays import Undecodable


class CopyChooser:
    """At the world size that saved, a rank gets its own copy. At another it has none."""

    def __init__(self, differing: str, ranks: Ranks) -> None:
        if differing not in ("error", "first"):
            raise ValueError(f"differing must be 'error' or 'first', not {differing!r}")
        self._takes_first = differing == "first"
        self._ranks = ranks
        self.own: dict[Keys, Hashable] = {}
        """The place and key of each tensor that the last `in_tree` chose as this rank's own."""

    def in_tree(self, checkpoint: Checkpoint, tree: Tree) -> Tree:
        """The tree with this rank's copies, less the differing values that only others had."""
        self.own = {}
        if not checkpoint.ranks_differ:
            return tree
        entries, path = dict(tree.entries), checkpoint.path
        refused: list[tuple[str, int]] = []

        def without_own(node: Node, saved_size: int) -> Any:
            if saved_size != self._ranks.size:
                refused.append((place(node.keys), saved_size))
            return ABSENT

        def visit(node: Node) -> Any:
            """The context is whether the node is in this rank's own value of a Differing."""
            value = node.value
            if type(value) is Differing:
                position = self._own_position(value)
                if position is None and not self._takes_first:
                    return without_own(node, len(value.positions))
                return node.visit_as(value.values[position or 0], position is not None)
            if type(value) is TensorRef:
                if (own := self._copy(saved := tree.entries[value.key])) is None:
                    assert isinstance(saved, RanksTensor)
                    return without_own(node, saved.saved_world_size)
                entries[value.key] = own
                if node.context or own is not saved:
                    self.own[node.keys] = value.key
            if type(value) is PerRank or not (parts := children(value)):
                return value
            visited = (
                (key, node.visit_child(key, part, node.context)) for key, part in parts.items()
            )
            result = with_children(value, {k: part for k, part in visited if part is not ABSENT})
            if hasattr(value, "_metadata"):
                metadata = node.visit_child("_metadata", value._metadata)
                result._metadata = None if metadata is ABSENT else metadata
            return result

        root = walk(tree.root, visit)
        if refused:
            places = first_few([where for where, _ in refused])
            raise ValueError(
                f"Cannot restore {places} of {path!r} at world size {self._ranks.size}: the "
                f"{refused[0][1]} ranks that saved it had different values there. Restore at that "
                "world size, leave those parts out with keys=, or pass differing='first' for "
                "rank 0's"
            )
        return replace(tree, root=None if root is ABSENT else root, entries=entries)

    def in_entries(self, checkpoint: Checkpoint) -> Checkpoint:
        """For a flat load. A tensor with no copy for this rank is unreadable."""
        if not checkpoint.ranks_differ:
            return checkpoint
        saved = checkpoint.entries
        entries = {name: self._copy(entry) or _refused(entry) for name, entry in saved.items()}
        for name, copies in checkpoint.rank_copies.items():
            position = self._own_position(copies)
            has_copy = position is not None or self._takes_first
            own = copies.values[position or 0] if has_copy else None
            entries[name] = own or _refused(saved[name])
        return replace(checkpoint, entries=entries)

    def for_shard(self, entry: Entry, splits: Splits, keys: Keys) -> Entry:
        """Shards that are cut in a new way would each come from another rank's copy."""
        if not isinstance(entry, RanksTensor) or entry.first_copy is None:
            return entry
        if splits in ((), entry.sharded.splits):
            return entry
        if self._takes_first:
            return entry.first_copy
        raise ValueError(
            f"Cannot restore {place(keys)} with other placements: the ranks that saved it had "
            "different values there. Use their placements, or pass differing='first' for rank 0's"
        )

    def _own_position(self, value: Differing) -> int | None:
        is_same_size = len(value.positions) == self._ranks.size
        return value.positions[self._ranks.rank] if is_same_size else None

    def _copy(self, entry: Entry) -> Entry | None:
        if not isinstance(entry, RanksTensor) or entry.copy_of is None:
            return entry
        is_same_size = entry.saved_world_size == self._ranks.size
        own = entry.copy_of(self._ranks.rank) if is_same_size else None
        return entry if own is None and self._takes_first else own


def _refused(entry: Entry) -> Entry:
    info = entry.info
    reason = (
        "the ranks that saved it had different values. For rank 0's, pass differing='first', "
        "or --differing first to tffs convert"
    )
    return UnreadableTensor(Undecodable(info.dtype, info.shape, info.nbytes, reason))
