"""The recurrence a chunk at a time, as the kernels compute it.

With S the state entering a chunk and D[i, j] the decay from token j to token i (j = -1 is the chunk's start):

    u[i] = beta[i] * (v[i] - S (D[i, -1] k[i]) - sum over j < i of (k[i] . D[i, j] k[j]) u[j])
    o[i] = S (D[i, -1] q[i]) + sum over j <= i of (q[i] . D[i, j] k[j]) u[j]
    S'   = S D[last, -1] + sum over j of outer(u[j], D[last, j] k[j])

The first line is a unit lower-triangular system in u.
"""

import torch
from einops import einsum, rearrange
from torch import Tensor

CHUNK = 64


def scan(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    """Takes and returns what `recurrence.scan` does."""
    out = torch.empty_like(v)
    for start in range(0, len(v), CHUNK):
        span = slice(start, start + CHUNK)
        out[span], state = _step(q[span], k[span], v[span], g[span], None if beta is None else beta[span], state)
    return out, state


def _step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, state: Tensor) -> tuple[Tensor, Tensor]:
    q, k, v, g = (rearrange(x, "t h d -> h t d") for x in (q, k, v, g))
    from_start = g.cumsum(1).exp()
    between = _decay_between(g)

    u = v
    if beta is not None:
        beta = rearrange(beta, "t h -> h t 1")
        residual = v - (k * from_start) @ state.mT
        u = torch.linalg.solve_triangular(
            beta * _scores(k, k, between), beta * residual, upper=False, unitriangular=True
        )
    out = (q * from_start) @ state.mT + _scores(q, k, between) @ u
    state = state * from_start[:, -1:] + u.mT @ (k * between[:, -1])
    return rearrange(out, "h t v -> t h v"), state


def _decay_between(g: Tensor) -> Tensor:
    """D as `[HV, i, j, K or 1]`. Each span is summed on its own: a difference of running sums fails on -inf."""
    token = torch.arange(g.shape[1], device=g.device)
    later = rearrange(token[:, None] > token, "i j -> i j 1")
    return torch.where(later, rearrange(g, "h i k -> h i 1 k"), 0).cumsum(1).exp()


def _scores(x: Tensor, k: Tensor, between: Tensor) -> Tensor:
    """`x[i] . D[i, j] k[j]` for j <= i, and zero above the diagonal."""
    if between.shape[-1] == 1:
        return (x @ k.mT * between[..., 0]).tril()
    return einsum(x, between * k[:, None], "h i k, h i j k -> h i j").tril()
