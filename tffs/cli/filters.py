"""`--include`, `--exclude` and `--dry-run`."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

from tffs.cli.operands import expand
from tffs.cli.output import print_lines, shown
from tffs.core import Components, tree
from tffs.core.runtime import TaskGroup
from tffs.core.store import Entry, Location
from tffs.errors import UnsupportedError, path_error

dry_run_option = click.option(
    "--dry-run", "--dryrun", is_flag=True, help="Print what would be done, and change nothing."
)


def filter_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add both options, which reach the command as one argument, `select`."""

    @click.option(
        "--include",
        multiple=True,
        metavar="PATTERN",
        help="Only files that match, such as '*.json' or 'logs/'. A file that you name is tested "
        "by the last part of its path. May be repeated.",
    )
    @click.option(
        "--exclude",
        multiple=True,
        metavar="PATTERN",
        help="Not files or directories that match, even if included; but '*' spares what is "
        "included. It may start with the name of a directory that you name. May be repeated.",
    )
    @functools.wraps(command)
    def with_filter(include: Sequence[str], exclude: Sequence[str], **arguments: Any) -> None:
        command(select=tree.Filter(include or None, exclude), **arguments)

    return with_filter


def expand_filtered(core: Components, operand: str, select: tree.Filter) -> dict[str, tree.Filter]:
    """The paths of an operand, each with its filter: `'**/*.pt' --exclude best` spares `best`."""
    start = re.split(r"[*?[]", operand.rstrip("/"))[0].rfind("/") + 1
    select.refuse_excludes_with_path(operand[:start])
    found = {}
    for path in expand(core, operand):
        parents = [] if path == operand else path[start:].rstrip("/").split("/")[:-1]
        found[path] = functools.reduce(tree.Filter.inside, parents, select)
    return found


def own_name(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def selects_operand(select: tree.Filter, path: str) -> bool:
    """A file or link operand is tested by the last part of its path."""
    is_selected = select(name := own_name(path))
    if not (is_selected or select.excludes(name)) and is_link_to_directory(path):
        cause = "A filter does not look behind a link. Name what it leads to, or exclude it"
        raise path_error(UnsupportedError, path, cause)
    return is_selected


def filter_inside(select: tree.Filter, path: str) -> tree.Filter:
    """The filter for a directory operand's contents. `rm -r * --exclude best` spares `best`."""
    name = own_name(path)
    return select if name in ("", ".", "..") else select.inside(name)


def files_below(
    tasks: TaskGroup, top: Location, select: tree.Filter, *, follow_links: bool = False
) -> list[Entry]:
    """The selected files of a tree, sorted. A link that is not followed counts as a file."""
    if select.excludes(""):  # Then it excludes everything.
        return []
    entries = tree.descendants(tasks, top, follow_links=follow_links, skip=select.excludes_all_in)
    files = []
    for name, stat in sorted(entries, key=lambda entry: entry[0]):
        may_be_link = stat.is_dir and not (follow_links or select.excludes_all_in(name))
        if may_be_link and tree.is_link(top.child(name)):
            stat = tree.LINK
        if not stat.is_dir and select(name):
            files.append((name, stat))
    return files


def print_action(verb: str, *paths: str, dry_run: bool = True) -> None:
    print_lines([f"{'(dry run) ' if dry_run else ''}{verb}: {' -> '.join(map(shown, paths))}"])


def is_link_to_directory(path: str) -> bool:
    return os.path.islink(path.rstrip("/")) and os.path.isdir(path)
