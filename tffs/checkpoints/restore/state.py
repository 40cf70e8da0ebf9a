"""One restore, from a path to the state. All is checked before any tensor is read or changed."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

from tffs.checkpoints.distributed.ranks import Ranks
from tffs.checkpoints.frameworks.destination import Destination, as_parameter
from tffs.checkpoints.progress import ProgressOption
from tffs.checkpoints.readers.checkpoint import Checkpoint, Tree, check_readable
from tffs.checkpoints.readers.files import Access, OpenFiles
from tffs.checkpoints.readers.opening import use_checkpoint
from tffs.checkpoints.restore.changes import update_tensors, without_twins
from tffs.checkpoints.restore.differing import CopyChooser
from tffs.checkpoints.restore.fill import read_tensors
from tffs.checkpoints.restore.matching import IntoOptions, Matching
from tffs.checkpoints.restore.objects import Objects
from tffs.checkpoints.restore.selection import replace_places, select
from tffs.checkpoints.restore.shared_memory import check_shared_memory
from tffs.checkpoints.restore.user_classes import restore_classes
from tffs.checkpoints.state.names import name_tensors
from tffs.checkpoints.state.per_rank import PerRank
from tffs.checkpoints.state.references import search, substitute
from tffs.checkpoints.state.stored import StoredNamedTuple, TensorRef, TensorWithAttributes
from tffs.checkpoints.state.walk import ABSENT
from tffs.checkpoints.tensors.entries import Entry
from tffs.core import Components
from tffs.core.store import Location


def restore_state(
    core: Components,
    ranks: Ranks,
    location: Location,
    into: Any,
    options: IntoOptions,
    destination: Destination,
    progress: ProgressOption,
    copies: CopyChooser,
    since: int | None = None,
) -> Any:
    read = read_tensors if since is None else partial(update_tensors, since)
    names, fills = options.names, into is not None or ranks.is_group

    def load_opened(checkpoint: Checkpoint, files: OpenFiles) -> tuple[Any, Objects]:
        path = checkpoint.path
        tree = checkpoint.tree(destination.flat_kind)
        if names is not None:
            tree = replace(tree, root=select(tree.root, names, path))
        tree = copies.in_tree(checkpoint, tree)
        root, targets = tree.root, {}
        objects = Objects(into, tree, options, ranks, path)
        if fills:
            matching = Matching(
                objects.template, tree, options, ranks, path, copies, objects.lenient
            )
            root = _with_user_objects(tree, objects.template, matching, ranks, copies)
            targets = matching.targets
            places = matching.by_place
            places = places if since is None else without_twins(files.tasks, places)
            check_shared_memory(files.tasks, places, path)
        found, on_path = search(root, (TensorRef, TensorWithAttributes, PerRank, StoredNamedTuple))
        refs = [each for each in found if type(each) is TensorRef]
        if fills:  # A rank also loads the values of a PerRank that it fills, to pass them on.
            refs += search(search(tree.root, (PerRank,))[0], (TensorRef,))[0]
        new = {ref.key: (tree.entries[ref.key], ref.kind) for ref in refs}
        if any(entry.problem for entry, _ in new.values()):
            for named in name_tensors(tree.root):
                check_readable(path, {name: tree.entries[ref.key] for name, ref in named.items()})
        loaded = read(files.tasks, path, ranks, targets, new, destination, progress)
        return substitute(root, on_path, _replacers(tree, loaded, ranks)), objects

    # Loading from a guess is safe only if nothing shows until the guess is confirmed.
    access = Access.GUESSING if not fills and names is None and not progress else Access.PLAIN
    state, objects = use_checkpoint(
        core, location, load_opened, access, None, destination.takes_float4, ranks
    )
    objects.load(state)
    return state


def _with_user_objects(
    tree: Tree, into: Any, matching: Matching, ranks: Ranks, copies: CopyChooser
) -> Any:
    """The tree with the tensors and classes of `into`, less what only other ranks fill."""
    filled_by_any, used_by_any = ranks.decide(
        (matching.shared_places, matching.used),
        lambda owns: [set().union(*each) for each in zip(*owns, strict=True)],
    )
    # What another rank fills is not this rank's own copy.
    matching.check_complete(used_by_any - set(copies.own.values()) | matching.used)
    changes = dict.fromkeys(filled_by_any - copies.own.keys(), ABSENT) | matching.tensors
    root = replace_places(tree.root, changes, matching.containers)
    return restore_classes(into, root, has_str_keys=tree.has_str_keys)


def _replacers(tree: Tree, loaded: dict[Entry, Any], ranks: Ranks) -> dict[type, Any]:
    """For each type that only a stored tree has, what the user gets in its place."""

    @cache  # The names of a tied Parameter get one object.
    def parameter(key: Any, requires_grad: bool) -> Any:
        return as_parameter(loaded[tree.entries[key]], requires_grad)

    def tensor(ref: TensorRef) -> Any:
        entry = tree.entries[ref.key]
        return loaded[entry] if ref.requires_grad is None else parameter(ref.key, ref.requires_grad)

    def per_rank(stored: PerRank) -> PerRank:
        return PerRank._restored(stored.values, ranks.rank, ranks.size)

    return {
        TensorRef: tensor,
        TensorWithAttributes: TensorWithAttributes.joined,
        PerRank: per_rank,
        StoredNamedTuple: tuple,
    }
