"""The definition: one sequence, one token at a time."""

import torch
from einops import einsum
from torch import Tensor


def scan(
    q: Tensor,  # [T, HV, K], already scaled
    k: Tensor,  # [T, HV, K]
    v: Tensor,  # [T, HV, V]
    g: Tensor,  # [T, HV, K] for KDA, otherwise [T, HV, 1]
    beta: Tensor | None,  # [T, HV]; None for Lightning, which has no delta correction
    state: Tensor,  # [HV, V, K]
) -> tuple[Tensor, Tensor]:
    """Returns the output `[T, HV, V]` and the final state."""
    out = torch.empty_like(v)
    for t in range(len(v)):
        state = state * g[t, :, None, :].exp()
        u = v[t] if beta is None else beta[t, :, None] * (v[t] - einsum(state, k[t], "h v k, h k -> h v"))
        state = state + einsum(u, k[t], "h v, h k -> h v k")
        out[t] = einsum(state, q[t], "h v k, h k -> h v")
    return out, state
