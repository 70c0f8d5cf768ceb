"""A bad decode, layer step, flush or convolution raises before anything is written, and names the argument."""

import math
import re
from dataclasses import replace

import pytest
import torch

import pla.kernels
import pla.reference
from pla.reference import UpdateRing
from validation.conv.recipe import ConvRecipe
from validation.decode.flush import Flush
from validation.decode.recipe import Step
from validation.harness.arguments import bits, named_tensors
from validation.harness.definitions import Random
from validation.prefill.options import has_initial_state, raw_gates

N, HV, K, V, L, ROWS = 3, 4, 16, 32, 5, 4
C = 2 * 2 * K + HV * V
SHAPE = {"heads": (2, HV), "dims": (K, V), "requests": N, "capacity": L}
RECIPES = {
    "gdn_decode": Step("gdn", **SHAPE).but(raw_gates()),
    "kda_decode": Step("kda", **SHAPE).but(raw_gates()),
    "lightning_decode": Step("lightning", **SHAPE),
    "gdn_layer_step": Step("gdn", layer=True, **SHAPE).but(raw_gates()),
    "kda_layer_step": Step("kda", layer=True, **SHAPE).but(raw_gates()),
    "flush_ring": Flush("kda", **SHAPE),
    "causal_conv_prefill": ConvRecipe(lengths=(5, 1, 2), channels=C).but(has_initial_state(1, 0, 1)),
}
WRITTEN = ("out", "state", "conv.state", "ring.keys", "ring.updates", "ring.decays", "ring.fill")


@pytest.fixture(params=[pla.kernels, pla.reference], ids=["kernels", "reference"])
def module(request):
    with pla.kernels.use_backend("reference"):
        yield request.param


def good_call(operator):
    return RECIPES[operator](Random(operator, torch.device("cpu")))


def assert_refused(module, operator, name, value, error, blamed=None):
    """The good call goes first, so that nothing remembered from it may let the bad one through."""
    getattr(module, operator)(**good_call(operator))
    good = good_call(operator)
    before = {key: bits(x).clone() for key, x in named_tensors(good).items()}
    argument, _, field = name.partition(".")
    with pytest.raises(error, match=rf"^{blamed or re.escape(name)}: expected .*got "):
        getattr(module, operator)(**good | {argument: replace(good[argument], **{field: value}) if field else value})
    assert all(torch.equal(bits(x), before[key]) for key, x in named_tensors(good).items())


@pytest.mark.parametrize("operator", RECIPES)
def test_every_tensor_is_checked(module, operator):
    for name, x in named_tensors(good_call(operator)).items():
        assert_refused(module, operator, name, x.tolist(), TypeError)
        assert_refused(module, operator, name, x.to(torch.int16), TypeError)
        assert_refused(module, operator, name, x[None], ValueError)
        # The first tensor sets the device, so the next one is blamed.
        assert_refused(module, operator, name, x.to("meta"), ValueError, blamed=r"[\w.]+")
        if x.is_floating_point():
            assert_refused(module, operator, name, x.clone().requires_grad_(), ValueError)
        if name in WRITTEN:
            assert_refused(module, operator, name, x[:1].expand_as(x), ValueError)


def ring(rule="gdn", rows=ROWS, dtype=torch.float32):
    return UpdateRing.for_pool(torch.zeros(rows, HV, V, K, dtype=dtype), rule, L)


