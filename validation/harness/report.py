"""The results of a run, as a table and as JSON."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Literal

from rich import box
from rich.console import Console
from rich.table import Table

from validation.harness.runner import Result, Status

JSON_VERSION = 1

# With more cases than this, the table has a row for each group instead.
_MAX_CASE_ROWS = 25
_MAX_MESSAGES = 3
_MAX_NAMES = 6

_STYLES: dict[Status, str] = {
    "passed": "green",
    "failed": "bold red",
    "error": "bold red",
    "declined": "yellow",
    "not_checked": "dim",
}


@dataclass
class Report:
    setting: dict[str, str | None]
    left_out: list[str]  # what the run does not cover, besides single cases
    results: list[Result] = field(default_factory=list)
    finished: bool = False
    _encoded: list[str] = field(default_factory=list, init=False, repr=False)

    @property
    def verdict(self) -> Literal["passed", "failed", "incomplete"]:
        statuses = {result.status for result in self.results}
        if "failed" in statuses:
            return "failed"
        return "passed" if self.finished and "passed" in statuses and "error" not in statuses else "incomplete"

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1, "incomplete": 2}[self.verdict]

    def to_json(self) -> str:
        # The file is rewritten after each of thousands of results, so each is encoded only once.
        self._encoded += map(_encode, self.results[len(self._encoded) :])
        header = {"format_version": JSON_VERSION, "verdict": self.verdict, "finished": self.finished}
        opening = json.dumps({**header, **self.setting, "left_out": self.left_out}, indent=1).removesuffix("\n}")
        return opening + ',\n "results": [\n  ' + ",\n  ".join(self._encoded) + "\n ]\n}\n"

    def show(self, console: Console) -> None:
        def line(text: str, style: str | None = None) -> None:
            console.print(text, style=style, markup=False, highlight=False, soft_wrap=True)

        for kernel in dict.fromkeys(result.kernel for result in self.results):
            console.print(_table(kernel, [result for result in self.results if result.kernel == kernel]))
        for reason in self.left_out:
            line(f"Not checked: {reason}")
        for (status, target, reason), cases in self._omissions().items():
            names = ", ".join(cases) if len(cases) <= _MAX_NAMES else f"{len(cases)} cases"
            line(f"{_label(status).capitalize()} ({target}): {names}: {reason}")
        for result in self.results:
            if result.status in ("failed", "error"):
                line(f"{result.status.upper()} {result.kernel} {result.case} ({result.target})", "bold red")
                for message in result.messages[:_MAX_MESSAGES]:
                    line(f"  {message}")
                if len(result.messages) > _MAX_MESSAGES:
                    line(f"  and {len(result.messages) - _MAX_MESSAGES} more, which --json lists")
        counts = ", ".join(f"{count} {_label(status)}" for status, count in _count(self.results).items())
        line(f"{self.verdict.upper()}: {counts or 'nothing was run'}", "bold red" if self.exit_code else "bold green")

    def _omissions(self) -> dict[tuple[Status, str, str], list[str]]:
        cases: dict[tuple[Status, str, str], list[str]] = defaultdict(list)
        for result in self.results:
            if result.status in ("declined", "not_checked"):
                cases[result.status, result.target, result.messages[0]].append(f"{result.kernel} {result.case}")
        return cases


def _encode(result: Result) -> str:
    errors = {name: x if math.isfinite(x) else None for name, x in result.errors.items()}  # JSON has no infinity
    return json.dumps(asdict(result) | {"errors": errors})


def _table(kernel: str, results: list[Result]) -> Table:
    by_case = len({result.case for result in results}) <= _MAX_CASE_ROWS
    rows: dict[tuple[str, str], list[Result]] = defaultdict(list)
    for result in results:
        rows[result.case if by_case else result.case.partition("/")[0], result.target].append(result)
    quantities = list(dict.fromkeys(name for result in results for name in result.errors))

    table = Table(title=f"{kernel}: RMS error of the worst (sequence, head)", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("case", "target"):
        table.add_column(heading, overflow="fold")
    for heading in quantities:
        table.add_column(heading, justify="right")
    table.add_column("result")
    for labels, members in rows.items():
        worst = (max((x.errors[name] for x in members if name in x.errors), default=None) for name in quantities)
        outcome = ", ".join(
            f"[{_STYLES[status]}]{'' if by_case else f'{count} '}{_label(status)}[/]"
            for status, count in _count(members).items()
        )
        table.add_row(*labels, *("" if error is None else percent(error) for error in worst), outcome)
    return table


def percent(error: float) -> str:
    if not math.isfinite(error):
        return "inf"
    if 0 < error < 1e-4:
        return f"{error:.6%}"
    return f"{error:.3%}" if error < 10 else f"{100 * error:.0e}%"


def _count(results: Iterable[Result]) -> dict[Status, int]:
    statuses = [result.status for result in results]
    return {status: statuses.count(status) for status in _STYLES if status in statuses}


def _label(status: Status) -> str:
    return status.replace("_", " ")
