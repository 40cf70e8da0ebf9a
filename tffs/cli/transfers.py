"""`cp` and `mv`."""

import errno
import sys
from collections.abc import Callable, Sequence
from typing import IO, NamedTuple

import click

from tffs.cli.browsing import PIECE_BYTES, print_file
from tffs.cli.filters import (
    dry_run_option,
    expand_filtered,
    files_below,
    filter_inside,
    filter_options,
    own_name,
    print_action,
    selects_operand,
)
from tffs.cli.operands import (
    expand,
    is_directory,
    open_core,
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


class _Job(NamedTuple):
    source: Location
    stat: Stat | None  # None for a link that leads nowhere.
    target: Location
    overwrite: bool

    @property
    def is_tree(self) -> bool:
        return self.stat is not None and self.stat.is_dir

    @property
    def is_link(self) -> bool:
        return self.source.store.plugin.is_link(self.source.path)


class _Operand(NamedTuple):
    job: _Job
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
    """
    sources, destination = _split(paths)
    if _STANDARD_STREAM in paths and (dry_run or not select.selects_all):
        raise click.UsageError("--include, --exclude and --dry-run cannot be used with -.")
    fs, failures = open_filesystem(), Failures()
    core = components_of(fs)
    if destination == _STANDARD_STREAM:
        _print_files(fs, sources, quiet=quiet or sys.stdout.isatty())
        return
    if _STANDARD_STREAM in sources:
        if len(sources) > 1:
            raise click.UsageError("Standard input must be the only source.")
        with progress_bar(lambda: None, quiet=quiet or sys.stdin.isatty()) as progress:
            target = core.locate(destination)
            _store(fs, core.tasks, sys.stdin.buffer, target, no_clobber, progress)
        return

    def copy(tasks: TaskGroup, job: _Job, progress: Progress) -> None:
        source, stat, target, overwrite = job
        if stat is not None and _is_stream(source, stat):
            with fs.open(source.path, "rb") as stream:
                _store(fs, tasks, stream, target, not overwrite, progress)
        elif stat is not None and not stat.is_dir and overwrite:
            # Asking about each target first would triple the requests for small files.
            core.copier.copy_file(tasks, source, stat, target, Condition(), progress)
        else:
            core.copier.copy(
                tasks, source, target, overwrite=overwrite, merge=True, progress=progress
            )

    jobs = []
    for operand in _plan(
        core, sources, destination, select, failures, overwrite=not no_clobber, is_move=False
    ):
        with failures.reported():
            job = operand.job
            if (job.stat or job.source.stat()).is_dir and not recursive:
                raise path_error(IsADirectoryError, job.source.path, "Is a directory (use -r)")
            jobs += _selected(core.tasks, operand, dry_run=dry_run, is_move=False)
    if not (select.selects_all or no_clobber):  # Of two files for one name, the last wins.
        jobs = list({job.target: job for job in jobs}.values())
    if dry_run:
        _print_jobs(jobs, "copy", failures)
    else:
        _run(core, [jobs], copy, failures, quiet=quiet)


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

    They go into DST if it is a directory. A source is deleted only once its copy is whole.
    """
    sources, destination = _split(paths)
    if _STANDARD_STREAM in paths:
        raise click.UsageError("Only cp takes - for standard input or output.")
    for source in sources:
        refuse_special_directory(source, "move")
    core, failures = open_core(), Failures()

    def move(tasks: TaskGroup, job: _Job, progress: Progress) -> None:
        core.copier.rename(
            tasks, job.source, job.target, overwrite=job.overwrite, progress=progress
        )

    jobs = []
    for operand in _plan(
        core, sources, destination, select, failures, overwrite=not no_clobber, is_move=True
    ):
        with failures.reported():
            jobs += _selected(core.tasks, operand, dry_run=dry_run, is_move=True)
    if dry_run:
        _print_jobs(jobs, "move", failures)
    else:
        # Links go first, while what they lead to is still there.
        rounds = [job for job in jobs if job.is_link], [job for job in jobs if not job.is_link]
        _run(core, rounds, move, failures, quiet=quiet)


def _split(paths: Sequence[str]) -> tuple[Sequence[str], str]:
    if len(paths) < 2:
        raise click.UsageError("Missing argument 'DST'." if paths else "Missing argument 'SRC'.")
    return paths[:-1], paths[-1]


def _plan(
    core: Components,
    operands: Sequence[str],
    destination: str,
    select: tree.Filter,
    failures: Failures,
    *,
    overwrite: bool,
    is_move: bool,
) -> list[_Operand]:
    """The exact new name of each source."""
    paths: dict[str, tree.Filter] = {}
    for operand in operands:
        with failures.reported():
            paths |= expand_filtered(core, operand, select)
    top = core.locate(destination)
    is_many = len(operands) > 1 or list(paths) not in ([], list(operands))
    top_is_directory = is_directory(top)
    if is_many and not (top_is_directory or destination.endswith("/")):
        cause = "Several sources need a directory that exists, or a name that ends in '/'"
        raise path_error(NotADirectoryError, destination, cause)

    def look_at(path: str) -> _Operand | None:
        with failures.reported():
            source = core.locate(path)
            is_link = source.store.plugin.is_link(source.path)
            stat = source.find() if is_link else source.stat()
            name = own_name(source.path)
            is_contents = name in ("", ".", "..") or (
                not is_move and path.endswith("/") and path in operands
            )
            if stat is not None and stat.is_dir:
                into = (top_is_directory or is_many) and not is_contents
            else:
                into = top_is_directory or destination.endswith("/")
            target = top.child(name) if into else top
            if _identity(source) == _identity(target):
                raise OSError(errno.EINVAL, "They are the same", source.path, None, target.path)
            return _Operand(_Job(source, stat, target, overwrite), paths[path], is_contents)
        return None

    planned = []
    taken = set()
    for each in filter(None, core.tasks.map(look_at, paths)):
        with failures.reported():
            job = each.job
            if job.target != top and job.target in taken:
                cause = "Another source has the same name"
                raise OSError(errno.EEXIST, cause, job.source.path, None, job.target.path)
            taken.add(job.target)
            planned.append(each)
    return planned


def _selected(tasks: TaskGroup, operand: _Operand, *, dry_run: bool, is_move: bool) -> list[_Job]:
    """With a filter or in a dry run, a directory's job becomes one for each of its files."""
    job, select, is_contents = operand
    source, stat, target, overwrite = job
    if select.selects_all and not dry_run:
        return [job]
    if stat is None or not stat.is_dir or (is_move and job.is_link):
        return _refusing_linked_trees([job] if selects_operand(select, source.path) else [], select)
    if select.selects_all:
        tree.check_target(source, stat, target, overwrite=overwrite, merge=not is_move)
    else:  # Files are added one by one, so it is they that must not exist.
        tree.check_target(source, stat, target, overwrite=True, merge=True)
    inside = select if is_contents else filter_inside(select, source.path)
    files = files_below(tasks, source, inside, follow_links=not is_move)
    if not (is_move and source.store.plugin.real_directories):  # There, links move as they are.
        tree.check_entries(source, files, target)
    if source.store is target.store:
        tree.refuse_overlap(source, target, files)
    on_disk = target.store.plugin.real_directories
    ambiguous = tree.ambiguous_names([name for name, _ in files] if on_disk else [])
    jobs = [
        _Job(source.child(name), each, target.child(name), overwrite and name not in ambiguous)
        for name, each in files
    ]
    return _refusing_linked_trees(jobs, select)


def _refusing_linked_trees(jobs: list[_Job], select: tree.Filter) -> list[_Job]:
    """Another store can hold no link, so `mv` would copy all that is behind it, unfiltered."""
    for job in jobs:
        if job.is_tree and job.source.store is not job.target.store and not select.selects_all:
            cause = "A filter cannot move a link to a directory to another store. Exclude the link"
            raise path_error(UnsupportedError, job.source.path, cause)
    return jobs


def _print_jobs(jobs: Sequence[_Job], verb: str, failures: Failures) -> None:
    for source, _, target, overwrite in jobs:
        with failures.reported():
            if not overwrite and target.find() is not None:
                raise path_error(FileExistsError, target.path)
            print_action(verb, source.path, target.path)
    failures.exit_if_any()


def _is_stream(source: Location, stat: Stat) -> bool:
    """A pipe, such as the shell's <(command), or a file of the kernel's. It has no true size."""
    is_local_file = source.store.is_local and not stat.is_dir
    return is_local_file and (not stat.version or source.path.startswith(("/proc/", "/sys/")))


def _identity(location: Location) -> tuple[str, str]:
    store, path = location.name
    return store, path.removesuffix("/")


def _run(
    core: Components,
    rounds: Sequence[Sequence[_Job]],
    work: Callable[[TaskGroup, _Job, Progress], None],
    failures: Failures,
    *,
    quiet: bool,
) -> None:
    def size_of(job: _Job) -> int:
        if job.is_tree:
            entries = tree.descendants(core.tasks, job.source, follow_links=True)
            return sum(stat.size for _, stat in entries)
        return job.stat.size if job.stat else 0

    def total() -> int | None:
        try:
            return sum(size_of(job) for jobs in rounds for job in jobs)
        except OSError:
            return None  # The work itself reports it.

    def attempt(tasks: TaskGroup, job: _Job) -> None:
        with failures.reported():
            work(tasks, job, progress)

    with progress_bar(total, quiet=quiet) as progress:
        for jobs in rounds:
            files = ((job, size_of(job)) for job in jobs if not job.is_tree)
            core.copier.run_by_size(core.tasks, attempt, files)
            for job in (job for job in jobs if job.is_tree):
                attempt(core.tasks, job)
    failures.exit_if_any()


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
