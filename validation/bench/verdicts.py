"""Whether a report meets its targets."""

from collections.abc import Iterator
from typing import NamedTuple

from validation.bench.report import FLOOR, Report, Row, Target, Timing, summarize
from validation.bench.shapes import Batch


class Verdict(NamedTuple):
    target: str
    worst: str
    row: str
    # met, missed, or incomplete: no row missed it, but a cell that it needs was not timed, or there is none.
    status: str


def verdicts(report: Report) -> Iterator[Verdict]:
    """For the contenders that took part. A rival that did not is left out of the target's wording."""
    for target in report.targets:
        if target.contender in report.contenders:
            if target.mean_speedup is not None:
                yield _judge_mean(report, target, target.mean_speedup)
            yield (_judge_share if target.rivals == [FLOOR] else _judge_speed)(report, target)
            if target.memory_share is not None:
                yield _judge_memory(report, target, target.memory_share)
    for name, limit in report.host_limits_us.items():
        if name in report.contenders:
            yield _judge_host_time(report, name, limit)


def _scope(report: Report, target: Target) -> tuple[list[str], list[Row], str]:
    """The rivals that took part, the rows in range, and both in words."""
    rivals = [name for name in target.rivals if name in report.contenders]
    first, last = target.first_batch, target.last_batch
    rows = [row for row in report.rows if first <= (size := len(Batch.parse(row.batch).lengths)) <= (last or size)]
    batches = f"from batch {first}" if last is None else f"at batch {first}" + (f" to {last}" if last > first else "")
    return rivals, rows, f"{', '.join(rivals or target.rivals)} {batches}"


def _judge_speed(report: Report, target: Target) -> Verdict:
    rivals, rows, scope = _scope(report, target)
    wording = f"{target.contender} at least {target.speedup:.2f}x {scope}"

    speedups = [(speedup, row) for row in rows if (speedup := row.speedup(target.contender, rivals))]
    if not speedups:
        return Verdict(wording, "-", "-", "incomplete")
    worst, row = min(speedups, key=lambda pair: pair[0])
    status = _status(worst >= target.speedup, report, rows, [target.contender, *rivals])
    return Verdict(wording, f"{worst:.3f}x", f"{row.heads} {row.batch}", status)


def _judge_mean(report: Report, target: Target, least: float) -> Verdict:
    rivals, rows, scope = _scope(report, target)
    wording = f"{target.contender} in the geometric mean at least {least:.2f}x {scope}"

    if (summary := summarize([row.speedup(target.contender, rivals) for row in rows])) is None:
        return Verdict(wording, "-", "-", "incomplete")
    # Unlike a worst row, a mean can still rise with the rows that are missing.
    is_whole = summary.rows == len(rows) and len(report.rows) >= report.planned_rows
    status = _status(summary.geometric_mean >= least or not is_whole, report, rows, [target.contender, *rivals])
    return Verdict(wording, f"{summary.geometric_mean:.3f}x", f"{summary.rows} rows", status)


def _judge_share(report: Report, target: Target) -> Verdict:
    _, rows, scope = _scope(report, target)
    wording = f"{target.contender} at least {target.speedup:.0%} of the speed of the {scope}"

    shares = [(1 / ratio, row) for row in rows if (ratio := row.floor_ratio(target.contender))]
    if not shares:
        return Verdict(wording, "-", "-", "incomplete")
    worst, row = min(shares, key=lambda pair: pair[0])
    status = _status(worst >= target.speedup, report, rows, [target.contender])
    return Verdict(wording, f"{worst:.1%}", f"{row.heads} {row.batch}", status)


def _judge_memory(report: Report, target: Target, limit: float) -> Verdict:
    rivals, rows, scope = _scope(report, target)
    wording = f"{target.contender} under {limit:.0%} of the extra memory of {scope}"

    shares = [(share, row) for row in rows if (share := row.memory_share(target.contender, rivals)) is not None]
    if not shares:
        return Verdict(wording, "-", "-", "incomplete")
    worst, row = max(shares, key=lambda pair: pair[0])
    status = _status(worst < limit, report, rows, [target.contender, *rivals])
    return Verdict(wording, f"{worst:.1%}", f"{row.heads} {row.batch}", status)


def _judge_host_time(report: Report, name: str, limit: float) -> Verdict:
    wording = f"{name} at most {limit:g} us of host time"
    times = [(cell.host_us, row) for row in report.rows if isinstance(cell := row.cells[name], Timing)]
    if not times:
        return Verdict(wording, "-", "-", "incomplete")
    worst, row = max(times, key=lambda pair: pair[0])
    status = _status(worst <= limit, report, report.rows, [name])
    return Verdict(wording, f"{worst:.1f} us", f"{row.heads} {row.batch}", status)


def _status(reached: bool, report: Report, rows: list[Row], contenders: list[str]) -> str:
    if not reached:
        return "missed"
    all_timed = all(isinstance(row.cells[name], Timing) for row in rows for name in contenders)
    return "met" if all_timed and len(report.rows) >= report.planned_rows else "incomplete"
