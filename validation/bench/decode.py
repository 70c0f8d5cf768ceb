"""The decode grids: who takes part in each, and the targets that it is to show."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import pla.kernels
from pla.decode import fused_sigmoid_gating_delta_rule_forward_k_last_packed
from pla.kernels import UpdateRing
from validation.bench import decode_peers as peers
from validation.bench.decode_problem import (
    DecodeInputs,
    Problem,
    bind_operator,
    judge_against,
    make_inputs,
    make_judge,
    make_layers,
    solve,
    work,
)
from validation.bench.grid import Call, Chain, Contender, Grid, Judge, Result
from validation.bench.report import Target
from validation.bench.shapes import Batch, Heads

Rule = Literal["gdn", "kda"]
Contenders = Mapping[str, Contender[DecodeInputs]]

_HEADS = {"gdn": (Heads(16, 32), Heads(2, 8)), "kda": (Heads(12, 12), Heads(96, 96))}
_BATCHES = (1, 8, 32, 128, 256)
_HOST_LIMIT_US = 25.0
_HOST_LIMITED = {"decode": ("cuda", "cuda-original"), "layer": ("cuda",)}
# That chain rounds to bf16 between its stages, and its norm magnifies the error of a head whose output is near zero.
_UNFUSED_LIMIT = 0.05
_NO_LOSS = 0.99  # two timings of one graph can differ by this much


class _Ring(NamedTuple):
    capacity: int
    shares_keys: bool

    @property
    def cycle(self) -> int:
        return self.capacity + 1

    def mixed_counts(self, x: DecodeInputs) -> Tensor:
        """The entries that each request's ring starts with, as when requests arrive at different times."""
        order = torch.randperm(len(x.slots), generator=torch.Generator().manual_seed(0))
        return order.to(x.slots.device) % self.cycle

    def make(self, x: DecodeInputs, pool: Tensor, mixed: bool) -> UpdateRing:
        key_heads = x.heads.qk if self.shares_keys else None
        ring = UpdateRing.for_pool(pool, x.problem.rule, self.capacity, key_heads=key_heads)
        if mixed:  # with entries that change nothing
            ring.keys.zero_()
            ring.updates.zero_()
            ring.decays.fill_(1)
            ring.fill[1:] = self.mixed_counts(x)[:, None]
        return ring


_DEFAULT_RING = _Ring(7, shares_keys=False)
_ADVISED_RINGS = {"gdn": _Ring(11, shares_keys=True), "kda": _DEFAULT_RING}


def _make_mixed_judge(ring: _Ring, x: DecodeInputs) -> Judge:
    """After a cycle, only the rings that started empty are so again. The others' states show in the output."""
    written = ring.mixed_counts(x) == 0
    expected = solve(x)
    judge = judge_against(Result(expected.out, expected.state[written]))
    return lambda result: judge(Result(result.out, result.state[written]))


def _bind_ours(x: DecodeInputs, keys_last: bool, ring: _Ring | None, mixed: bool, pdl: bool) -> Call:
    pool, history = x.fresh_pool(keys_last), None
    if x.problem.layer:
        # Channels innermost, as vLLM keeps it.
        history = x.history.new_empty((len(pool), *x.history.mT.shape[1:])).mT
        history[1:] = x.history
    updates = ring.make(x, pool, mixed) if ring else None
    step = bind_operator(pla.kernels, x, x.packed, pool, history, slots=x.slots, out=x.out, ring=updates, pdl=pdl)
    result = Result(x.out, pool[1:])

    def call() -> Result:
        step()
        return result

    return call


def _bind_original(x: DecodeInputs) -> Call:
    pool, gate = x.fresh_pool(), x.gate
    step = partial(
        fused_sigmoid_gating_delta_rule_forward_k_last_packed,
        x.packed, x.g, x.beta, gate.A_log, gate.dt_bias, gate.softplus_beta, gate.softplus_threshold, None, pool,
        x.slots, x.out[:, None], True, None, x.problem.rule == "kda",
    )  # fmt: skip
    result = Result(x.out, pool[1:])

    def call() -> Result:
        step()
        return result

    return call


def _ours(*names: str, ring: _Ring | None = None) -> Contenders:
    """A name is a back end, and labels. -vlast, -mixed and -pdl change the call, and -ring goes with a `ring`."""
    contenders = {}
    for name in names:
        backend, *variants = name.split("-")
        assert ("ring" in variants) == (ring is not None)
        mixed = "mixed" in variants
        contenders[name] = Contender(
            partial(_bind_ours, keys_last="vlast" not in variants, ring=ring, mixed=mixed, pdl="pdl" in variants),
            context=partial(pla.kernels.use_backend, backend),
            cycle=ring.cycle if ring else 1,
            make_judge=partial(_make_mixed_judge, ring) if ring and mixed else None,
        )
    return contenders


