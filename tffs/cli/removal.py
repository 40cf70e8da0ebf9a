"""`rm`."""

import contextlib
from collections.abc import Sequence
from functools import partial

import click

from tffs.cli.filters import (
    dry_run_option,
    expand_filtered,
    files_below,
    filter_inside,
    filter_options,
    print_action,
    selects_operand,
)
from tffs.cli.operands import open_core, refuse_special_directory, store_options
from tffs.cli.output import Failures
from tffs.cli.progress import progress_bar, quiet_option
from tffs.core import tree
from tffs.core.runtime import TaskGroup
from tffs.core.store import Location
from tffs.errors import path_error


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("-r", "-R", "--recursive", is_flag=True, help="Delete directories, with all in them.")
@click.option("-f", "--force", is_flag=True, help="Ignore what does not exist.")
@filter_options
@dry_run_option
@quiet_option
@store_options
def rm(
    paths: Sequence[str],
    recursive: bool,
    force: bool,
    select: tree.Filter,
    dry_run: bool,
    quiet: bool,
) -> None:
    """Delete files or directories. With a filter, only files are deleted, and no directory."""
    for operand in paths:
        refuse_special_directory(operand, "delete")
    core, failures = open_core(), Failures()
    ignored = (FileNotFoundError, NotADirectoryError) if force else ()
    targets: dict[str, tree.Filter] = {}
    for operand in paths:
        with failures.reported(), contextlib.suppress(*ignored):
            targets |= expand_filtered(core, operand, select)
    trees: list[str] = []

    def remove(_: TaskGroup, path: str) -> None:
        with failures.reported(), contextlib.suppress(*ignored):
            location, is_selected = core.locate(path), selects_operand(targets[path], path)
            deletes = is_selected and not dry_run
            if not tree.is_link(location) and location.stat(fresh=deletes).is_dir:
                if not recursive:
                    raise path_error(IsADirectoryError, path, "Is a directory (use -r)")
                trees.append(path)
            elif deletes:
                location.refuse_if_read_only()
                location.store.delete(location.path)
            elif is_selected:
                print_action("delete", location.path)
        progress(1)

    with progress_bar(
        lambda: len(targets), quiet=quiet or len(targets) < 2, unit="file"
    ) as progress:
        core.tasks.run_all(remove, targets, at_once=1 if dry_run else None)
    for path in sorted(trees):
        # A tree is missing if it lay inside an earlier one.
        with failures.reported(), contextlib.suppress(FileNotFoundError):
            top = core.locate(path)
            if select.selects_all and not dry_run:
                _remove_tree(core.tasks, top, quiet=quiet)
                continue
            entries = files_below(core.tasks, top, filter_inside(targets[path], path))
            files = [top.child(name).path for name, _ in entries]
            if dry_run:
                for file in files:
                    print_action("delete", file)
            else:
                with progress_bar(partial(len, files), quiet=quiet, unit="file") as progress:
                    tree.remove_files(core.tasks, top, files, progress)
    failures.exit_if_any()


def _remove_tree(tasks: TaskGroup, top: Location, *, quiet: bool) -> None:
    if top.store.plugin.real_directories:  # A disk is quick, and gets no bar.
        tree.remove_tree(tasks, top)
        return
    entries = tree.descendants(tasks, top)
    files = sum(not stat.is_dir for _, stat in entries)
    with progress_bar(lambda: files, quiet=quiet, unit="file") as progress:
        tree.remove_listed(tasks, top, entries, progress)
