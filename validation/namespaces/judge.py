"""Judges a call by its statement: what that changes or returns must agree, and all else must keep its bits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from validation.harness.arguments import Arguments, bits, named_tensors, widened
from validation.harness.definitions import Case, Region, Verdict
from validation.harness.judging import record
from validation.metrics import STEP_LIMIT, errors_beyond_rounding
from validation.namespaces.recipes import DIM
from validation.namespaces.statements import Results, spans

_OUTPUTS = ("out", "o")
_BETAS = ("b", "beta", "raw_beta", "raw_beta_b")
_CHANGED = "changed/"


@dataclass(frozen=True)
class New:
    """A tensor that the call allocates. The statement gives it under this name."""

    name: str
    dtype: torch.dtype


# What a call returns. A name stands for that argument itself.
Returned = str | New | None | tuple["Returned", ...]


@dataclass(frozen=True)
class Contract:
    statement: Callable[[Arguments], Results]
    returns: Callable[[Arguments], Returned]

    def solve(self, arguments: Arguments) -> dict[str, Tensor]:
        """The new tensors; and for each changed argument, its values and which of them changed."""
        copies = widened(arguments)
        expected = self.statement(copies)
        after = named_tensors(copies)
        for name, before in named_tensors(widened(arguments)).items():
            if (changed := bits(after[name]) != bits(before)).any():
                expected |= {name: after[name], _CHANGED + name: changed}
        return expected

    def writes(self, arguments: Arguments) -> list[Region]:
        return [Region(name, changed.nonzero(as_tuple=True)) for name, changed in _changes(self.solve(arguments))]

    def judge(self, case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
        verdict, tensors = Verdict(), named_tensors(arguments)
        results = {name: (tensors[name][changed], expected[name][changed]) for name, changed in _changes(expected)}
        promised = self.returns(arguments)
        if complaint := _wrong_return(returned, promised, arguments, expected, results):
            return Verdict(failures=[complaint])
        for name, (actual, wanted) in results.items():
            if name in _OUTPUTS:
                _judge_output(verdict, case, arguments, actual, wanted)
            elif "conv" in name:
                if differing := int((actual != wanted.to(actual.dtype)).sum()):
                    verdict.failures.append(f"{name}: {differing} of {actual.numel()} written elements differ")
            else:
                key, unit = ("ring", 1 if name.endswith("beta") else DIM) if "replayssm" in name else ("state", DIM**2)
                heads, wanted_heads = (x.reshape(-1, 1, unit) for x in (actual, wanted))
                _compare(verdict, case, key, heads, wanted_heads, f"{name}, written head")
        return verdict


def _changes(expected: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
    return [(name.removeprefix(_CHANGED), mask) for name, mask in expected.items() if name.startswith(_CHANGED)]


def _wrong_return(
    returned: object,
    promised: Returned,
    arguments: Arguments,
    expected: Mapping[str, Tensor],
    results: dict[str, tuple[Tensor, Tensor]],
) -> str | None:
    """Adds the new tensors to `results`, if they are what was promised."""
    got = f"{returned.dtype} {list(returned.shape)}" if isinstance(returned, Tensor) else type(returned).__name__
    if isinstance(promised, New):
        wanted = expected[promised.name]
        if not isinstance(returned, Tensor) or (returned.shape, returned.dtype) != (wanted.shape, promised.dtype):
            return f"returned {got}, expected {promised.name} as {promised.dtype} {list(wanted.shape)}"
        if not returned.is_contiguous():
            return f"returned {promised.name} with strides {list(returned.stride())}, expected it contiguous"
        results[promised.name] = returned, wanted
    elif isinstance(promised, tuple):
        if not isinstance(returned, tuple) or len(returned) != len(promised):
            return f"returned {got}, expected a tuple of {len(promised)}"
        parts = (_wrong_return(a, b, arguments, expected, results) for a, b in zip(returned, promised, strict=True))
        return next(filter(None, parts), None)
    elif returned is not (None if promised is None else arguments[promised]):
        return f"returned {got}, expected {'None' if promised is None else f'its argument `{promised}`'}"
    return None


def _judge_output(verdict: Verdict, case: Case, arguments: Arguments, actual: Tensor, wanted: Tensor) -> None:
    """Each head of each request, and of the rows past the offsets. Without offsets, of each token or of a prefill."""
    heads = next(arguments[name].shape[-1] for name in _BETAS if arguments.get(name) is not None)
    actual, wanted = actual.reshape(-1, heads, DIM), wanted.reshape(-1, heads, DIM)
    length = 1 if case.limits["out"] <= STEP_LIMIT else len(actual)
    ends = [span.stop for span in spans(arguments.get("cu_seqlens"), len(actual) // length, length)]
    for begin, end in pairwise(sorted({0, *ends, len(actual)})):
        rows, wanted_rows = (x[begin:end].transpose(0, 1)[:, None] for x in (actual, wanted))
        _compare(verdict, case, "out", rows, wanted_rows, f"tokens {begin} to {end - 1}, head")


def _compare(verdict: Verdict, case: Case, key: str, actual: Tensor, wanted: Tensor, where: str) -> None:
    # As for the operators: the limit of a step is for what rounding leaves unexplained, and prefill's includes it.
    errors = errors_beyond_rounding(actual, wanted, ulps=0.5 if case.limits[key] <= STEP_LIMIT else 0.0)
    record(verdict, case, key, errors, None, lambda i, _: f"{where} {i}")
