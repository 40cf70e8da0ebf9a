"""Results as a chart: a panel for each link, with tffs beside the fastest peer in each row."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.runner import RowResult
from benchmarks.units import format_seconds

_OUR_COLOR, _PEER_COLOR = "#1668c4", "#b4bcc6"

_TITLES = {"tail": "An ordinary day on S3 (the tail link)", "rough": "A bad day (the rough link)"}

Pair = list[tuple[str, float]]
"""The name and median time of tffs, and then of the fastest peer."""


def write_chart(results: Sequence[RowResult], path: Path) -> None:
    from matplotlib.figure import Figure

    panels: dict[str, dict[str, Pair]] = {}
    for result in results:
        if pair := _pair(result):
            panels.setdefault(result.link or "local", {})[result.name] = pair
    if not panels:
        return
    height = 1 + 0.75 * max(map(len, panels.values()))
    figure = Figure(figsize=(5 * len(panels), height), layout="constrained")
    figure.suptitle("tffs and the fastest other client: median time, shorter is better")
    for index, (link, pairs) in enumerate(panels.items(), start=1):
        _draw_panel(figure.add_subplot(1, len(panels), index), link, pairs)
    figure.savefig(path, dpi=130)


def _pair(result: RowResult) -> Pair:
    """The peers are those of the row's targets, since other contenders may do other work."""
    times = {
        name: median(sample.seconds for sample in samples) / result.row.operations
        for name, samples in result.samples.items()
    }
    peers = [
        name
        for target in result.row.targets_on(result.link)
        if target.subject == "tffs"
        for name in getattr(target, "peers", ())
        if name in times and not name.startswith(("tffs", "floor"))
    ]
    if "tffs" not in times or not peers:
        return []
    return [(name, times[name]) for name in ("tffs", min(peers, key=times.__getitem__))]


def _draw_panel(axes: Any, link: str, pairs: dict[str, Pair]) -> None:
    """Each row has its own scale, on which the slower bar fills the width."""
    for line, pair in enumerate(pairs.values()):
        longest = max(seconds for _, seconds in pair)
        widths = [seconds / longest for _, seconds in pair]
        bars = axes.barh([line - 0.19, line + 0.19], widths, 0.36, color=[_OUR_COLOR, _PEER_COLOR])
        labels = [f"{name} {format_seconds(seconds)}" for name, seconds in pair]
        axes.bar_label(bars, labels, padding=4)
    axes.set_title(_TITLES.get(link, f"The {link} link"), loc="left", fontweight="bold")
    axes.set(xlim=(0, 1.8), xticks=[], yticks=range(len(pairs)), yticklabels=list(pairs))
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
