"""`cp` and `mv`: the rules that give each source its new name. The core does the rest."""

import contextlib
import errno
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import IO, NamedTuple

import click

from tffs.cli.browsing import PIECE_BYTES, print_file
from tffs.cli.filters import (
    dry_run_option,
    expand_filtered,
    files_below,
    filter_inside,
    filter_options,
    is_link_to_directory,
    own_name,
    print_action,
    selects_operand,
)
from tffs.cli.operands import (
    expand,
    is_directory,
    open_filesystem,
    refuse_special_directory,
    store_options,
)
from tffs.cli.output import Failures
from tffs.cli.progress import progress_bar, quiet_option
from tffs.core import Components, FileSystem, components_of, tree
from tffs.core.runtime import Progress, TaskGroup
from tffs.core.store import Location
from tffs.errors import UnsupportedError, path_error
from tffs.plugin import Condition, Stat

_STANDARD_STREAM = "-"

_no_clobber_option = click.option(
    "-n", "--no-clobber", is_flag=True, help="Fail, and do not replace, if the target exists."
)
_force_option = click.option(
    "-f", "--force", is_flag=True, expose_value=False, help="No effect: nothing ever asks."
)


class _Operand(NamedTuple):
    transfer: tree.FileTransfer  # Of a file, or of a whole directory.
    select: tree.Filter
    is_contents: bool  # It stands for what is in a directory, so its own name does not count.


@click.command()
@click.argument("paths", nargs=-1, metavar="SRC... DST")
@click.option("-r", "-R", "--recursive", is_flag=True, help="Copy directories.")
@_no_clobber_option
@_force_option
@filter_options
@dry_run_option
@quiet_option
@store_options
def cp(
    paths: Sequence[str],
    recursive: bool,
    no_clobber: bool,
    select: tree.Filter,
    dry_run: bool,
    quiet: bool,
) -> None:
    """Copy files or directories, between any two backends.

    \b
    tffs cp model.pt s3://bucket/runs/     into a directory, under the same name
    tffs cp -r data s3://bucket/data       a directory; into DST if that exists
    tffs cp -r s3://bucket/data/ out       with a slash: its contents, merged into DST
    tar c data | tffs cp - s3://bucket/t   - is standard input or output

    With a filter it works file by file, and makes no empty directories. An operand that holds *
    is a pattern, and only there are ? and [ wildcards too.
    """
    sources, destination = _split(paths)
    if _STANDARD_STREAM in paths and (dry_run or not select.selects_all):
        raise click.UsageError("--include, --exclude and --dry-run cannot be used with -.")
    fs = open_filesystem()
    if destination == _STANDARD_STREAM:
        _print_files(fs, sources, quiet=quiet or sys.stdout.isatty())
    elif _STANDARD_STREAM in sources:
        if len(sources) > 1:
            raise click.UsageError("Standard input must be the only source.")
        core = components_of(fs)
        with progress_bar(lambda: None, quiet=quiet or sys.stdin.isatty()) as progress:
            target = core.locate(destination)
            _store(fs, core.tasks, sys.stdin.buffer, target, no_clobber, progress)
    else:
        command = _Command(fs, "copy", recursive=recursive, no_clobber=no_clobber, dry_run=dry_run)
        command.run(sources, destination, select, quiet=quiet)


@click.command()
@click.argument("paths", nargs=-1, metavar="SRC... DST")
@click.option(
    "-r",
    "--recursive",
    is_flag=True,
    expose_value=False,
    help="No effect: directories move without it.",
)
@_no_clobber_option
@_force_option
@filter_options
@dry_run_option
@quiet_option
@store_options
def mv(
    paths: Sequence[str], no_clobber: bool, select: tree.Filter, dry_run: bool, quiet: bool
) -> None:
    """Move files or directories, between any two backends.

    They go into DST if it is a directory. A source is deleted only once its copy is whole. With a
    filter it works file by file, so it merges, and neither makes nor removes empty directories.
    """
    sources, destination = _split(paths)
    if _STANDARD_STREAM in paths:
        raise click.UsageError("Only cp takes - for standard input or output.")
    for source in sources:
        refuse_special_directory(source, "move")
    fs = open_filesystem()
    command = _Command(fs, "move", recursive=True, no_clobber=no_clobber, dry_run=dry_run)
    command.run(sources, destination, select, quiet=quiet)


