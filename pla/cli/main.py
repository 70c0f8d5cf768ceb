"""The command line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from pla.cli.build import NAMESPACES, build_families
from pla.cli.info import print_info
from pla.cli.tune import LAYOUTS, MODES, Sweep, tune
from pla.kernels import cuda
from pla.kernels.cuda.tuning_table import HEAD_BUCKETS, STATE_DTYPES


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.command == "tune":
            sweep = Sweep(options.modes, options.groups, options.dtypes, options.layouts, options.heads)
            return 0 if tune(sweep, options.out) else 1
        if options.command == "build":
            name = options.namespace
            return 0 if build_families(NAMESPACES.get(name, [name]) if name else list(cuda.FAMILIES)) else 1
        print_info()
    except (ValueError, OSError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m pla",
        epilog="Exit status: 0 on success, 1 if a library or a configuration failed, 2 if the command could not run.",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    command("info", "show the device, compiler, cache, tuning table, and the back end of each operator")
    command("build", "compile the CUDA kernels into the cache; needs nvcc, but no GPU").add_argument(
        "--namespace",
        choices=[*cuda.FAMILIES, *NAMESPACES],
        metavar="NAME",
        help="one kernel family, or those of an import path: %(choices)s (default: all)",
    )

    tuner = command("tune", "find the fastest decode configurations on this GPU, and add them to its table")
    for flag, choices in (("--modes", MODES), ("--dtypes", STATE_DTYPES), ("--layouts", LAYOUTS)):
        tuner.add_argument(flag, nargs="+", choices=choices, default=list(choices), help="default: all")
    tuner.add_argument(
        "--groups", nargs="+", type=_count, default=[1, 2, 3, 4], help="HV / H of the layer step (default: 1 2 3 4)"
    )
    tuner.add_argument(
        "--heads",
        nargs="+",
        type=_count,
        default=HEAD_BUCKETS,
        help=f"N * HV, rounded to a power of two (default: {HEAD_BUCKETS[0]} to {HEAD_BUCKETS[-1]})",
    )
    tuner.add_argument("--out", type=Path, metavar="DIR", help="the folder of the table (default: the cache)")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)
