"""The grids of speculative decoding: each form of verify beside vLLM's, and the targets that they are to show."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import pla.kernels
from validation.bench import verify_problem as problem
from validation.bench.grid import Call, Chain, Contender, Grid, Result
from validation.bench.report import Target
from validation.bench.shapes import Batch, Heads
from validation.bench.verify_problem import WINDOW, Form, Rule, VerifyInputs

_BATCHES = ("8", "32", "128")
_VLLM = "vllm-general"
_TARGETS = (
    Target("cuda-table", [_VLLM], 1 / 1.03),
    Target("cuda-snapshots", [_VLLM], 1 / 1.03),
    Target("cuda-replay", [_VLLM], 1.4, first_batch=32, memory_share=0.1),
    Target("cuda-folded", [_VLLM], 2.0, first_batch=32, memory_share=0.1),
)


def _bind_ours(form: Form, x: VerifyInputs) -> Call:
    pool = x.fresh_table_pool() if form == "table" else x.fresh_pool()
    options: dict[str, Any] = {"slots": x.table if form == "table" else x.slots, "out": x.out}
    if form in ("table", "folded"):
        options["accepted"] = x.accepted
    if form == "snapshots":
        options["snapshots"] = x.window_states.unflatten(0, (-1, WINDOW))
    if form in ("replay", "folded"):
        options["records"] = x.fresh_records()
    result = Result(x.out, pool[1:] if "records" in options else x.window_states)
    steps: list[Callable[[], object]] = [problem.bind_operator(pla.kernels, x, x.packed, pool, **options)]
    if form == "replay" and x.layer == len(x.memory) - 1:
        steps.append(partial(pla.kernels.commit_drafts, x.pools, x.records, x.accepted, slots=x.slots))

    def call() -> Result:
        for step in steps:
            step()
        return result

    return call


def _bind_vllm(x: VerifyInputs) -> Call:
    from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import fused_sigmoid_gating_delta_rule_update

    q, k, v = (tensor[None] for tensor in x.unpacked)
    pool, states = x.fresh_table_pool(), x.window_states

    def call() -> Result:
        out, _ = fused_sigmoid_gating_delta_rule_update(
            A_log=x.gate.A_log, a=x.g, b=x.beta, dt_bias=x.gate.dt_bias, q=q, k=k, v=v, initial_state=pool,
            inplace_final_state=True, cu_seqlens=x.cu_seqlens, ssm_state_indices=x.table,
            num_accepted_tokens=x.accepted, use_qk_l2norm_in_kernel=True, is_kda=x.rule == "kda",
        )  # fmt: skip
        return Result(out[0], states)

    return call


def _ours(backend: str, form: Form) -> Contender[VerifyInputs]:
    return Contender(
        partial(_bind_ours, form),
        context=partial(pla.kernels.use_backend, backend),
        make_judge=None if form == "table" else partial(problem.make_judge, form),
        kept_bytes=partial(problem.kept_bytes, form),
    )


def _grid(rule: Rule, heads: Heads) -> Grid[VerifyInputs]:
    ours = {f"{backend}-{form}": _ours(backend, form) for backend in ("cuda", "triton") for form in get_args(Form)}
    return Grid(
        name=f"{rule}_verify",
        heads=(heads,),
        batches=tuple(map(Batch.parse, _BATCHES)),
        make_inputs=partial(problem.make_inputs, rule),
        make_judge=partial(problem.make_judge, "table"),
        work=partial(problem.work, rule),
        contenders={**ours, _VLLM: Contender(_bind_vllm, "vllm", kept_bytes=partial(problem.kept_bytes, "table"))},
        chain=Chain(problem.make_layers, problem.CHECKED_STEPS),
        targets=_TARGETS,
    )


GRIDS = (_grid("gdn", Heads(16, 32)), _grid("kda", Heads(12, 12)))
