"""The definition: one token at a time."""

import torch
from einops import einsum
from torch import Tensor


def step(
    q: Tensor,  # [..., K], already scaled
    k: Tensor,  # [..., K]
    v: Tensor,  # [..., V]
    g: Tensor,  # [..., K] for KDA, otherwise [..., 1]
    beta: Tensor | None,  # [...]; None for Lightning, which has no delta correction
    state: Tensor,  # [..., V, K]
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the new state, and the update u."""
    state = state * g[..., None, :].exp()
    u = v if beta is None else beta[..., None] * (v - einsum(state, k, "... v k, ... k -> ... v"))
    state = state + einsum(u, k, "... v, ... k -> ... v k")
    return einsum(state, q, "... v k, ... k -> ... v"), state, u


def scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    """One sequence, whose inputs lead with `[T, HV]`. Returns the output `[T, HV, V]` and the final state."""
    out = torch.empty_like(v)
    for t in range(len(v)):
        out[t], state, _ = step(q[t], k[t], v[t], g[t], None if beta is None else beta[t], state)
    return out, state
