"""A call that `PLA_DUMP` saved, as a case."""

import math
from collections.abc import Sequence
from pathlib import Path

from pla._dump import read_dump
from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import CannotRunError, Case, Operator, Random, Size


def dumped_case(path: Path, operators: Sequence[Operator]) -> tuple[Operator, Case]:
    try:
        dump = read_dump(path)
    except ValueError as error:
        raise CannotRunError(f"--case: {error}") from error
    except OSError as error:
        raise CannotRunError(f"--case: cannot read {path}: {error.strerror or error}") from error
    if dump.failure is not None:
        # Such a call, with two writers on one slot for instance, has no right result.
        raise CannotRunError(f"--case: the sanity check refused this call: {dump.failure}")
    operator = next((operator for operator in operators if operator.name == dump.operator), None)
    if operator is None:
        raise CannotRunError(f"--case: {path} holds a call of {dump.operator}, which has no kernels to check")

    def build(random: Random) -> Arguments:
        # Read again, since moving a tensor to another device would not keep its layout.
        saved = read_dump(path, random.device).arguments
        arguments = {name: x for name, x in saved.items() if x is not None or name in operator.positional}
        _poison_output(arguments)
        return arguments

    return operator, Case(f"dump/{path.name}", (build,), operator.limits, Size.LONG)


def _poison_output(arguments: Arguments) -> None:
    """A buffer that is reused can hold the right result already. One that is also an input has to stay."""
    others = named_tensors(arguments)
    out = others.pop("out", None)
    if out is not None and all(x is not out for x in others.values()):
        out.fill_(math.nan)
