"""MLA decode and the split-K reduction, as the harness sees them."""

import torch

from validation.harness.definitions import Operator
from validation.mla import decode_cases, judge, reduce_cases


def mla_operator() -> Operator:
    return Operator(
        name="mla_decode",
        positional=("q", "q_rotary", "cache", "page_table", "lengths"),
        cases=tuple(decode_cases.cases()),
        limits=decode_cases.LIMITS,
        solve=judge.solve_decode,
        writes=judge.writes,
        judge=judge.judge_decode,
        cuda_may_decline=lambda arguments: False,
        triton_may_decline=lambda arguments: arguments["q"].dtype is torch.float32,
        has_cuda_kernel=False,
    )


def reduce_operator() -> Operator:
    return Operator(
        name="mla_splitk_reduce",
        positional=("partials", "maxima", "sums"),
        cases=tuple(reduce_cases.cases()),
        limits=reduce_cases.LIMITS,
        solve=judge.solve_reduce,
        writes=judge.writes,
        judge=judge.judge_reduce,
        cuda_may_decline=lambda arguments: False,
        has_cuda_kernel=False,
    )
