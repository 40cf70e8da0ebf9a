"""`sync`."""

import click

from tffs.cli.filters import dry_run_option, filter_options, print_action
from tffs.cli.operands import open_core, store_options
from tffs.cli.progress import progress_bar
from tffs.core import tree


@click.command()
@click.argument("src")
@click.argument("dst")
@click.option("--delete", is_flag=True, help="Also delete the files of DST that SRC lacks.")
@filter_options
@dry_run_option
@click.option("-q", "--quiet", is_flag=True, help="Show no progress bar, and list no files.")
@store_options
def sync(src: str, dst: str, delete: bool, select: tree.Filter, dry_run: bool, quiet: bool) -> None:
    """Copy the files of SRC that DST lacks, or holds with other bytes.

    The contents of SRC go straight into DST, with or without a slash after either. After an
    interruption, run it again.
    """
    from tffs.core.sync import dry_run_result, plan_sync, run_sync  # No other command needs it.

    core = open_core()
    source, target = core.locate(src), core.locate(dst)
    plan = plan_sync(core.tasks, core.snapshots, source, target, select, delete=delete)
    result = dry_run_result(plan)
    if not dry_run:
        with progress_bar(lambda: result.bytes_copied, quiet=quiet) as progress:
            result = run_sync(core.tasks, core.copier, plan, progress)
    if dry_run or not quiet:
        for place, pair in plan.pairs.items():
            print_action("copy", pair.source.location.path, place.path, dry_run=dry_run)
        for path in result.deleted:
            print_action("delete", path, dry_run=dry_run)
