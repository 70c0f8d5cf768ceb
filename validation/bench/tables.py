"""A report as text."""

from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from validation.bench.report import Report, Row, Timing, Untimed, summarize
from validation.bench.verdicts import verdicts

_LONGEST_REASON = 500


def print_report(report: Report, console: Console) -> None:
    console.print(f"{report.grid} on {report.card}, {report.started}", style="bold")
    console.print(", ".join(f"{name} {version}" for name, version in report.versions.items()))
    console.print(
        f"Ceilings measured in this run: {report.ceilings.bytes_per_second / 1e12:.2f} TB/s, "
        f"{report.ceilings.flops_per_second / 1e12:.0f} TFLOP/s"
    )
    if len(report.rows) < report.planned_rows:
        console.print(f"The run ended early: {len(report.rows)} of {report.planned_rows} rows", style="bold red")
    for table in (_errors(report),) if report.is_about_accuracy else (_costs(report), _times(report), _summary(report)):
        console.print(table)
    if not report.peers:
        console.print(_shares(report))
    for line in _problems(report):
        console.print(line, style="red", soft_wrap=True)


def print_targets(reports: Sequence[Report], console: Console) -> None:
    table = _table("Targets, on the worst row unless they name a mean", "grid", "target", "figure", "at", "verdict")
    for report in reports:
        for verdict in verdicts(report):
            table.add_row(report.grid, *verdict, style="red" if verdict.status == "missed" else None)
    if table.rows:
        console.print(table)


def progress_line(row: Row) -> str:
    return f"{row.heads} {row.batch}: " + ", ".join(f"{name} {_cell(row, name, _time)}" for name in row.cells)


def _times(report: Report) -> Table:
    table = _table("Time in us. Above 1 against the best peer is faster", "H/HV", "batch")
    for header in (*report.contenders, "floor"):
        table.add_column(_stacked(header), justify="right")
    for name in report.ours:
        table.add_column(f"{_stacked(name)}\nvs best", justify="right")
        table.add_column(f"{_stacked(name)}\n/ floor", justify="right")
    for row in report.rows:
        ratios = (ratio for name in report.ours for ratio in (row.speedup(name, report.peers), row.floor_ratio(name)))
        times = (_cell(row, name, _time) for name in report.contenders)
        table.add_row(row.heads, row.batch, *times, f"{row.floor_us:.1f}", *map(_ratio, ratios))
    return table


def _shares(report: Report) -> Table:
    table = _table("Share of the ceiling that sets the floor", "H/HV", "batch")
    for name in report.ours:
        table.add_column(_stacked(name), justify="right")
    for row in report.rows:
        ratios = map(row.floor_ratio, report.ours)
        table.add_row(row.heads, row.batch, *("-" if ratio is None else f"{1 / ratio:.1%}" for ratio in ratios))
    return table


def _costs(report: Report) -> Table:
    table = _table("Peak scratch memory in MiB, and host time of an eager call in us", "H/HV", "batch")
    columns: dict[str, Callable[[Timing], str]] = {
        "MiB": lambda timing: f"{timing.scratch_bytes / 2**20:.1f}",
        "host": lambda timing: f"{timing.host_us:.0f}",
    }
    for unit in columns:
        for name in report.contenders:
            table.add_column(f"{_stacked(name)}\n{unit}", justify="right")
    for row in report.rows:
        cells = (_cell(row, name, show) for show in columns.values() for name in report.contenders)
        table.add_row(row.heads, row.batch, *cells)
    return table


def _errors(report: Report) -> Table:
    table = _table("Error of the worst head: output / final state", "H/HV", "batch", *map(_stacked, report.contenders))
    for row in report.rows:
        table.add_row(row.heads, row.batch, *(_cell(row, name, error_pair) for name in report.contenders))
    return table


def error_pair(timing: Timing) -> str:
    return f"{timing.out_error:.2%} / {timing.state_error:.2%}"


def _summary(report: Report) -> Table:
    table = _table("Over the rows where both sides were timed", "ratio")
    for header in ("geometric mean", "lowest", "highest", "rows"):
        table.add_column(header, justify="right")

    rivals = {peer: [peer] for peer in report.peers} | {"the best peer": report.peers}
    ratios = {
        f"speed of {name} over {label}": [row.speedup(name, peers) for row in report.rows]
        for name in report.ours
        for label, peers in rivals.items()
    }
    for name in report.contenders:
        ratios[f"time of {name} over the floor"] = [row.floor_ratio(name) for row in report.rows]
    for label, values in ratios.items():
        if summary := summarize(values):
            figures = (summary.geometric_mean, summary.lowest, summary.highest)
            table.add_row(label, *map(_ratio, figures), str(summary.rows))
    return table


def _problems(report: Report) -> list[str]:
    places: dict[tuple[str, Untimed], list[str]] = {}
    for row in report.rows:
        for name, cell in row.cells.items():
            if isinstance(cell, Untimed):
                places.setdefault((name, cell), []).append(f"{row.heads} {row.batch}")
    return [
        f"{name} {cell.status} at {rows[0]}{f' and {len(rows) - 1} more' if rows[1:] else ''}: {_shorten(cell.reason)}"
        for (name, cell), rows in places.items()
    ]


def _shorten(reason: str) -> str:
    """Compilers can print pages. The JSON file has the whole text."""
    half = _LONGEST_REASON // 2
    return reason if len(reason) <= _LONGEST_REASON else f"{reason[:half]} [...] {reason[-half:]}"


def _table(title: str, *labels: str) -> Table:
    return Table(*labels, title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _stacked(name: str) -> str:
    return name.replace("-", "\n")


def _cell(row: Row, contender: str, show: Callable[[Timing], str]) -> str:
    cell = row.cells[contender]
    return show(cell) if isinstance(cell, Timing) else cell.status


def _time(timing: Timing) -> str:
    return f"{timing.time_us:.{2 if timing.time_us < 10 else 1}f}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}"
