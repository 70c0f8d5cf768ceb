"""A report as a picture: one line of dots per row, at each contender's time over the floor."""

import math
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from validation.bench.report import Report


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(8, 2 + 0.26 * len(report.rows)), layout="constrained")
    axes = figure.subplots()
    positions = range(len(report.rows))
    # Shapes as well as colours, and only our own filled, so that it reads in grey too.
    for name, marker in zip(report.contenders, cycle("osD^vPX<>h")):
        ratios = [row.floor_ratio(name) or math.nan for row in report.rows]
        axes.plot(ratios, positions, marker, label=name, fillstyle="full" if name in report.ours else "none")
    axes.axvline(1, color="black", linewidth=1)

    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("time / floor (left is faster)")
    axes.set_yticks(positions, [f"{row.heads}  {row.batch}" for row in report.rows])
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.set_title(f"{report.grid} on {report.card}")
    figure.legend(loc="outside lower center", ncols=min(len(report.contenders), 5), frameon=False)
    figure.savefig(path, dpi=130)
