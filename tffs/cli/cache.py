"""`cache info`, `cache warm` and `cache clear`."""

import os
from collections.abc import Iterable, Sequence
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
from tffs.core.runtime import Progress
from tffs.core.store import join
from tffs.errors import is_about, path_error

if TYPE_CHECKING:
    from tffs.cache.disk import DiskCache

_WARM_WAIT_SECONDS = 60.0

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
_shared_option = click.option(
    "--shared", metavar="URL", help="The shared cache. Default: TFFS_SHARED_CACHE."
)


@click.group(invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.pass_context
def cache(context: click.Context) -> None:
    """Look at, fill or empty this machine's disk cache, and the cache that machines share."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@cache.command()
@_directory_option
@_size_option
@_shared_option
@json_option
@store_options
def info(directory: str | None, size: int | None, shared: str | None, as_json: bool) -> None:
    """Show how full the caches are."""
    core = _open_core(directory, size, shared)
    disk = _existing_disk(core)
    usage, directory = disk.usage(), os.path.dirname(disk.root)
    report = {"directory": directory, **usage._asdict()}
    rows = [
        ("Directory:", shown(directory)),
        ("Entries:", f"{usage.entries:,}"),
        ("Copies:", f"{usage.copies:,} ({format_size(usage.copies_size)})"),
        ("Used:", f"{format_size(usage.size)} ({usage.size / usage.capacity:.0%})"),
        ("Capacity:", format_size(usage.capacity)),
    ]
    if core.shared is not None:
        place = core.shared.place
        path, sizes = place.top.path, [stat.size for _, stat in place.entries()]
        report["shared"] = {
            "path": path,
            "pieces": len(sizes),
            "size": sum(sizes),
            "capacity": place.limit,
        }
        rows += [
            ("Shared:", shown(path)),
            ("Pieces:", f"{len(sizes):,} ({format_size(sum(sizes))})"),
            ("Limit:", "none" if place.limit is None else format_size(place.limit)),
        ]
    if as_json:
        print_json(report)
    else:
        print_table(rows, "<<")


@cache.command()
@click.argument("patterns", nargs=-1, required=True, metavar="PATTERN...")
@_directory_option
@_size_option
@_shared_option
@quiet_option
@store_options
def warm(
    patterns: Sequence[str],
    directory: str | None,
    size: int | None,
    shared: str | None,
    quiet: bool,
) -> None:
    """Download files into the shared cache and the disk cache, before a job needs them.

    PATTERN is a file, a directory, or a quoted pattern such as 's3://bucket/data/*.tar' or
    's3://bucket/shard-{000..127}.tar'.
    """
    core = _open_core(directory, size, shared)
    if core.disk is None and core.shared is None:
        raise click.UsageError(
            "Name a cache with --dir or TFFS_DISK_CACHE_DIR, or --shared or TFFS_SHARED_CACHE."
        )
    files = dict(file for pattern in patterns for file in _files(core, pattern).items())
    total = sum(files.values())
    cores = []  # Each fills one cache. What the disk has already would not reach the shared one.
    if core.shared is not None:
        _check_room(total, core.shared.room(), "raise TFFS_SHARED_CACHE_SIZE")
        cores.append(open_core(disk_cache_dir=None, shared_cache=core.settings.shared_cache))
    if core.disk is not None:
        core.disk.usage()  # A read would only warn of a directory that it cannot use.
        _check_room(total, core.disk.capacity, "give a larger --size")
        cores.append(core)
    with progress_bar(lambda: total * len(cores), quiet=quiet) as progress:
        for each in cores:
            _prefetch(each, files, progress)
    if not quiet:
        fetched = format_size(sum(each.metrics.bytes_fetched for each in cores))
        print_lines([f"{counted(len(files), 'file')}, {format_size(total)} ({fetched} downloaded)"])


@cache.command()
@_directory_option
@click.option("--shared", metavar="URL", help="Empty this shared cache, for every machine.")
@store_options
def clear(directory: str | None, shared: str | None) -> None:
    """Empty the disk cache, or the shared cache that --shared names.

    Copies that are in use stay, as do other files in the same directory.
    """
    core = _open_core(directory, None, shared)
    if shared is not None and core.shared is not None:
        print_lines([f"Freed {format_size(core.shared.place.shrink(0))} in the shared cache"])
    if shared is None or directory is not None:
        disk = _existing_disk(core)
        before = disk.usage().size
        disk.clear()
        after = disk.usage()
        in_use = f". Copies that are in use take {format_size(after.copies_size)}"
        kept = in_use if after.copies else ""
        print_lines([f"Freed {format_size(max(before - after.size, 0))}{kept}"])
    if shared is None and core.shared is not None:
        print_lines(["Other machines use the shared cache. To empty it, name it with --shared."])


def _prefetch(core: Components, paths: Iterable[str], progress: Progress) -> None:
    """Unlike a job, this waits for a slow shared cache, and fails with one that fails."""
    if core.shared is not None:
        core.shared.place.wait_seconds = _WARM_WAIT_SECONDS
    core.prefetch(map(core.locate, paths), progress)
    if core.shared is not None and core.shared.place.failures:
        raise next(error for error, _ in core.shared.place.failures.values())


def _check_room(total: int, room: int, way_out: str) -> None:
    if total > room:
        raise click.ClickException(
            f"The files take {format_size(total)}, and the cache holds {format_size(room)}. "
            f"Name fewer files, or {way_out}."
        )


def _open_core(directory: str | None, size: int | None, shared: str | None) -> Components:
    core = open_core(
        disk_cache_dir=UNSET if directory is None else directory,
        disk_cache_size=UNSET if size is None else size,
        shared_cache=UNSET if shared is None else shared,
    )
    if core.settings.disk_cache_size == 0:
        raise click.UsageError("A size of 0 turns the disk cache off.")
    return core


def _existing_disk(core: Components) -> "DiskCache":
    """The disk tier, or if there is none, the cache that `cached_path` then uses."""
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