def _split(paths: Sequence[str]) -> tuple[Sequence[str], str]:
    if len(paths) < 2:
        raise click.UsageError("Missing argument 'DST'." if paths else "Missing argument 'SRC'.")
    return paths[:-1], paths[-1]


class _Command:
    """One `cp` or `mv`. An operand or file that fails is reported, and the others go on."""

    def __init__(
        self, fs: FileSystem, verb: str, *, recursive: bool, no_clobber: bool, dry_run: bool
    ) -> None:
        self._fs, self._core = fs, components_of(fs)
        self._verb, self._is_move = verb, verb == "move"
        self._recursive, self._overwrite, self._dry_run = recursive, not no_clobber, dry_run
        self._failures = Failures()

    def run(
        self, sources: Sequence[str], destination: str, select: tree.Filter, *, quiet: bool
    ) -> None:
        transfers: list[tree.FileTransfer] = []
        for operand in self._operands(sources, destination, select):
            with self._failures.reported():
                transfers += self._selected(operand)
        if self._overwrite and not (self._is_move or select.selects_all):
            # Of two files for one name, the last wins.
            transfers = list({each.target: each for each in transfers}.values())
        if self._dry_run:
            for each in transfers:
                with self._failures.reported():
                    _refuse_clobbering(each)
                    print_action(self._verb, each.source.path, each.target.path)
        else:
            with progress_bar(lambda: _total_size(self._core, transfers), quiet=quiet) as progress:
                self._transfer(transfers, progress)
        self._failures.exit_if_any()

    def _operands(
        self, sources: Sequence[str], destination: str, select: tree.Filter
    ) -> list[_Operand]:
        """Expand the patterns, and give each source its exact new name."""
        core, failures = self._core, self._failures
        paths: dict[str, tree.Filter] = {}
        for pattern in sources:
            with failures.reported():
                paths |= expand_filtered(core, pattern, select)
        top = core.locate(destination)
        is_many = len(sources) > 1 or list(paths) not in ([], list(sources))
        top_is_directory = is_directory(top)
        takes_files = top_is_directory or destination.endswith("/")
        if is_many and not takes_files:
            cause = "Several sources need a directory that exists, or a name that ends in '/'"
            raise path_error(NotADirectoryError, destination, cause)
        condition = Condition(must_be_absent=not self._overwrite)

        def look_at(path: str) -> _Operand | None:
            with failures.reported():
                source = core.locate(path)
                moves_link = self._is_move and tree.is_link(source)
                stat = (source.find() or tree.LINK) if moves_link else source.stat()
                name = own_name(source.path)
                has_slash = not self._is_move and path.endswith("/") and path in sources
                is_contents = has_slash or name in ("", ".", "..")
                takes_directory = (top_is_directory or is_many) and not is_contents
                into = takes_directory if stat.is_dir else takes_files
                target = top.child(name) if into else top
                if tree.is_same(source, target):
                    raise tree.pair_error("They are the same", source, target)
                if stat.is_dir and not self._recursive:
                    raise path_error(IsADirectoryError, source.path, "Is a directory (use -r)")
                transfer = tree.FileTransfer(source, stat, target, condition)
                return _Operand(transfer, paths[path], is_contents)
            return None

        operands, taken = [], set()
        for operand in filter(None, core.tasks.map(look_at, paths)):
            source, _, target, *_ = operand.transfer
            with failures.reported():
                if target != top and target in taken:
                    cause = "Another source has the same name"
                    raise OSError(errno.EEXIST, cause, source.path, None, target.path)
                taken.add(target)
                operands.append(operand)
        return operands

    def _selected(self, operand: _Operand) -> Sequence[tree.FileTransfer]:
        """With a filter or in a dry run, a directory becomes one transfer for each of its files."""
        transfer, select, is_contents = operand
        source, stat, target, *_ = transfer
        if select.selects_all and not self._dry_run:
            return [transfer]
        transfers: Sequence[tree.FileTransfer]
        if self._is_whole_tree(transfer):
            # With a filter, files are added one by one, so only they must not exist.
            overwrite = self._overwrite or not select.selects_all
            merge = not (self._is_move and select.selects_all)
            tree.check_target(source, stat, target, overwrite=overwrite, merge=merge)
            inside = select if is_contents else filter_inside(select, source.path)
            files = files_below(self._core.tasks, source, inside, follow_links=not self._is_move)
            plan = tree.plan_tree(
                source, files, target, overwrite=self._overwrite, move=self._is_move
            )
            transfers = plan.transfers
        else:
            transfers = [transfer] if selects_operand(select, source.path) else []
        if not select.selects_all and source.store is not target.store:
            # Another store can hold no link, so `mv` would copy all that is behind it, unfiltered.
            for each in transfers:
                if not each.stat.version and is_link_to_directory(each.source.path):
                    cause = "A filter cannot move a link to a directory to another store"
                    raise path_error(
                        UnsupportedError, each.source.path, f"{cause}. Exclude the link"
                    )
        return transfers

    def _transfer(self, transfers: list[tree.FileTransfer], progress: Progress) -> None:
        """Files go in parallel. Then whole trees go one by one, as each is parallel inside."""
        tasks, copier = self._core.tasks, self._core.copier

        @contextlib.contextmanager
        def watch(_: tree.FileTransfer) -> Iterator[Progress]:
            with self._failures.reported():
                yield progress

        files = [each for each in transfers if not self._is_whole_tree(each)]
        trees = [each for each in transfers if self._is_whole_tree(each)]
        plan = tree.TransferPlan(files, move=self._is_move)
        tree.run_plan(tasks, copier, plan, watch=watch, copy_file=self._copy_file)
        send = tree.rename if self._is_move else partial(tree.copy, merge=True)
        for source, _, target, *_ in trees:
            with self._failures.reported():
                send(tasks, copier, source, target, overwrite=self._overwrite, progress=progress)

    def _copy_file(self, tasks: TaskGroup, transfer: tree.FileTransfer, progress: Progress) -> Stat:
        source, stat, target, condition, *_ = transfer
        if _is_stream(source, stat):
            with self._fs.open(source.path, "rb") as stream:
                _store(self._fs, tasks, stream, target, condition.must_be_absent, progress)
            return stat
        _refuse_clobbering(transfer)
        return self._core.copier.copy_file(tasks, transfer, progress)[0]

    def _is_whole_tree(self, transfer: tree.FileTransfer) -> bool:
        return transfer.stat.is_dir and not (self._is_move and tree.is_link(transfer.source))


