"""The README's two figures: the speed and the accuracy of `cuda` prefill beside the peers."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from validation.bench.markdown import PEER_NAMES
from validation.bench.report import Cell, Report, Timing, summarize
from validation.bench.shapes import Batch

_OURS = "cuda"
_RULES = {"gdn": "GDN", "kda": "KDA"}
_BLUES = ("#9ecae1", "#4292c6", "#08519c")
_COLOURS = {_OURS: "#08519c", "fla": "#bdbdbd", "flashqla": "#fdbe85", "flashinfer": "#e6772e", "flashkda": "#74a874"}
# Text stays text, and the file has no date or random names, so that equal results give equal files.
_STYLE: dict[Any, object] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "pla",
    "font.size": 9,
    "axes.titlesize": 10,
    "legend.frameon": False,
}


def draw_figures(reports: Sequence[Report], folder: Path) -> Iterator[Path]:
    """Those for which there are reports with `cuda` and a peer."""
    by_grid = {report.grid: report for report in reports if _OURS in report.ours and report.peers and report.rows}
    for name, grids, panel in (("speed", "prefill", _speed), ("accuracy", "accuracy", _accuracy)):
        panels = {title: report for rule, title in _RULES.items() if (report := by_grid.get(f"{rule}_{grids}"))}
        if panels:
            path = folder / f"{name}.svg"
            _draw(panels, panel, path)
            yield path


def _draw(panels: Mapping[str, Report], panel: Callable[[Axes, str, Report], None], path: Path) -> None:
    with rc_context(_STYLE):
        figure = Figure(figsize=(4.8 * len(panels), 3.3), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, report) in zip(row, panels.items(), strict=True):
            panel(axes, title, report)
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", alpha=0.25)
            axes.set_axisbelow(True)
            axes.label_outer()
        row[0].set_ylim(0, 1.15 * row[0].get_ylim()[1])  # room for the legend
        figure.savefig(path, metadata={"Date": None})


def _speed(axes: Axes, title: str, report: Report) -> None:
    speedups = {(row.heads, row.batch): row.speedup(_OURS, report.peers) for row in report.rows}
    heads, batches = (list(dict.fromkeys(axis)) for axis in zip(*speedups, strict=True))
    for index, shape in enumerate(heads):
        heights = [speedups.get((shape, batch)) or math.nan for batch in batches]
        _bars(axes, index, len(heads), heights, f"{shape} heads", _BLUES[index % len(_BLUES)])
    axes.axhline(1, color="black", linewidth=0.8)
    if summary := summarize(list(speedups.values())):
        axes.axhline(summary.geometric_mean, color="black", linewidth=0.8, linestyle="--")
        title += f" prefill: {summary.geometric_mean:.2f}x (geometric mean, dashed)"

    peers = [name for name in report.peers if any(isinstance(row.cells[name], Timing) for row in report.rows)]
    against = ", ".join(PEER_NAMES.get(name, name) for name in peers) or "no peer"
    if gaps := sum(any(not isinstance(row.cells[name], Timing) for name in (_OURS, *peers)) for row in report.rows):
        against += f"; {gaps} of {len(report.rows)} rows incomplete"
    axes.set_title(f"{title}\nagainst {against}", loc="left")
    axes.set_xticks(range(len(batches)), batches, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_ylabel(f"speed over the best peer\n{report.card}")
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.legend(ncols=len(heads), loc="upper left", handlelength=1, columnspacing=1)


def _accuracy(axes: Axes, title: str, report: Report) -> None:
    names = [_OURS, *report.peers]
    for index, name in enumerate(names):
        heights = [error for row in report.rows for error in _errors(row.cells[name])]
        label = "PLA" if name == _OURS else PEER_NAMES.get(name, name)
        _bars(axes, index, len(names), heights, label, _COLOURS.get(name), figures=True)
    keys = ("near-collinear" if Batch.parse(row.batch).collinear_keys else "ordinary" for row in report.rows)
    ticks = [f"{result}\n{kind} keys" for kind in keys for result in ("output", "final state")]
    axes.set_xticks(range(len(ticks)), ticks, fontsize=7.5)
    axes.set_title(f"{title} prefill: error against float64 (lower is better)", loc="left")
    axes.set_ylabel("RMS error of the worst head")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.legend(ncols=len(names), loc="upper left", handlelength=1, columnspacing=1)


def _errors(cell: Cell) -> tuple[float, float]:
    return (100 * cell.out_error, 100 * cell.state_error) if isinstance(cell, Timing) else (math.nan, math.nan)


def _bars(
    axes: Axes, index: int, count: int, heights: Sequence[float], label: str, colour: str | None, figures: bool = False
) -> None:
    """One of `count` series side by side."""
    width = 0.84 / count
    places = [group + (index - (count - 1) / 2) * width for group in range(len(heights))]
    bars = axes.bar(places, heights, width, label=label, color=colour)
    if figures:
        axes.bar_label(bars, fmt="%.2f", fontsize=6.5, padding=1)
