"""Reports as the Markdown tables of the documentation."""

from collections.abc import Iterable, Iterator, Sequence

from validation.bench.report import Report, Row, Timing, summarize
from validation.bench.tables import error_pair
from validation.bench.verdicts import verdicts

PEER_NAMES = {"fla": "FLA", "flashqla": "FlashQLA", "flashinfer": "FlashInfer", "flashkda": "FlashKDA", "vllm": "vLLM"}


def tables(reports: Sequence[Report]) -> str:
    """The ratios and targets of all the reports, and then the rows of each."""
    timed = [report for report in reports if not report.is_about_accuracy]
    headers = ("grid", "contender", "against", "geometric mean", "worst row", "rows")
    sections = [_table("Speed", headers, 3, (line for report in timed for line in _ratios(report)))]
    judged = ((f"`{report.grid}`", *verdict) for report in timed for verdict in verdicts(report))
    sections.append(_table("Targets", ("grid", "target", "figure", "at", "verdict"), 5, judged))
    sections += (_errors(report) if report.is_about_accuracy else _times(report) for report in reports)
    return "\n".join(filter(None, sections))


def _ratios(report: Report) -> Iterator[tuple[str, ...]]:
    rivals = {_name(peer): [peer] for peer in report.peers}
    if len(rivals) > 1:
        rivals["the best peer"] = report.peers
    for name in report.ours:
        backend, _, variant = name.partition("-")
        against = {_name(backend): [backend]} if variant and backend in report.ours else rivals
        for label, others in against.items():
            if summary := summarize([row.speedup(name, others) for row in report.rows]):
                figures = (_ratio(summary.geometric_mean), _ratio(summary.lowest))
                yield f"`{report.grid}`", _name(name), label, *figures, f"{summary.rows} of {report.planned_rows}"


def _times(report: Report) -> str:
    compared = report.ours[:1] if report.peers else []
    headers = ("H/HV", "batch", *map(_name, report.contenders), "floor", *(f"{_name(x)} speed-up" for x in compared))

    def line(row: Row) -> tuple[str, ...]:
        cells = (row.cells[name] for name in report.contenders)
        times = (_three_digits(cell.time_us) if isinstance(cell, Timing) else cell.status for cell in cells)
        ratios = (_ratio(row.speedup(name, report.peers)) for name in compared)
        return row.heads, row.batch, *times, _three_digits(row.floor_us), *ratios

    return _table(f"`{report.grid}`", headers, 2, map(line, report.rows), _setting(report))


def _errors(report: Report) -> str:
    def line(row: Row) -> tuple[str, ...]:
        cells = (row.cells[name] for name in report.contenders)
        errors = (error_pair(cell) if isinstance(cell, Timing) else cell.status for cell in cells)
        return row.heads, row.batch, *errors

    headers = ("H/HV", "batch", *map(_name, report.contenders))
    return _table(f"`{report.grid}`", headers, 2, map(line, report.rows), _setting(report))


def _setting(report: Report) -> str:
    return f"{report.card}; " + ", ".join(f"{name} {version}" for name, version in report.versions.items()) + "."


def _table(title: str, headers: Sequence[str], labels: int, lines: Iterable[Sequence[str]], note: str = "") -> str:
    """The first `labels` columns are text, and the others figures. Empty without lines."""
    if not (body := [f"| {' | '.join(line)} |" for line in lines]):
        return ""
    rule = "|" + "---|" * labels + "--:|" * (len(headers) - labels)
    return "\n".join([f"### {title}", "", *([note, ""] if note else []), f"| {' | '.join(headers)} |", rule, *body, ""])


def _name(contender: str) -> str:
    return PEER_NAMES.get(contender, f"`{contender}`")


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _three_digits(value: float) -> str:
    return f"{value:.{(value < 10) + (value < 100)}f}"