def _refuse_clobbering(transfer: tree.FileTransfer) -> None:
    """Ask about a target only for -n. Asking about all would triple the requests of small files."""
    if transfer.condition.must_be_absent:
        tree.check_target(transfer.source, transfer.stat, transfer.target, overwrite=False)


def _total_size(core: Components, transfers: list[tree.FileTransfer]) -> int | None:
    stats = [each.stat for each in transfers if not each.stat.is_dir]
    try:
        for top in (each.source for each in transfers if each.stat.is_dir):
            stats += (stat for _, stat in tree.descendants(core.tasks, top, follow_links=True))
    except OSError:
        return None  # The transfer itself reports it.
    return sum(stat.size for stat in stats)


def _is_stream(source: Location, stat: Stat) -> bool:
    """A pipe, such as the shell's <(command), or a file of the kernel's. It has no true size."""
    is_kernel_file = source.path.startswith(("/proc/", "/sys/"))
    return source.store.is_local and (is_kernel_file or not stat.version)


def _print_files(fs: FileSystem, operands: Sequence[str], *, quiet: bool) -> None:
    paths = [path for operand in operands for path in expand(components_of(fs), operand)]

    def total() -> int:
        return sum(fs.stat(path).size for path in paths)

    with progress_bar(total, quiet=quiet) as progress:
        for path in paths:
            print_file(fs, path, progress=progress)


def _store(
    fs: FileSystem,
    tasks: TaskGroup,
    stream: IO[bytes],
    target: Location,
    no_clobber: bool,
    progress: Progress,
) -> None:
    with fs.open(target.path, "xb" if no_clobber else "wb") as file:
        while piece := stream.read(PIECE_BYTES):
            tasks.check()
            progress(file.write(piece))
