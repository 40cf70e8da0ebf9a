"""`steps` and `gc`, for the directory of a CheckpointManager."""

import math
import time
from typing import TYPE_CHECKING

import click

from tffs.cli.filters import dry_run_option, print_action
from tffs.cli.operands import open_core, store_options
from tffs.cli.output import (
    counted,
    format_size,
    json_option,
    print_json,
    print_lines,
    print_table,
    shown,
)

if TYPE_CHECKING:
    from tffs.checkpoints.manager.inventory import Inventory


@click.command()
@click.argument("run")
@json_option
@store_options
def steps(run: str, as_json: bool) -> None:
    """List a run's steps, with their sizes, times and metrics."""
    found = list(_inventory(run).steps())
    if as_json:
        listed = [each._asdict() for each in found]
        for each in listed:  # JSON has no NaN or infinity.
            values = each["metrics"].items()
            each["metrics"] = {k: v if math.isfinite(v) else repr(v) for k, v in values}
        print_json(listed)
        return
    rows = [("STEP", "SIZE", "SAVED", "METRICS")]
    for step, size, mtime_ns, metrics, problem in found:
        saved = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(mtime_ns // 10**9))
        text = " ".join(f"{name}={value:.6g}" for name, value in metrics.items())
        rows.append((str(step), format_size(size), saved, shown(problem or text)))
    print_table(rows, ">><<")


@click.command()
@click.argument("run")
@click.option(
    "--older-than",
    type=click.FloatRange(0, 1e6),
    default=24,
    show_default=True,
    metavar="HOURS",
    help="A save that has written anything within this time may be running, and is left alone.",
)
@dry_run_option
@store_options
def gc(run: str, older_than: float, dry_run: bool) -> None:
    """Remove what a CheckpointManager's killed saves left, unfinished uploads included."""
    idle_since_ns = time.time_ns() - int(older_than * 3600e9)
    inventory = _inventory(run)
    dead, recent = inventory.leftovers(idle_since_ns)
    if not dry_run:
        inventory.remove(dead)
    for each in dead:
        print_action("abort" if each.upload_id else "delete", each.location.path, dry_run=dry_run)
    size = format_size(sum(each.size for each in dead))
    print_lines([f"{'Would free' if dry_run else 'Freed'} {size}"])
    if recent:
        left = counted(len(recent), "file")
        print_lines([f"Left {left} of saves that may still be running. See --older-than"])
    if inventory.other_uploads:
        left = counted(inventory.other_uploads, "unfinished upload")
        print_lines([f"Left {left} of other files. A lifecycle rule can remove those"])
    print_lines(
        f"Left {shown(folder.path)}, of a save_checkpoint. Remove it with `tffs rm -r`, unless "
        "that save is running or a copy of its index uses it"
        for folder in inventory.unused_folders()
    )


def _inventory(run: str) -> "Inventory":
    from tffs.checkpoints.manager.inventory import Inventory  # Other commands need no NumPy.

    core = open_core()
    return Inventory(core, core.locate(run))
