"""The reference agrees with flash-linear-attention's naive implementations, which compute in fp32."""

from itertools import pairwise

import pytest
import torch
from random_calls import random_call, run_reference

from pla.reference import Gate

pytest.importorskip("triton", reason="flash-linear-attention imports Triton")

from fla.ops.gated_delta_rule.gate import naive_gdn_gate
from fla.ops.gated_delta_rule.naive import naive_chunk_gated_delta_rule, naive_recurrent_gated_delta_rule
from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate
from fla.ops.kda.naive import naive_chunk_kda, naive_recurrent_kda
from fla.ops.simple_gla.naive import naive_chunk_simple_gla, naive_recurrent_simple_gla


def run_fla(naive, call, scale=None):
    """FLA takes one sequence at a time, a key for each value head, a decay for each token and a `[K, V]` state."""
    tokens, value_heads, _ = call["v"].shape
    inputs = {name: call[name] for name in ("v", "g", "beta") if name in call}
    inputs |= {name: call[name].repeat_interleave(value_heads // call[name].shape[1], dim=1) for name in "qk"}
    if "beta" not in call:
        inputs["g"] = call["g"].expand(tokens, value_heads)
    results = [
        naive(
            **{name: tensor[None, begin:end].clone() for name, tensor in inputs.items()},
            initial_state=state.mT[None].clone(),
            output_final_state=True,
            scale=scale,
        )
        for state, (begin, end) in zip(call["state"], pairwise(call["cu_seqlens"].tolist()), strict=True)
    ]
    return torch.cat([out[0] for out, _ in results]), torch.cat([state.mT for _, state in results])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("scale", [None, 0.7])
@pytest.mark.parametrize(
    ("rule", "naive", "lengths"),
    [
        ("gdn", naive_recurrent_gated_delta_rule, [1, 70, 131]),
        ("gdn", naive_chunk_gated_delta_rule, [1, 70, 131]),
        ("kda", naive_recurrent_kda, [1, 70, 131]),
        ("kda", naive_chunk_kda, [64, 128]),  # whole chunks only
        ("lightning", naive_recurrent_simple_gla, [1, 70, 131]),
        ("lightning", naive_chunk_simple_gla, [1, 70, 131]),
    ],
)
def test_the_rules_agree(rule, naive, lengths, scale):
    call = random_call(rule, lengths, dtype=torch.float32)
    assert_same(run_reference(rule, call | {"scale": scale}), run_fla(naive, call, scale))


@pytest.mark.parametrize(
    ("rule", "naive", "naive_gate", "options"),
    [
        ("gdn", naive_recurrent_gated_delta_rule, naive_gdn_gate, {}),
        ("kda", naive_recurrent_kda, naive_kda_gate, {}),
        ("kda", naive_recurrent_kda, naive_kda_lowerbound_gate, {"lower_bound": -3.0}),
    ],
)
def test_the_gates_agree(rule, naive, naive_gate, options):
    call = random_call(rule, [5, 70], dtype=torch.float32)
    generator = torch.Generator().manual_seed(1)
    g, beta, a_log, dt_bias = (
        torch.randn(shape, generator=generator) for shape in (call["g"].shape, (75, 4), (4,), call["g"].shape[1:])
    )
    raw = call | {"g": g, "beta": beta, "gate": Gate(a_log, dt_bias, **options)}
    activated = call | {"g": naive_gate(g, a_log, dt_bias.flatten(), **options), "beta": beta.sigmoid()}
    assert_same(run_reference(rule, raw), run_fla(naive, activated))
