"""Checks kernels against the golden tensors and the float64 reference.

Exits with 0 for a pass, 1 for a failed check, and 2 for a run that could not be made.
"""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

import pla
from pla._files import replace_file
from pla.kernels.dispatch import BACKENDS
from validation.harness.definitions import CannotRunError, Case, Operator
from validation.harness.dumps import dumped_case
from validation.harness.golden_store import GoldenStore
from validation.harness.report import Report
from validation.harness.runner import Runner, select, shard
from validation.harness.targets import Target, backend_target, default_targets, imported_target
from validation.namespaces import namespace_operators
from validation.registry import OPERATORS

_STDOUT = "-"
_CHECKED = (*OPERATORS, *namespace_operators())


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        cases = shard(_cases(options), *options.shard)
        if options.list:
            print("\n".join(f"{operator.name} {case.name}" for operator, case in cases))
            return 0
        # Whatever a kernel prints must not end up inside the JSON.
        with redirect_stdout(sys.stderr if options.json == _STDOUT else sys.stdout):
            report = _check(options, cases)
    except CannotRunError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    if options.json == _STDOUT:
        print(report.to_json(), end="")
    return report.exit_code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m validation.e2e", description=__doc__, allow_abbrev=False)
    kernels = dict.fromkeys(name for operator in _CHECKED for name in (operator.name, *operator.aliases))
    parser.add_argument(
        "--kernel",
        choices=["all", *kernels],
        metavar="NAME",
        action="append",
        default=[],
        help="one of %(choices)s; may repeat (default: all)",
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument(
        "--backend", choices=list(BACKENDS), help="default: cuda and triton on a GPU; reference and triton on a CPU"
    )
    target.add_argument("--impl", metavar="MODULE:FUNCTION", help="check this function, which has the same signature")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")
    parser.add_argument(
        "--suite", choices=["quick", "full"], default="quick", help="full adds long and model-sized cases"
    )
    parser.add_argument(
        "--match", metavar="TEXT", action="append", default=[], help="only cases with TEXT in their name; may repeat"
    )
    parser.add_argument(
        "--shard",
        metavar="I/N",
        type=_parse_shard,
        default=(1, 1),
        help="only part I of N, for N processes side by side",
    )
    parser.add_argument("--case", metavar="FILE", type=Path, help="check a call that PLA_DUMP saved, and no other case")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--list", action="store_true", help="name the cases, and run nothing")
    output.add_argument(
        "--json", metavar="FILE", nargs="?", const=_STDOUT, help="write the results to FILE, or to standard output"
    )
    return parser


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([0-9]+)", text)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I from 1 to N, such as 2/8, got {text!r}")
    return int(match[1]), int(match[2])


def _cases(options: argparse.Namespace) -> list[tuple[Operator, Case]]:
    names = set(options.kernel or ["all"])
    operators = [operator for operator in _CHECKED if names & {"all", operator.name, *operator.aliases}]
    if options.case is not None:
        if options.match:
            raise CannotRunError("--match: --case already says which call to check")
        operator, case = dumped_case(options.case, OPERATORS)
        if operator not in operators:
            raise CannotRunError(f"--kernel: {options.case} holds a call of {operator.name}")
        return [(operator, case)]
    if options.impl is not None and len(operators) > 1:
        raise CannotRunError("--impl: say with --kernel which operator the function implements")
    for text in options.match:
        if not select(operators, options.suite, [text]):
            hint = "--suite full has some" if select(operators, "full", [text]) else "--list names them"
            raise CannotRunError(f"--match: no case of the {options.suite} suite has {text!r} in its name; {hint}")
    return select(operators, options.suite, options.match)


def _check(options: argparse.Namespace, cases: list[tuple[Operator, Case]]) -> Report:
    if options.case is None and os.environ.get("PLA_SANITY_CHECK", "") not in ("", "0"):
        raise CannotRunError("unset PLA_SANITY_CHECK: the cases pass NaN and stray slots on purpose, which it refuses")
    device = _use_device(options.device)
    targets, left_out = _targets(options, device)
    if (shards := options.shard[1]) > 1:
        left_out.append(f"the cases of the other shards; this is {options.shard[0]} of {shards}")
    golden = GoldenStore()
    for operator, case in cases:
        if case.golden:
            golden.load(operator, case, torch.device("cpu"))  # a damaged file stops the run before it starts

    report = Report(_setting(options, device), left_out)
    _save(report, options.json)
    console = Console(width=None if sys.stdout.isatty() else 120)
    console.print(", ".join(f"{name} {value}" for name, value in report.setting.items() if value), highlight=False)
    runner = Runner(targets, device, options.suite if options.case is None else "full", golden)
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}"))
    terminal = Console(stderr=True)
    try:
        with Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal) as progress:
            task = progress.add_task("", total=len(cases) * len(targets))
            for operator, case in cases:
                progress.update(task, description=f"{operator.name} {case.name}")
                for result in runner.run(operator, case):
                    report.results.append(result)
                    # A kernel that hangs or kills the process then leaves the results before it.
                    _save(report, options.json)
                    progress.advance(task)
        report.finished = True
    except KeyboardInterrupt:
        report.left_out.append("the cases after the interrupt")
    finally:
        report.show(console)
    _save(report, options.json)
    return report


def _use_device(name: str | None) -> torch.device:
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # nothing has imported Triton yet
        torch.set_num_threads(1)  # the tensors are small, and on shared cores more threads are several times slower
        return torch.device("cpu")
    kind, _, index = ("cuda:0" if name == "cuda" else name).partition(":")
    if kind != "cuda" or not index.isdecimal():
        raise CannotRunError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    if int(index) >= torch.cuda.device_count():
        raise CannotRunError(f"--device: there is no {name}; PyTorch sees {torch.cuda.device_count()} GPUs")
    torch.cuda.set_device(int(index))
    return torch.device("cuda", int(index))


def _targets(options: argparse.Namespace, device: torch.device) -> tuple[list[Target], list[str]]:
    if options.impl is not None:
        return [imported_target(options.impl)], []
    if options.backend is not None:
        return [backend_target(options.backend, device)], []
    return default_targets(device)


def _setting(options: argparse.Namespace, device: torch.device) -> dict[str, str | None]:
    # A vendor's Triton may come under another distribution name, so ask the module if it is loaded.
    triton = getattr(sys.modules.get("triton"), "__version__", None)
    return {
        "suite": options.suite,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "pla": pla.__version__,
        "torch": str(torch.__version__),
        "triton": triton,
    }


def _save(report: Report, destination: str | None) -> None:
    if destination is None or destination == _STDOUT:
        return
    path = Path(destination)
    if path.exists() and not path.is_file():
        raise CannotRunError(f"--json: {path} is not a regular file; give no FILE for standard output")
    try:
        replace_file(path, report.to_json().encode())
    except OSError as error:
        raise CannotRunError(f"--json: cannot write {path}: {error.strerror}") from error


if __name__ == "__main__":
    sys.exit(main())
