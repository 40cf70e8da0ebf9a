"""`ls`, `du`, `stat` and `cat`."""

import datetime
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from tffs.cli.filters import expand_filtered, filter_options, selects_operand
from tffs.cli.operands import (
    byte_size,
    expand,
    open_core,
    open_filesystem,
    signed_size,
    store_options,
)
from tffs.cli.output import (
    Failures,
    counted,
    format_size,
    json_option,
    print_json,
    print_lines,
    print_table,
    shown,
)
from tffs.core import Components, FileSystem, components_of, tree
from tffs.core.runtime import Progress
from tffs.core.store import Entry, join
from tffs.errors import hide_secrets
from tffs.plugin import Stat, as_directory

PIECE_BYTES = 1 << 20

_human_option = click.option(
    "-h", "--human-readable", is_flag=True, help="Show sizes such as 1.5 GiB."
)


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("-l", "long", is_flag=True, help="Show sizes and times too.")
@_human_option
@click.option("-r", "-R", "--recursive", is_flag=True, help="List the files at every depth.")
@click.option("-a", is_flag=True, expose_value=False, help="No effect: nothing is hidden.")
@json_option
@store_options
def ls(
    paths: Sequence[str], long: bool, human_readable: bool, recursive: bool, as_json: bool
) -> None:
    """List directories, files, or what a quoted pattern with * matches."""
    core, failures = open_core(), Failures()
    found: list[tuple[str, str, Stat]] = []  # The path, the name to show, and the stat.
    for operand in paths or ["."]:
        with failures.reported():
            matches = expand(core, operand)
            if matches != [operand] and not recursive:
                stats = core.tasks.map(lambda path: core.locate(path).stat(), matches)
                found += zip(matches, matches, stats, strict=True)
                continue
            is_alone = len(paths) <= 1 and matches == [operand]
            for match in matches:
                for name, entry in _entries(core, match, recursive=recursive):
                    path = join(match, name) if name else match
                    found.append((path, name if name and is_alone else path, entry))
    names = [shown(as_directory(name) if entry.is_dir else name) for _, name, entry in found]
    if as_json:
        print_json([_as_json(path, entry) for path, _, entry in found])
    elif long:
        size = format_size if human_readable else str
        rows = [
            ("-" if entry.is_dir else size(entry.size), _local_time(entry), name)
            for name, (_, _, entry) in zip(names, found, strict=True)
        ]
        print_table(rows, "><<")
    else:
        print_lines(names)
    failures.exit_if_any()


@click.command()
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@_human_option
@click.option(
    "-d",
    "--max-depth",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Also show the directories up to N levels below.",
)
@click.option("-s", is_flag=True, expose_value=False, help="No effect: totals are the default.")
@filter_options
@json_option
@store_options
def du(
    paths: Sequence[str], human_readable: bool, max_depth: int, select: tree.Filter, as_json: bool
) -> None:
    """Add up the sizes of the files in directories, and count them."""
    core, failures = open_core(), Failures()
    totals: list[tuple[str, int, int]] = []
    for operand in paths or ["."]:
        with failures.reported():
            for match, its_filter in expand_filtered(core, operand, select).items():
                totals += _totals(core, match, its_filter, max_depth)
    if as_json:
        print_json([{"path": hide_secrets(at), "size": size, "files": n} for at, size, n in totals])
    else:
        text = format_size if human_readable else str
        rows = [(text(size), counted(files, "file"), shown(path)) for path, size, files in totals]
        print_table(rows, ">><")
    failures.exit_if_any()


