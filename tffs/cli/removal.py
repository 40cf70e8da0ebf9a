"""`rm`."""

import contextlib
from collections.abc import Sequence

import click

from tffs.cli.operands import expand, open_core, refuse_special_directory, store_options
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
@quiet_option
@store_options
def rm(paths: Sequence[str], recursive: bool, force: bool, quiet: bool) -> None:
    """Delete files or directories."""
    for operand in paths:
        refuse_special_directory(operand, "delete")
    core, failures = open_core(), Failures()
    ignored = (FileNotFoundError, NotADirectoryError) if force else ()
    targets: list[str] = []
    for operand in paths:
        with failures.reported(), contextlib.suppress(*ignored):
            targets += expand(core, operand)
    trees: list[Location] = []

    def remove(_: TaskGroup, path: str) -> None:
        with failures.reported(), contextlib.suppress(*ignored):
            location = core.locate(path)
            try:
                tree.remove_file(location)
            except IsADirectoryError:
                if not recursive:
                    raise path_error(IsADirectoryError, path, "Is a directory (use -r)") from None
                trees.append(location)
        progress(1)

    with progress_bar(
        lambda: len(targets), quiet=quiet or len(targets) < 2, unit="file"
    ) as progress:
        core.tasks.run_all(remove, dict.fromkeys(targets))
    for top in sorted(trees, key=lambda top: top.path):
        with failures.reported(), contextlib.suppress(FileNotFoundError):  # Inside an earlier one.
            _remove_tree(core.tasks, top, quiet=quiet)
    failures.exit_if_any()


def _remove_tree(tasks: TaskGroup, top: Location, *, quiet: bool) -> None:
    if top.store.plugin.real_directories:
        tree.remove_tree(tasks, top)
        return
    entries = tree.descendants(tasks, top)
    files = sum(not stat.is_dir for _, stat in entries)
    with progress_bar(lambda: files, quiet=quiet, unit="file") as progress:
        tree.remove_listed(tasks, top, entries, progress)
