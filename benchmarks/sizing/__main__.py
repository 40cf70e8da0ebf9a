"""Replays traces at many cache and block sizes, and plots hit ratio and bytes fetched."""

import argparse
import sys
from pathlib import Path
from typing import Any

from benchmarks.sizing import traces
from benchmarks.sizing.policies import POLICIES, Outcome, replay
from benchmarks.sizing.traces import KIB, MIB
from tffs.core import parse_size

# By block size, then by cache size, then by policy.
Results = dict[int, dict[int, dict[str, Outcome]]]

_STYLES = [
    {"color": "#1668c4", "linewidth": 2.5, "marker": "o", "zorder": 2},
    {"color": "#d9730d", "linestyle": "--"},
    {"color": "#98a2ad", "linestyle": ":"},
    {"color": "#222222", "linewidth": 1},
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sizing", description=__doc__)
    add = parser.add_argument
    add("traces", nargs="*", help=f"trace files, or any of {', '.join(traces.GENERATORS)} (all)")
    add("--cache-sizes", type=_sizes, default="16MiB,32MiB,64MiB,128MiB,256MiB,512MiB,1GiB,2GiB")
    add("--block-sizes", type=_sizes, default="64KiB,256KiB,1MiB")
    add("--process", type=int, help="whose reads to replay (default: the busiest process's)")
    add("--output", type=Path, default=Path(__file__).parents[1] / "results", metavar="DIRECTORY")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    for name in arguments.traces or traces.GENERATORS:
        try:
            generate = traces.GENERATORS.get(name)
            reads = generate() if generate else traces.load(Path(name), arguments.process)
        except (OSError, ValueError) as error:
            sys.exit(f"error: {error}")
        results = {
            block_size: {size: replay(reads, size, block_size) for size in arguments.cache_sizes}
            for block_size in arguments.block_sizes
        }
        plot_file = arguments.output / f"sizing-{Path(name).stem}.png"
        _plot(name, results, plot_file)
        print(f"{name}: {len(reads):,} reads\n{_table(results)}\nPlot: {plot_file}\n")


def _sizes(text: str) -> list[int]:
    sizes = sorted(parse_size(size, "A size") for size in text.split(","))
    if not sizes[0]:
        raise ValueError(text)
    return sizes


def _table(results: Results) -> str:
    lines = [f"{'block':>9}{'cache':>11}" + "".join(f"{name:>24}" for name in POLICIES)]
    for block_size, by_size in results.items():
        for size, outcomes in by_size.items():
            cells = (
                f"{ratio:.1%} {fetched / MIB:>8,.0f} MiB" for ratio, fetched in outcomes.values()
            )
            sizes = f"{block_size / KIB:>5g} KiB{size / MIB:>7g} MiB"
            lines.append(sizes + "".join(f"{cell:>24}" for cell in cells))
    return "\n".join(lines)


def _plot(title: str, results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(0.8 + 3.8 * len(results), 6.5), 6), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    grid: Any = figure.subplots(2, len(results), sharex=True, sharey="row", squeeze=False)
    for (hits, traffic), (block_size, by_size) in zip(grid.T, results.items(), strict=True):
        sizes = [size / MIB for size in by_size]
        for policy, style in zip(POLICIES, _STYLES, strict=True):
            outcomes = [outcome[policy] for outcome in by_size.values()]
            hits.plot(sizes, [100 * each.hit_ratio for each in outcomes], label=policy, **style)
            traffic.plot(sizes, [each.bytes_fetched / MIB for each in outcomes], **style)
        hits.set_title(f"{block_size / KIB:g} KiB blocks", fontsize=10)
        traffic.set_xscale("log")
        traffic.set_xticks(sizes, [f"{size:g}" for size in sizes])
        traffic.minorticks_off()
        traffic.set_xlabel("cache size, MiB")
    for axes, label in zip(grid[:, 0], ("hit ratio, %", "fetched, MiB"), strict=True):
        axes.set_ylabel(label)
        axes.set_ylim(bottom=-0.02 * axes.get_ylim()[1])
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    main()
