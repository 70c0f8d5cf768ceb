"""Valid keyword arguments for the prefill operators, in float64 unless asked otherwise."""

from itertools import accumulate

import torch
from torch.nn.functional import logsigmoid, normalize

import pla.reference

REFERENCES = {
    "gdn": pla.reference.gdn_prefill,
    "kda": pla.reference.kda_prefill,
    "lightning": pla.reference.lightning_prefill,
}


def random_call(rule, lengths, *, heads=2, value_heads=4, key_dim=16, value_dim=32, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape):
        return torch.randn(shape, generator=generator, dtype=dtype)

    tokens = sum(lengths)
    decay_shape = {"gdn": (tokens, value_heads), "kda": (tokens, value_heads, key_dim), "lightning": (value_heads,)}
    call = {
        "q": randn(tokens, heads, key_dim),
        "k": normalize(randn(tokens, heads, key_dim), dim=-1),
        "v": randn(tokens, value_heads, value_dim),
        "g": logsigmoid(randn(*decay_shape[rule])) / 16,
        "state": randn(len(lengths), value_heads, value_dim, key_dim),
        "cu_seqlens": torch.tensor([0, *accumulate(lengths)]),
    }
    if rule != "lightning":
        call["beta"] = 2 * randn(tokens, value_heads).sigmoid()
    return call


def run_reference(rule, call):
    """Returns the output and the final states, and leaves the call's own pool as it was."""
    state = call["state"].clone()
    return REFERENCES[rule](**call | {"state": state}), state
