"""Verify and commit, as the harness sees them."""

from pla._contract import Rule
from validation.harness.definitions import Operator
from validation.metrics import STEP_LIMIT
from validation.speculative import judge, oracle
from validation.speculative.commit_cases import commit_cases
from validation.speculative.recipe import RESULTS, Verify
from validation.speculative.serving_cases import (
    commit_recompile_cases,
    commit_serving_cases,
    verify_recompile_cases,
    verify_serving_cases,
)
from validation.speculative.verify_cases import verify_cases


def verify_operator(rule: Rule) -> Operator:
    base = Verify(rule)
    return Operator(
        name=f"{rule}_verify",
        positional=("q", "k", "v", "g", *(() if rule == "lightning" else ("beta",)), "state"),
        # Recompiles come first: later, other cases would have compiled what they look for.
        cases=(*verify_recompile_cases(base), *verify_cases(base), *verify_serving_cases(base)),
        limits=dict.fromkeys(RESULTS, STEP_LIMIT),
        solve=oracle.solve,
        writes=oracle.writes,
        judge=judge.judge_verify,
        cuda_may_decline=judge.cuda_may_decline_verify,
    )


def commit_operator() -> Operator:
    return Operator(
        name="commit_drafts",
        positional=("state", "records", "accepted"),
        cases=(*commit_recompile_cases(), *commit_cases(), *commit_serving_cases()),
        limits={"state": STEP_LIMIT},
        solve=oracle.solve,
        writes=oracle.writes,
        judge=judge.judge_commit,
        cuda_may_decline=judge.cuda_may_decline_commit,
    )
