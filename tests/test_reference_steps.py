"""The reference's decode, layer step, ring and convolution, against prefill, PyTorch's own layers and worked values."""

import pytest
import torch
from random_calls import random_call, run_reference
from torch.nn.functional import conv1d, rms_norm, silu
from torch.testing import assert_close

import pla.reference
from pla.reference import Conv, GatedNorm, UpdateRing, causal_conv_prefill, flush_ring, gdn_decode

H, HV, K, V = 2, 4, 16, 32
C = 2 * H * K + HV * V
every_rule = pytest.mark.parametrize("rule", ["gdn", "kda", "lightning"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def same(actual, expected):
    assert_close(actual, expected, rtol=1e-10, atol=1e-10)


def decode_token(rule, call, t, state, **options):
    per_token = "qkv" if rule == "lightning" else ("q", "k", "v", "g", "beta")
    token = {"g": call["g"]} | {name: call[name][t : t + 1] for name in per_token}
    return getattr(pla.reference, f"{rule}_decode")(**token, state=state, **options)


@every_rule
def test_steps_equal_one_prefill(rule):
    call = random_call(rule, [9])
    out, final = run_reference(rule, call)
    same(torch.cat([decode_token(rule, call, t, call["state"]) for t in range(9)]), out)
    same(call["state"], final)


@every_rule
@pytest.mark.parametrize(("capacity", "key_heads"), [(1, None), (3, None), (16, None), (11, H)])
def test_a_ring_writes_the_pool_once_a_cycle_and_changes_no_result(rule, capacity, key_heads):
    call = random_call(rule, [19])
    out, final = run_reference(rule, call)
    state = call["state"]
    ring = UpdateRing.for_pool(state, rule, capacity, key_heads=key_heads)
    assert ring.keys.shape[1:3] == (key_heads or HV, capacity)
    for t in range(19):
        before = state.clone()
        same(decode_token(rule, call, t, state, ring=ring)[0], out[t])
        assert (ring.fill == (t + 1) % (capacity + 1)).all()
        assert torch.equal(state, before) == bool(ring.fill.all())
    flush_ring(state, ring)
    same(state, final)
    assert not ring.fill.any()


@pytest.mark.parametrize(("fill", "entry"), [(-4, 1.0), (0, 1.0), (1, 0.5 + 6), (2, 6.5 / 4 + 35), (99, 6.5 / 4 + 35)])
def test_a_flush_replays_entries_oldest_first_and_clamps_the_count(fill, entry):
    state = torch.ones(2, 1, 16, 16)
    ring = UpdateRing.for_pool(state, "gdn", 2)
    for j, (decay, update, key) in enumerate([(0.5, 2.0, 3.0), (0.25, 5.0, 7.0)]):
        ring.decays[:, :, j], ring.updates[:, :, j], ring.keys[:, :, j] = decay, update, key
    ring.fill[:] = fill
    flush_ring(state, ring, slots=torch.tensor([1, -1, 2]))
    assert [row.unique().tolist() for row in state] == [[1.0], [entry]]
    assert ring.fill.flatten().tolist() == [fill, 0]


def test_decode_routes_rows_and_leaves_padding_alone():
    call = random_call("gdn", [1, 1, 1])
    out, final = run_reference("gdn", call)
    del call["cu_seqlens"]
    state, side = call["state"].clone(), torch.ones(2, HV, V, K, dtype=torch.float64)
    routes = {"slots": torch.tensor([0, 1, 2]), "final_slots": torch.tensor([1, 0, -1])}
    result = gdn_decode(**call, **routes, final_state=side, slot_zero_is_padding=True)
    assert not result[0].any()
    same(result[1:], out[1:])
    same(side, torch.stack([final[1], torch.ones_like(final[1])]))
    assert torch.equal(call["state"], state)


def torch_conv(x, history, conv):
    return silu(conv1d(torch.cat([history, x.T], 1), conv.weight[:, None], conv.bias, groups=len(history))).T


@pytest.mark.parametrize("bias", [False, True])
def test_the_packed_convolution_is_pytorchs_for_each_sequence(bias):
    x, before = randn(14, C), randn(4, C, 3)
    conv = Conv(randn(C, 4), before.clone(), randn(C) if bias else None)
    out = causal_conv_prefill(
        x,
        conv,
        cu_seqlens=torch.tensor([0, 7, 9, 9, 12]),
        slots=torch.tensor([2, 0, 1, -1]),
        has_initial_state=torch.tensor([False, True, True, True]),
    )
    same(out[:7], torch_conv(x[:7], torch.zeros_like(before[2]), conv))
    same(out[7:9], torch_conv(x[7:9], before[0], conv))
    assert not out[9:].any()
    assert torch.equal(
        conv.state, torch.stack([torch.cat([before[0, :, 2:], x[7:9].T], 1), before[1], x[4:7].T, before[3]])
    )


@pytest.mark.parametrize("rule", ["gdn", "kda"])
@pytest.mark.parametrize(("activation", "function"), [("silu", silu), ("sigmoid", torch.sigmoid)])
def test_layer_steps_equal_the_three_layers_over_the_whole_sequence(rule, activation, function):
    call, x, weight, gate = random_call(rule, [6]), randn(6, C), randn(V), randn(6, HV, V)
    conv = Conv(randn(C, 4), randn(1, C, 3), randn(C))
    q, k, v = torch_conv(x, conv.state[0], conv).split([H * K, H * K, HV * V], 1)
    convolved = {"q": q.view(6, H, K), "k": k.view(6, H, K), "v": v.view(6, HV, V), "normalize_qk": True}
    out, final = run_reference(rule, call | convolved)
    expected = rms_norm(out, (V,), weight, 1e-3) * function(gate)

    step = getattr(pla.reference, f"{rule}_layer_step")
    for t in (slice(t, t + 1) for t in range(6)):
        norm = GatedNorm(weight, gate[t], 1e-3, activation)
        same(step(x[t], call["g"][t], call["beta"][t], call["state"], conv, normalize_qk=True, norm=norm), expected[t])
    same(call["state"], final)
    assert torch.equal(conv.state[0], x[3:].T)
