"""The command line: chooses what to run, and keeps and shows the results."""

import argparse
import importlib.metadata
import importlib.util
import platform
import sys
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

import pla
from validation.bench import conv, decode, gdn, kda, markdown, mla, verify
from validation.bench.gpu import Gpu
from validation.bench.grid import Grid
from validation.bench.report import Report, Untimed
from validation.bench.runner import Selection, run_rows
from validation.bench.shapes import Batch, Heads
from validation.bench.tables import print_report, print_targets, progress_line

GRIDS: dict[str, Grid[Any]] = {
    grid.name: grid for grid in (*gdn.GRIDS, *kda.GRIDS, conv.GRID, *decode.GRIDS, *verify.GRIDS, *mla.GRIDS)
}
_GRID_GROUPS = {"decode": [grid.name for grid in decode.GRIDS], "verify": [grid.name for grid in verify.GRIDS]}
_GRID_GROUPS["mla"] = [grid.name for grid in mla.GRIDS]

_PIPED_WIDTH = 180

# It reads the file list of every installed package.
_distributions = cache(importlib.metadata.packages_distributions)


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.show:
            reports = [Report.load(path) for path in options.show]
            for report, path in zip(reports, options.show, strict=True):
                _present(report, path)
        else:
            reports = _benchmark(options)
        print_targets(reports, _console())
        if options.publish:
            _publish(reports, options.publish)
    except (ValueError, OSError, RuntimeError) as error:
        _note(f"error: {error}")
        return 2
    rows = [row for report in reports for row in report.rows]
    return int(any(isinstance(cell, Untimed) for row in rows for cell in row.cells.values()))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m validation.bench",
        description="Times PLA's kernels beside the installed peers, after checking each against the reference.",
        epilog="Exit status: 0 if everything was timed, 1 if a contender failed or disagreed, 2 if the run broke off.",
    )
    parser.add_argument("--grids", nargs="+", choices=[*GRIDS, *_GRID_GROUPS], default=list(GRIDS), help="default: all")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=list(dict.fromkeys(name for grid in GRIDS.values() for name in grid.contenders)),
        help="a name takes its variants along (default: our back ends for this GPU, and every installed peer)",
    )
    parser.add_argument("--heads", nargs="+", metavar="H/HV", help="any head shapes, such as 16/48")
    parser.add_argument(
        "--batches",
        nargs="+",
        metavar="NxL",
        help="any batches: 8x1024, ragged8k, 1x8192-slow, 1x4096+8x64; for decode and verify, 32",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="where GRID.json and GRID.png go (default: bench-results/TIME)"
    )
    parser.add_argument(
        "--show", nargs="+", type=Path, metavar="FILE", help="print and plot stored results, with no GPU"
    )
    parser.add_argument(
        "--publish", type=Path, metavar="DIR", help="also write tables.md, speed.svg and accuracy.svg for the docs"
    )
    return parser


def _benchmark(options: argparse.Namespace) -> list[Report]:
    heads = [Heads.parse(text) for text in options.heads or ()]
    batches = [Batch.parse(text) for text in options.batches or ()]
    names = dict.fromkeys(name for asked in options.grids for name in _GRID_GROUPS.get(asked, [asked]))
    shapes = {
        name: list(product(heads or GRIDS[name].heads, filter(GRIDS[name].takes, batches or GRIDS[name].batches)))
        for name in names
    }
    if not any(shapes.values()):
        raise ValueError(f"--batches: expected counts of requests for decode, such as 32, got {options.batches}")
    gpu = Gpu()
    selections = [
        Selection(GRIDS[name], contenders, shapes[name])
        for name in names
        if shapes[name] and (contenders := _choose_contenders(GRIDS[name], options.contenders, gpu))
    ]
    if not selections:
        raise ValueError(f"--contenders: expected one that takes part in {' or '.join(names)}, got none")
    started = datetime.now(timezone.utc)
    folder = options.out or Path("bench-results", f"{started:%Y%m%d-%H%M%S}")
    folder.mkdir(parents=True, exist_ok=True)

    ceilings = gpu.measure_ceilings()
    reports = []
    for selection in selections:
        modules = {name: selection.grid.contenders[name].modules for name in selection.contenders}
        peers = [name for name in modules if modules[name]]
        report = Report(
            grid=selection.grid.name,
            card=gpu.chip.name,
            started=started.isoformat(timespec="seconds"),
            versions=_versions([module for name in peers for module in modules[name]]),
            ceilings=ceilings,
            ours=[name for name in modules if name not in peers],
            peers=peers,
            planned_rows=len(selection.shapes),
            targets=list(selection.grid.targets),
            host_limits_us=dict(selection.grid.host_limits_us),
        )
        _fill(report, selection, gpu, folder / f"{report.grid}.json")
        reports.append(report)
    return reports


def _choose_contenders(grid: Grid[Any], asked: list[str] | None, gpu: Gpu) -> list[str]:
    chosen = []
    for name, contender in grid.contenders.items():
        family = name.partition("-")[0]
        if asked and name not in asked and family not in asked:
            continue
        obstacle = None
        if missing := [module for module in contender.modules if importlib.util.find_spec(module) is None]:
            obstacle = f"{name} needs {missing[0]}, which is not installed"
        elif family == "cuda" and not gpu.chip.is_hopper:
            obstacle = f"{name} needs a Hopper GPU, and this is {gpu.chip.name}"

        if obstacle is None:
            chosen.append(name)
        elif asked:
            raise ValueError(f"--contenders: {obstacle}")
        else:
            _note(f"{obstacle}: left out of {grid.name}")
    return chosen


def _versions(peer_modules: list[str]) -> dict[str, str]:
    versions = {
        "pla": pla.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": str(torch.version.cuda),
    }
    # From the metadata, since importing a peer can fail. Vendors ship Triton under other distribution names.
    distributions = _distributions()
    for module in ("triton", *peer_modules):
        providers = distributions.get(module)
        versions[module] = importlib.metadata.version(providers[0]) if providers else "unknown"
    return versions


def _fill(report: Report, selection: Selection, gpu: Gpu, path: Path) -> None:
    try:
        for row in run_rows(selection, gpu, report.ceilings):
            report.rows.append(row)
            report.save(path)
            _note(f"[{len(report.rows)}/{report.planned_rows}] {progress_line(row)}")
    finally:
        # An illegal access in any kernel ends the CUDA context, and so the run. Show what there is.
        if report.rows:
            _present(report, path)


def _present(report: Report, path: Path) -> None:
    console = _console()
    print_report(report, console)
    console.print(f"Results: {path}", soft_wrap=True)
    if importlib.util.find_spec("matplotlib") is None:
        _note(f"No plot, since matplotlib is not installed. With it, draw one by --show {path}")
        return
    from validation.bench.plot import draw

    picture = path.with_suffix(".png")
    try:
        draw(report, picture)
    except OSError as error:
        _note(f"No plot: {error}")
    else:
        console.print(f"Plot: {picture}", soft_wrap=True)


def _publish(reports: Sequence[Report], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tables.md").write_text(markdown.tables(reports))
    _note(f"Wrote {folder / 'tables.md'}")
    if importlib.util.find_spec("matplotlib") is None:
        _note("No figures, since matplotlib is not installed. With it, draw them by --show and --publish")
        return
    from validation.bench.figures import draw_figures

    for path in draw_figures(reports, folder):
        _note(f"Wrote {path}")


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, markup=False, highlight=False)


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
