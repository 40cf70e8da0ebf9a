"""`cache info`, `cache warm` and `cache clear`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tffs.cli.operands import byte_size, open_core, store_options
from tffs.cli.output import (
    counted,
    format_size,
    json_option,
    print_json,
    print_lines,
    print_table,
    shown,
)
from tffs.cli.progress import progress_bar, quiet_option
from tffs.core import UNSET, Components, tree
from tffs.core.store import join
from tffs.errors import is_about, path_error

if TYPE_CHECKING:
    from tffs.cache.disk import DiskCache

_directory_option = click.option(
    "--dir",
    "directory",
    metavar="PATH",
    help="Where it is. Default: TFFS_DISK_CACHE_DIR, or for info and clear, ~/.cache/tffs.",
)
_size_option = click.option(
    "--size",
    type=byte_size,
    metavar="SIZE",
    help="The most it may hold. Default: TFFS_DISK_CACHE_SIZE, or half of the disk's room.",
)


@click.group(invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.pass_context
def cache(context: click.Context) -> None:
    """Look at, fill or empty the disk cache that this machine's processes share."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cache.command()
@_directory_option
@_size_option
@json_option
def info(directory: str | None, size: int | None, as_json: bool) -> None:
    """Show how full the disk cache is."""
    disk = _open_existing(directory, size)
    usage, directory = disk.usage(), os.path.dirname(disk.root)
    if as_json:
        print_json({"directory": directory, **usage._asdict()})
        return
    rows = [
        ("Directory:", shown(directory)),
        ("Entries:", f"{usage.entries:,}"),
        ("Copies:", f"{usage.copies:,} ({format_size(usage.copies_size)})"),
        ("Used:", f"{format_size(usage.size)} ({usage.size / usage.capacity:.0%})"),
        ("Capacity:", format_size(usage.capacity)),
    ]
    print_table(rows, "<<")


@cache.command()
@click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
@_directory_option
@_size_option
@quiet_option
@store_options
def warm(patterns: Sequence[str], directory: str | None, size: int | None, quiet: bool) -> None:
    """Download files into the disk cache, before a job needs them.

    PATTERN is a file, a directory, or a quoted pattern such as 's3://bucket/data/*.tar' or
    's3://bucket/shard-{000..127}.tar'.
    """
    core = _open_core(directory, size)
    if (disk := core.disk) is None:
        raise click.UsageError("Name the cache's directory with --dir or TFFS_DISK_CACHE_DIR.")
    disk.usage()  # A read would only warn of a directory that it cannot use.
    files = dict(file for pattern in patterns for file in _files(core, pattern).items())
    total = sum(files.values())
    if total > disk.capacity:
        raise click.ClickException(
            f"The files take {format_size(total)}, and the cache holds "
            f"{format_size(disk.capacity)}. Name fewer files, or give a larger --size."
        )
    with progress_bar(lambda: total, quiet=quiet) as progress:
        core.prefetch(map(core.locate, files), progress)
    if not quiet:
        fetched = format_size(core.metrics.bytes_fetched)
        print_lines([f"{counted(len(files), 'file')}, {format_size(total)} ({fetched} downloaded)"])


@cache.command()
@_directory_option
def clear(directory: str | None) -> None:
    """Empty the disk cache. Copies that are in use stay, as do other files in its directory."""
    disk = _open_existing(directory, None)
    before = disk.usage().size
    disk.clear()
    after = disk.usage()
    kept = f". Copies that are in use take {format_size(after.copies_size)}" if after.copies else ""
    print_lines([f"Freed {format_size(max(before - after.size, 0))}{kept}"])


def _open_core(directory: str | None, size: int | None) -> Components:
    core = open_core(
        disk_cache_dir=UNSET if directory is None else directory,
        disk_cache_size=UNSET if size is None else size,
    )
    if core.settings.disk_cache_size == 0:
        raise click.UsageError("A size of 0 turns the disk cache off.")
    return core


def _open_existing(directory: str | None, size: int | None) -> "DiskCache":
    """The disk tier, or if there is none, the cache that `cached_path` then uses."""
    core = _open_core(directory, size)
    directory = core.settings.disk_cache_dir
    if directory is not None and not os.path.exists(directory):
        raise path_error(FileNotFoundError, directory)
    return core.local_copies().cache


def _files(core: Components, pattern: str) -> dict[str, int]:
    """The size of each file."""
    from tffs.datasets.files.finder import find_files  # Too slow an import for every command.

    location = core.locate(pattern)
    if location.store.is_local:
        raise ValueError(f"Local files are read in place, and never cached: {pattern!r}")
    try:
        return {path: size for path, size, _ in find_files(core, pattern, remember=True)}
    except IsADirectoryError as error:
        if not is_about(error, pattern):
            raise
        entries = tree.descendants(core.tasks, location)
        return {join(pattern, name): stat.size for name, stat in entries if not stat.is_dir}
