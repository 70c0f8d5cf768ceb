"""Calls in FLA's convention, and how the adapters' tests look at results."""

import torch
from torch.nn.functional import logsigmoid, normalize


def batched_call(rule, batch, length, *, sequences=None, dims=(16, 32), dtype=torch.float32, device="cpu"):
    """Activated gates and a `[N, HV, K, V]` state. K and V differ by default, so that a wrong layout cannot pass."""
    generator = torch.Generator().manual_seed(0)

    def randn(*shape):
        return torch.randn(shape, generator=generator).to(device)

    heads, value_heads = (4, 4) if rule == "lightning" else (2, 4)
    key_dim, value_dim = dims
    call = {
        "q": randn(batch, length, heads, key_dim).to(dtype),
        "k": normalize(randn(batch, length, heads, key_dim), dim=-1).to(dtype),
        "v": randn(batch, length, value_heads, value_dim).to(dtype),
        "initial_state": randn(sequences or batch, value_heads, key_dim, value_dim),
        "output_final_state": True,
    }
    if rule == "lightning":
        return call | {"layer_idx": 11, "num_layers": 12}
    g = logsigmoid(randn(batch, length, value_heads, *[key_dim] * (rule == "kda"))) / 16
    return call | {"g": g, "beta": randn(batch, length, value_heads).sigmoid()}


def names_of(calls):
    return [f"{call.rule}_{type(call).__name__.removesuffix('Call').lower()}" for call in calls]


def relative_error(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
