"""The prefill operators, as the harness sees them."""

from functools import partial

from pla._contract import Rule
from validation.harness.definitions import Operator
from validation.metrics import PREFILL_LIMIT
from validation.prefill import oracle
from validation.prefill.contract_cases import contract_cases
from validation.prefill.golden_cases import golden_cases
from validation.prefill.inverse_cases import inverse_cases
from validation.prefill.judge import cuda_may_decline, judge
from validation.prefill.numerical_cases import numerical_cases
from validation.prefill.serving_cases import recompile_cases, serving_cases
from validation.prefill.splitting_cases import split_graph_cases, splitting_cases


def prefill_operator(rule: Rule, aliases: tuple[str, ...] = ()) -> Operator:
    # Recompiles come first: later, other cases would have compiled what they look for. Graphs come last.
    groups = (
        recompile_cases, golden_cases, contract_cases, numerical_cases, inverse_cases, splitting_cases,
        serving_cases, split_graph_cases,
    )  # fmt: skip
    return Operator(
        name=f"{rule}_prefill",
        aliases=aliases,
        positional=("q", "k", "v", "g", "state") if rule == "lightning" else ("q", "k", "v", "g", "beta", "state"),
        cases=tuple(case for group in groups for case in group(rule)),
        limits=dict.fromkeys(("out", "state", "checkpoint"), PREFILL_LIMIT),
        solve=partial(oracle.solve, rule),
        writes=oracle.writes,
        judge=judge,
        cuda_may_decline=cuda_may_decline,
    )
