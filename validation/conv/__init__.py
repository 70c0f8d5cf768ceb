"""The packed causal convolution, as the harness sees it."""

from validation.conv.cases import LIMITS, cases
from validation.conv.judge import cuda_may_decline, judge, solve, writes
from validation.harness.definitions import Operator


def conv_operator() -> Operator:
    return Operator(
        name="causal_conv_prefill",
        positional=("x", "conv"),
        cases=tuple(cases()),
        limits=LIMITS,
        solve=solve,
        writes=writes,
        judge=judge,
        cuda_may_decline=cuda_may_decline,
    )
