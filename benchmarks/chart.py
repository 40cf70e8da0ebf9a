"""Results as a chart: a panel per row, and a bar per contender that is not an `@` variant."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.runner import RowResult
from benchmarks.samples import summarize
from benchmarks.units import format_seconds

_COLORS = {"tffs": "#1668c4", "floor": "#dde1e6"}
_PEER_COLOR = "#98a2ad"


def write_chart(results: Sequence[RowResult], path: Path) -> None:
    from matplotlib.figure import Figure

    results = [result for result in results if result.samples]
    if not results:
        return
    links = {result.link for result in results}
    columns = min(max(len(links), 2), len(results))  # With several links, a line is one row.
    lines = math.ceil(len(results) / columns)
    panel_height = 0.8 + 0.25 * max(len(result.samples) for result in results)
    figure = Figure(
        figsize=(min(6.5 * columns, 17), 0.5 + panel_height * lines), layout="constrained"
    )
    figure.suptitle("Median time and range; shorter is better", fontsize=11)
    for index, result in enumerate(results, start=1):
        _draw_panel(figure.add_subplot(lines, columns, index), result)
    figure.savefig(path, dpi=130)


def _draw_panel(axes: Any, result: RowResult) -> None:
    times = {
        name: summary
        for name, samples in result.samples.items()
        if "@" not in name and (summary := summarize(samples, "seconds"))
    }
    for name in sorted(times, key=lambda name: -times[name].median):
        time = times[name]
        bar = axes.barh(
            name,
            time.median,
            xerr=[[time.median - time.low], [time.high - time.median]],
            color=_COLORS.get(name.partition("-")[0], _PEER_COLOR),
            error_kw={"linewidth": 0.8},
        )
        label = format_seconds(time.median / result.row.operations)
        axes.bar_label(bar, [label], padding=4, fontsize=9)
    axes.set_title(
        f"{result.name}, {result.link or 'local'}", loc="left", fontsize=10, fontweight="bold"
    )
    axes.set_xlim(0, 1.3 * max(time.high for time in times.values()))
    axes.set_xticks([])
    axes.tick_params(left=False, labelsize=9)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