_ORIGINAL: Contenders = {"cuda-original": Contender(_bind_original, context=partial(pla.kernels.use_backend, "cuda"))}
_VLLM_PACKED: Contenders = {"vllm": Contender(peers.bind_vllm_packed, "vllm")}


def _plain_peers(rule: Rule) -> Contenders:
    either_rule: Contenders = {
        "vllm-general": Contender(peers.bind_vllm_general, "vllm"),
        "fla": Contender(partial(peers.bind_fla, keys_last=True), "fla"),
        "fla-vlast": Contender(partial(peers.bind_fla, keys_last=False), "fla"),
    }
    if rule == "kda":
        return either_rule
    return {**_VLLM_PACKED, **either_rule, "flashinfer": Contender(peers.bind_flashinfer, "flashinfer")}


def _grid(
    name: str, problem: Problem, contenders: Contenders, targets: list[Target], first_batch: int = 1
) -> Grid[DecodeInputs]:
    return Grid(
        name=f"{problem.rule}_{name}",
        heads=_HEADS[problem.rule],
        batches=tuple(Batch.parse(str(batch)) for batch in _BATCHES if batch >= first_batch),
        make_inputs=partial(make_inputs, problem),
        make_judge=make_judge,
        work=partial(work, problem),
        contenders=contenders,
        chain=Chain(make_layers, problem.checked_steps),
        targets=tuple(targets),
        host_limits_us=dict.fromkeys(_HOST_LIMITED.get(name, ()), _HOST_LIMIT_US),
    )


def _no_loss_by_pdl(name: str) -> Target:
    return Target(f"{name}-pdl", [name], _NO_LOSS, first_batch=32)


def _plain(rule: Rule) -> Grid[DecodeInputs]:
    rivals = _plain_peers(rule)
    targets = [Target(name, list(rivals), 1 / 1.03) for name in ("cuda", "cuda-vlast")]
    targets.append(_no_loss_by_pdl("cuda"))
    contenders = {**_ours("cuda", "cuda-vlast", "cuda-pdl", "triton"), **_ORIGINAL, **rivals}
    return _grid("decode", Problem(rule), contenders, targets)


def _bf16_state(rule: Rule) -> Grid[DecodeInputs]:
    multiply = Contender(peers.bind_multiply, "torch", yardstick=True)
    targets = [Target(name, ["multiply"], 1 / 1.1, first_batch=32) for name in ("cuda", "cuda-vlast")]
    targets.append(_no_loss_by_pdl("cuda"))
    contenders = {**_ours("cuda", "cuda-vlast", "cuda-pdl", "triton"), "multiply": multiply}
    return _grid("bf16", Problem(rule, torch.bfloat16), contenders, targets, first_batch=32)


def _layer(rule: Rule) -> Grid[DecodeInputs]:
    unfused = Contender(peers.bind_unfused, "fla", other_modules=("vllm",) if rule == "gdn" else ())
    targets = [
        Target("cuda", ["unfused"], 1.6, 1, 1),
        Target("cuda", ["unfused"], 1.25, 8, 8),
        Target("cuda", ["unfused"], 1.0),
        _no_loss_by_pdl("cuda"),
    ]
    contenders = {
        **_ours("cuda", "cuda-vlast", "cuda-pdl", "triton"),
        "unfused": replace(unfused, agreement_limit=_UNFUSED_LIMIT),
    }
    # The second step shows whether the first updated the convolution's state.
    return _grid("layer", Problem(rule, layer=True, checked_steps=2), contenders, targets)


def _ring(rule: Rule) -> Grid[DecodeInputs]:
    plain = {**_ours("cuda"), **_plain_peers(rule)}
    targets = [Target("cuda-ring", list(plain), 1.45, first_batch=32), _no_loss_by_pdl("cuda-ring")]
    ring = _ADVISED_RINGS[rule]
    contenders = _ours("cuda-ring", "cuda-ring-vlast", "cuda-ring-mixed", "cuda-ring-pdl", "triton-ring", ring=ring)
    if ring != _DEFAULT_RING:
        contenders = {**contenders, **_ours("cuda-ring-default", ring=_DEFAULT_RING)}
    # The last step of a cycle brings the pool up to date.
    problem = Problem(rule, checked_steps=math.lcm(ring.cycle, _DEFAULT_RING.cycle))
    return _grid("ring", problem, {**contenders, **plain}, targets, first_batch=32)


def _pdl() -> Grid[DecodeInputs]:
    targets = [Target("cuda-pdl", ["vllm"], 1.15, 1, 1), _no_loss_by_pdl("cuda")]
    return _grid("pdl", Problem("gdn"), {**_ours("cuda-pdl", "cuda"), **_VLLM_PACKED}, targets)


_RULES: tuple[Rule, ...] = ("gdn", "kda")
GRIDS = (*(make(rule) for make in (_plain, _bf16_state, _layer, _ring) for rule in _RULES), _pdl())
