"""The results of one grid on one card, and their JSON file."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pla._files import replace_file
from validation.bench.shapes import Batch

FORMAT = "pla-bench"
FORMAT_VERSION = 4
FLOOR = "floor"  # as a target's only rival, it makes the speed-up a share of the card's ceiling


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    flops_per_second: float


@dataclass(frozen=True)
class Timing:
    time_us: float
    host_us: float
    scratch_bytes: int
    out_error: float
    state_error: float


@dataclass(frozen=True)
class Untimed:
    # failed: raised. mismatch: computed something else. skipped: kept failing.
    status: str
    reason: str


Cell = Timing | Untimed


@dataclass(frozen=True)
class Row:
    heads: str
    batch: str
    floor_us: float
    cells: dict[str, Cell]

    def fastest_us(self, contenders: list[str]) -> float | None:
        cells = (self.cells[name] for name in contenders)
        return min((cell.time_us for cell in cells if isinstance(cell, Timing)), default=None)

    def speedup(self, contender: str, over: list[str]) -> float | None:
        """How many times faster a contender is than the fastest of `over`; None unless both sides were timed."""
        own, other = self.fastest_us([contender]), self.fastest_us(over)
        return None if own is None or other is None else other / own

    def memory_share(self, contender: str, of: list[str]) -> float | None:
        """A contender's scratch over the least of `of`; None unless both sides were timed, and that is not 0."""
        sizes = {name: cell.scratch_bytes for name, cell in self.cells.items() if isinstance(cell, Timing)}
        other = min((sizes[name] for name in of if name in sizes), default=0)
        return sizes[contender] / other if other and contender in sizes else None

    def floor_ratio(self, contender: str) -> float | None:
        own = self.fastest_us([contender])
        return None if own is None else own / self.floor_us


class Summary(NamedTuple):
    geometric_mean: float
    lowest: float
    highest: float
    rows: int


def summarize(ratios: list[float | None]) -> Summary | None:
    known = [ratio for ratio in ratios if ratio is not None]
    return Summary(statistics.geometric_mean(known), min(known), max(known), len(known)) if known else None


@dataclass(frozen=True)
class Target:
    """Asks that a contender be `speedup` times as fast as the fastest of its rivals, on every row in a range."""

    contender: str
    rivals: list[str]
    speedup: float
    first_batch: int = 1
    last_batch: int | None = None
    memory_share: float | None = None  # also asks for less than this share of the leanest rival's scratch
    mean_speedup: float | None = None  # also asks for this geometric mean over the rows


@dataclass
class Report:
    grid: str
    card: str
    started: str
    versions: dict[str, str]
    ceilings: Ceilings
    ours: list[str]
    peers: list[str]
    planned_rows: int
    rows: list[Row] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    host_limits_us: dict[str, float] = field(default_factory=dict)

    @property
    def contenders(self) -> list[str]:
        return self.ours + self.peers

    @property
    def is_about_accuracy(self) -> bool:
        return self.grid.endswith("_accuracy")

    def save(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **asdict(self)}, indent=1)
        replace_file(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: Path) -> "Report":
        try:
            fields = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path}: expected benchmark results in JSON, got a damaged file ({error})") from error
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise ValueError(f"{path}: expected results written by validation.bench, got other JSON")
        if (version := fields.pop("version", None)) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"{path}: expected a format version up to {FORMAT_VERSION}, got {version}. Upgrade pla-kernels"
            )
        try:
            contenders = fields["ours"] + fields["peers"]
            fields["rows"] = [_load_row(row, contenders) for row in fields["rows"]]
            fields["ceilings"] = Ceilings(**_measured(fields["ceilings"]))
            fields["targets"] = [_load_target(target) for target in fields.get("targets", [])]
            _measured(fields.get("host_limits_us", {}))
            return cls(**fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path}: expected benchmark results, got a damaged file ({error!r})") from error


def _load_row(fields: dict[str, Any], contenders: list[str]) -> Row:
    cells = {name: fields["cells"][name] for name in contenders}
    return Row(
        fields["heads"],
        Batch.parse(fields["batch"]).name,
        _measured({"floor_us": fields["floor_us"]})["floor_us"],
        {name: Untimed(**cell) if "status" in cell else Timing(**_measured(cell)) for name, cell in cells.items()},
    )


def _load_target(fields: dict[str, Any]) -> Target:
    target = Target(**fields)
    if not isinstance(target.rivals, list) or not all(isinstance(name, str) for name in target.rivals):
        raise ValueError(f"rivals is {target.rivals}")
    _measured({"speedup": target.speedup, "first_batch": target.first_batch, "last_batch": target.last_batch or 0})
    _measured({name: fields[name] for name in ("memory_share", "mean_speedup") if fields.get(name) is not None})
    return target


def _measured(fields: dict[str, Any]) -> dict[str, Any]:
    for name, value in fields.items():
        if not 0 <= value < math.inf or (value == 0 and name.endswith("_us")):
            raise ValueError(f"{name} is {value}")
    return fields
