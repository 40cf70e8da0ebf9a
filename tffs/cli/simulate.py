"""`cache simulate`."""

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from tffs.cli.operands import byte_size, open_core
from tffs.cli.output import (
    complain,
    counted,
    format_size,
    json_option,
    print_json,
    print_lines,
    print_table,
    shown,
)
from tffs.core import UNSET

if TYPE_CHECKING:
    from tffs.cache.simulator import Outcome

Results = dict[int, dict[str, "Outcome"]]
"""By the cache's size, and then by policy."""

# The default sizes are powers of two, up to the first that holds all the data.
_DEFAULT_SIZES = 7


@click.command()
@click.argument("trace")
@click.option(
    "--size",
    "sizes",
    type=byte_size,
    multiple=True,
    metavar="SIZE",
    help="A size to try; may be repeated. Default: seven, up to one that holds everything.",
)
@click.option(
    "--block-size", type=byte_size, metavar="SIZE", help="Default: TFFS_BLOCK_SIZE, or 256KiB."
)
@click.option("--process", type=int, metavar="PID", help="Replay only this process's reads.")
@json_option
def simulate(
    trace: str, sizes: Sequence[int], block_size: int | None, process: int | None, as_json: bool
) -> None:
    """Show what a job would fetch with caches of many sizes.

    TRACE is a local file that the job recorded with TFFS_TRACE_FILE. All its processes share one
    cache, as they share a disk tier. To size one's memory, pass --process; but memory keeps no
    tensor load or copy. If matplotlib is installed, a plot is written to TRACE.png.
    """
    from tffs.cache import simulator, traces  # Only this command needs them.

    core = open_core(block_size=UNSET if block_size is None else block_size, trace_file=None)
    recorded = traces.load_trace(trace)
    processes = sorted({read.process for read in recorded})
    reads = [read for read in recorded if process in (None, read.process)]
    if not (accesses := simulator.accesses_of(reads, core.budget.block_size)):
        others = f" by that process, only by {str(processes)[1:-1]}" if processes else ""
        raise ValueError(f"{trace} has no reads of remote files{others}")
    data = sum({access.key: access.size for access in accesses}.values())
    largest = 1 << max((data - 1).bit_length(), _DEFAULT_SIZES)
    results = {
        size: {policy: simulator.replay(accesses, size, policy) for policy in simulator.POLICIES}
        for size in sorted(sizes or (largest >> step for step in range(_DEFAULT_SIZES)))
    }
    if as_json:
        print_json(
            [
                {"size": size, "policy": policy, **outcome._asdict()}
                for size, outcomes in results.items()
                for policy, outcome in outcomes.items()
            ]
        )
        return
    print_lines([f"{counted(len(reads), 'read')} of {format_size(data)} of data"])
    _print_results(results, list(simulator.POLICIES))
    if importlib.util.find_spec("matplotlib"):
        _plot(results, list(simulator.POLICIES), f"{trace}.png")


def _print_results(results: Results, policies: list[str]) -> None:
    rows = [["Size", *(title for name in policies for title in (f"{name} hits", "fetched"))]]
    for size, outcomes in results.items():
        cells = ((f"{hits:.1%}", format_size(fetched)) for hits, fetched in outcomes.values())
        rows.append([format_size(size), *(cell for pair in cells for cell in pair)])
    print_table(rows, ">" * len(rows[0]))


def _plot(results: Results, policies: list[str], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    hits, fetched = figure.subplots(2, sharex=True)
    sizes = list(map(format_size, results))
    for policy in policies:
        outcomes = [by_policy[policy] for by_policy in results.values()]
        hits.plot(sizes, [100 * each.hit_ratio for each in outcomes], "o-", label=policy)
        fetched.plot(sizes, [each.bytes_fetched / 2**20 for each in outcomes], "o-")
    hits.set(ylabel="hits, %")
    hits.legend()
    fetched.set(xlabel="cache size", ylabel="fetched, MiB", ylim=(0, None))
    try:
        figure.savefig(path)
    except OSError as error:  # The table is the result, and a trace may lie in a read-only folder.
        complain(f"warning: no plot was written to {path}: {error.strerror}")
    else:
        print_lines([f"Plot: {shown(path)}"])
