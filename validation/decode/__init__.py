"""Decode, the fused layer step and the ring's flush, as the harness sees them."""

from functools import partial

from pla._contract import Rule
from validation.decode import flush, oracle
from validation.decode.contract_cases import contract_cases
from validation.decode.golden_cases import golden_cases
from validation.decode.judge import cuda_may_decline, cuda_may_decline_pools, judge
from validation.decode.layer_cases import layer_cases
from validation.decode.numerical_cases import numerical_cases
from validation.decode.recipe import RESULTS, Step
from validation.decode.ring_cases import ring_cases
from validation.decode.serving_cases import recompile_cases, serving_cases
from validation.harness.definitions import Operator
from validation.metrics import STEP_LIMIT


def step_operator(rule: Rule, layer: bool = False) -> Operator:
    name, base = f"{rule}_{'layer_step' if layer else 'decode'}", Step(rule, layer=layer)
    gates = ("g",) if rule == "lightning" else ("g", "beta")
    # Recompiles come first: later, other cases would have compiled what they look for.
    groups = [recompile_cases, golden_cases, contract_cases, numerical_cases]
    groups += [layer_cases, ring_cases, serving_cases] if layer else [ring_cases, serving_cases]
    return Operator(
        name=name,
        positional=(*base.projections, *gates, "state", *(("conv",) if layer else ())),
        cases=tuple(case for group in groups for case in group(base)),
        limits=dict.fromkeys(RESULTS, STEP_LIMIT),
        solve=partial(oracle.solve, name),
        writes=oracle.writes,
        judge=judge,
        cuda_may_decline=cuda_may_decline,
    )


def flush_operator() -> Operator:
    return Operator(
        name="flush_ring",
        positional=("state", "ring"),
        cases=tuple(flush.cases()),
        limits={"state": STEP_LIMIT},
        solve=flush.solve,
        writes=flush.writes,
        judge=flush.judge,
        cuda_may_decline=cuda_may_decline_pools,
    )
