"""The paths through the Triton decode and flush kernels. The harness has the full list of cases."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from step_calls import DEVICE, assert_matches_reference, step_call

import pla.kernels

pytest.importorskip("triton")

RULES = ["gdn", "kda", "lightning"]
# Three tiles, the last one partial, in a span of four.
RAGGED = {"key_dim": 144, "value_dim": 80}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "options",
    [RAGGED | {"dtype": torch.float32}, {"values_last": True, "state_dtype": torch.bfloat16, "raw_gate": False}],
    ids=["ragged", "v-last"],
)
def test_decode(rule, options):
    assert_matches_reference(*step_call(rule, [2, -1, 0], **options))


def test_decode_into_other_rows_of_another_pool():
    operator, call = step_call("gdn", [1, 1, 9])
    final_state = torch.ones_like(call["state"], dtype=torch.float16).mT
    final_slots = torch.tensor([[3, 0], [-1, 0], [2, 0]], device=DEVICE)[:, 0]
    assert_matches_reference(operator, call | {"final_state": final_state, "final_slots": final_slots})


def test_float64_gates_and_default_slots():
    operator, call = step_call("kda", [0, 1])
    assert_matches_reference(operator, call | {"g": call["g"].double(), "beta": call["beta"].double(), "slots": None})


@pytest.mark.parametrize(("rule", "activation"), [("gdn", "silu"), ("kda", "sigmoid"), ("gdn", None)])
def test_layer_step(rule, activation):
    operator, call = step_call(rule, [3, 4], layer=True, dtype=torch.float32, **RAGGED)
    norm = replace(call["norm"], activation=activation) if activation else None
    assert_matches_reference(operator, call | {"norm": norm})


@pytest.mark.parametrize("axes", [(0, 1), (1, 2)], ids=["interleaved", "channels-last"])
def test_a_weight_in_three_parts_gives_the_bits_of_a_plain_one(axes):
    operator, plain = step_call("kda", [3, 1], layer=True, key_dim=96, value_dim=48)
    weight = plain["conv"].weight.view(3, 96, 4).transpose(*axes).contiguous().transpose(*axes)
    for module in (pla.reference, pla.kernels):
        whole, parts = deepcopy(plain), deepcopy(plain)
        parts["conv"] = replace(parts["conv"], weight=weight)
        with pla.kernels.use_backend("triton"):
            assert torch.equal(getattr(module, operator)(**parts), getattr(module, operator)(**whole))


@pytest.mark.parametrize(("rule", "layer"), [("gdn", True), ("kda", False), ("lightning", False)])
def test_ring_step_and_flush_at_every_fill(rule, layer):
    operator, call = step_call(rule, [0, 1, 3, -1], layer=layer, capacity=2, **RAGGED)
    ring = call["ring"]
    for entries in (ring.keys, ring.updates, ring.decays):
        entries.copy_(torch.rand(entries.shape, generator=torch.Generator().manual_seed(0)))
    ring.fill.copy_(torch.tensor([[0, 1], [2, 99], [-1, 99], [-5, 1]]))
    assert_matches_reference(operator, call)
    assert_matches_reference("flush_ring", {"state": call["state"], "ring": ring, "slot_zero_is_padding": True})


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("values_last", [False, True])
def test_a_ring_gives_the_bits_of_plain_decode(rule, values_last):
    options = {"key_dim": 128, "value_dim": 128, "values_last": values_last, "dtype": torch.float32}
    _, first = step_call(rule, [1], capacity=2, **options)
    plain, deferred, ring = first["state"], deepcopy(first["state"]), first["ring"]
    with pla.kernels.use_backend("triton"):
        for seed in range(4):
            operator, call = step_call(rule, [1], seed=seed, **options)
            step = getattr(pla.kernels, operator)
            assert torch.equal(step(**call | {"state": plain}), step(**call | {"state": deferred}, ring=ring))
        assert not torch.equal(plain, deferred)
        pla.kernels.flush_ring(deferred, ring)
    assert torch.equal(plain, deferred)


def test_an_empty_batch():
    assert_matches_reference(*step_call("gdn", [], layer=True, capacity=1))