@pytest.mark.parametrize(
    ("operator", "name", "value", "error", "blamed"),
    [
        ("gdn_decode", "state", None, TypeError, None),
        ("gdn_decode", "state", torch.zeros(ROWS, HV, K, V), ValueError, None),
        ("gdn_decode", "g", torch.zeros(N, HV, K), ValueError, None),
        ("kda_decode", "g", torch.zeros(N, HV), ValueError, None),
        ("lightning_decode", "g", torch.zeros(N, HV), ValueError, None),
        ("gdn_decode", "slots", torch.zeros(N + 1, dtype=torch.int32), ValueError, None),
        ("gdn_decode", "pdl", 1, TypeError, None),
        ("gdn_decode", "scale", math.nan, ValueError, None),
        ("gdn_decode", "ring", "ring", TypeError, None),
        ("gdn_decode", "ring", ring("kda"), ValueError, "ring.decays"),
        ("kda_decode", "ring", ring("gdn"), ValueError, "ring.decays"),
        ("gdn_decode", "ring", ring(rows=ROWS - 1), ValueError, "ring.keys"),
        ("gdn_decode", "ring", ring(dtype=torch.float64), TypeError, "ring.keys"),
        ("gdn_decode", "ring.keys", torch.zeros(ROWS, HV, 17, K), ValueError, None),
        ("gdn_decode", "ring.keys", torch.zeros(ROWS, HV, 0, K), ValueError, None),
        ("gdn_decode", "ring.keys", torch.zeros(ROWS, 1, L, K), ValueError, None),
        ("gdn_layer_step", "ring.keys", torch.zeros(ROWS, 1, L, K), ValueError, None),
        ("gdn_decode", "ring.updates", torch.zeros(ROWS, HV, L - 1, V), ValueError, None),
        ("gdn_decode", "ring.fill", torch.zeros(ROWS, HV, dtype=torch.int64), TypeError, None),
        ("gdn_decode", "final_state", torch.zeros(ROWS, HV, V, K), ValueError, "ring"),
        ("gdn_decode", "final_slots", torch.arange(N), ValueError, "ring"),
        ("gdn_layer_step", "x", torch.zeros(N, C + 1), ValueError, None),
        ("gdn_layer_step", "x", torch.zeros(N, HV * V), ValueError, None),
        ("gdn_layer_step", "x", torch.zeros(N, 2 * 3 * K + HV * V), ValueError, None),
        ("gdn_layer_step", "state", torch.zeros(ROWS, HV, V, 24), ValueError, None),
        ("gdn_layer_step", "conv", None, TypeError, None),
        ("gdn_layer_step", "conv.weight", torch.zeros(C, 3), ValueError, None),
        ("gdn_layer_step", "conv.weight", torch.zeros(3, C // 3, 4), ValueError, None),  # v is wider than q and k
        ("causal_conv_prefill", "conv.weight", torch.zeros(3, C // 3, 4), ValueError, None),
        ("gdn_layer_step", "conv.state", torch.zeros(ROWS, 3, C), ValueError, None),
        ("gdn_layer_step", "conv.state", torch.zeros(ROWS + 1, C, 3), ValueError, None),
        ("kda_layer_step", "norm", True, TypeError, None),
        ("kda_layer_step", "norm.eps", 0.0, ValueError, None),
        ("kda_layer_step", "norm.activation", "gelu", ValueError, None),
        ("kda_layer_step", "norm.weight", torch.zeros(HV * V), ValueError, None),
        ("flush_ring", "ring", None, TypeError, None),
        ("flush_ring", "ring.keys", torch.zeros(ROWS, 0, L, K), ValueError, None),
        ("flush_ring", "ring.keys", torch.zeros(ROWS, HV - 1, L, K), ValueError, None),
        ("flush_ring", "ring.decays", torch.zeros(ROWS, HV, L, 2), ValueError, None),
        ("flush_ring", "slot_zero_is_padding", 1, TypeError, None),
        ("causal_conv_prefill", "conv.bias", torch.zeros(C + 1), ValueError, None),
        ("causal_conv_prefill", "cu_seqlens", torch.zeros(0, dtype=torch.int32), ValueError, None),
        ("causal_conv_prefill", "out", torch.zeros(8, C), TypeError, None),
    ],
)
def test_a_bad_argument_is_named(module, operator, name, value, error, blamed):
    assert_refused(module, operator, name, value, error, blamed)


@pytest.mark.parametrize(
    ("rule", "capacity", "error", "name"),
    [
        ("mamba", 7, ValueError, "rule"),
        ("gdn", 0, ValueError, "capacity"),
        ("gdn", 17, ValueError, "capacity"),
        ("gdn", True, TypeError, "capacity"),
    ],
)
def test_a_ring_that_cannot_be_made(rule, capacity, error, name):
    with pytest.raises(error, match=f"^{name}: expected .*got "):
        UpdateRing.for_pool(torch.zeros(ROWS, HV, V, K), rule, capacity)


@pytest.mark.parametrize(
    ("key_heads", "error"), [(0, ValueError), (HV - 1, ValueError), (2 * HV, ValueError), (True, TypeError)]
)
def test_key_heads_must_divide_the_value_heads(key_heads, error):
    with pytest.raises(error, match=r"^key_heads: expected"):
        UpdateRing.for_pool(torch.zeros(ROWS, HV, V, K), "gdn", key_heads=key_heads)


def test_only_a_ring_with_shared_keys_has_its_entries_outside_its_heads():
    own, shared = (UpdateRing.for_pool(torch.zeros(ROWS, 6, V, K), "kda", key_heads=heads) for heads in (None, 2))
    for name in ("keys", "updates", "decays"):
        assert getattr(own, name).is_contiguous()
        assert getattr(shared, name).transpose(1, 2).is_contiguous()
