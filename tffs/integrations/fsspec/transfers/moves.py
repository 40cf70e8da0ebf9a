"""`mv`, which unlike fsspec's own deletes only what it has copied."""

from fsspec.utils import stringify_path

from tffs.core import Components, tree
from tffs.errors import path_error
from tffs.integrations.fsspec.namespace import directories, made_folders, patterns
from tffs.integrations.fsspec.namespace.listing import is_stored_directory
from tffs.integrations.fsspec.transfers.plans import TransferRequest, make_plan
from tffs.plugin import Condition


def move(core: Components, request: TransferRequest) -> None:
    if _rename_whole(core, request):
        return
    plan, _ = make_plan(core.tasks, request, lambda _: Condition(), move=True)
    made = {  # The runner knows nothing of the folders that this process made.
        source: target
        for source, stat, target, *_ in plan.transfers
        if stat.is_dir and made_folders.has(source) and not tree.is_same(source, target)
    }
    tree.run_plan(core.tasks, core.copier, plan)
    for target in made.values():
        made_folders.add(target)
    directories.remove_if_empty(made)
    for transfer in plan.transfers:
        if not transfer.stat.is_dir:
            made_folders.note_written(transfer.target)


def _rename_whole(core: Components, request: TransferRequest) -> bool:
    """Rename one link or one whole tree, if the request is for that. Returns whether it was."""
    given, to = request.source.paths, request.target.paths
    if isinstance(given, list | tuple) or isinstance(to, list | tuple):
        return False
    if tree.has_magic(stringify_path(given)) and not patterns.is_literal(request.source.fs, given):
        return False
    if "*" in stringify_path(given):
        patterns.expand(request.source.fs, given, False, None)  # Raises if it is ambiguous.
    source, target = request.source.locate(given), request.target.locate(to)
    if source.name == target.name:
        return True
    into = stringify_path(to).endswith("/") or is_stored_directory(target)
    if tree.is_link(source):
        target = target.child(source.path.rpartition("/")[2]) if into else target
        tree.rename(core.tasks, core.copier, source, target, overwrite=True)
        return True
    if not is_stored_directory(source):
        return False
    if not request.recursive:
        raise path_error(IsADirectoryError, source.path, "Needs recursive=True")
    if into or request.maxdepth is not None:
        return False
    tree.rename(core.tasks, core.copier, source, target, overwrite=False)
    for name, _ in made_folders.below(source, None):
        made_folders.add(target.child(name))
    made_folders.forget(source)
    return True