@click.command()
@click.argument("path")
@json_option
@store_options
def stat(path: str, as_json: bool) -> None:
    """Show the size, time and version of a file."""
    core = open_core()
    found = core.locate(path).stat()
    if as_json:
        print_json(_as_json(path, found))
        return
    rows = [("Path:", shown(path)), ("Type:", "directory" if found.is_dir else "file")]
    if not found.is_dir:
        rounded = f" ({format_size(found.size)})" if found.size >= 1024 else ""
        rows.append(("Size:", f"{found.size}{rounded}"))
    if (time := _time(found)) is not None:
        rows.append(("Modified:", f"{time.astimezone():%Y-%m-%d %H:%M:%S %z}"))
    if found.version:
        rows.append(("Version:", shown(found.version)))
    print_table(rows, "<<")


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--offset",
    type=signed_size,
    metavar="SIZE",
    default="0",
    help="Start at this byte. A negative one counts from the end.",
)
@click.option(
    "--length",
    type=byte_size,
    metavar="SIZE",
    help="Print at most this many bytes, such as 100 or 4KiB.",
)
@store_options
def cat(paths: Sequence[str], offset: int, length: int | None) -> None:
    """Print files, or a range of each one's bytes."""
    fs, failures = open_filesystem(), Failures()
    for operand in paths:
        with failures.reported():
            for path in expand(components_of(fs), operand):
                print_file(fs, path, offset=offset, length=length)
    failures.exit_if_any()


def print_file(
    fs: FileSystem,
    path: str,
    *,
    offset: int = 0,
    length: int | None = None,
    progress: Progress | None = None,
) -> None:
    left = sys.maxsize if length is None else length
    with fs.open(path, "rb") as file:
        if offset:
            file.seek(offset if offset > 0 else max(file.seek(0, os.SEEK_END) + offset, 0))
        while left and (piece := file.read(min(left, PIECE_BYTES))):
            left -= len(piece)
            sys.stdout.buffer.write(piece)
            if progress is not None:
                progress(len(piece))
    sys.stdout.buffer.flush()


def _entries(
    core: Components, path: str, *, recursive: bool, select: tree.Filter | None = None
) -> list[Entry]:
    """What is in a directory, or a file itself under the name ""."""
    location = core.locate(path)
    if path.endswith("://") and not recursive:  # On S3, the buckets.
        return list(tree.list_directory(location).items())
    try:
        if recursive:
            skip = (select or tree.Filter()).excludes_all_in
            entries = tree.descendants(core.tasks, location, skip=skip)
        else:
            entries = list(tree.children(location))
    except NotADirectoryError:
        entries = []
    except PermissionError:  # Someone who may not list may still know a file's name.
        if location.stat().is_dir:
            raise
        entries = []
    if not entries:
        own = location.stat()
        return [] if own.is_dir else [("", own)]
    if recursive:  # A directory is shown only if nothing in it is.
        inside = tree.by_directory(entries)
        entries = [entry for entry in entries if not (entry[1].is_dir and inside[entry[0] + "/"])]
    return sorted((entry for entry in entries if entry[0]), key=lambda entry: entry[0])


def _totals(
    core: Components, top: str, select: tree.Filter, depth: int
) -> list[tuple[str, int, int]]:
    """The path, bytes and number of files of each directory down to `depth`, and last of `top`."""
    sizes: Counter[str] = Counter()
    files: Counter[str] = Counter()
    for name, entry in _entries(core, top, recursive=True, select=select):
        if not entry.is_dir and (select(name) if name else selects_operand(select, top)):
            parts = name.split("/")[:-1][:depth]
            for path in (top, *(join(top, "/".join(parts[: i + 1])) for i in range(len(parts)))):
                sizes[path] += entry.size
                files[path] += 1
    return [(path, sizes[path], files[path]) for path in (*sorted(files.keys() - {top}), top)]


def _as_json(path: str, entry: Stat) -> dict[str, Any]:
    time = _time(entry)
    return {
        "path": hide_secrets(path),
        "type": "directory" if entry.is_dir else "file",
        "size": entry.size,
        "modified": time and time.isoformat(),
        "version": entry.version or None,
    }


def _time(entry: Stat) -> datetime.datetime | None:
    if not entry.mtime_ns:
        return None
    return datetime.datetime.fromtimestamp(entry.mtime_ns / 1e9, datetime.UTC)


def _local_time(entry: Stat) -> str:
    time = _time(entry)
    return "-" if time is None else f"{time.astimezone():%Y-%m-%d %H:%M:%S}"
