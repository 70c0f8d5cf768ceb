"""What happens to the raw projections before the recurrence."""

import torch
from einops import rearrange
from torch import Tensor
from torch.nn.functional import softplus

from pla._options import NORM_EPSILON, Gate


def normalize(x: Tensor) -> Tensor:
    return x / torch.sqrt((x * x).sum(-1, keepdim=True) + NORM_EPSILON)


def activate_decay(g: Tensor, gate: Gate) -> Tensor:
    """Raw `[T, HV, K or 1]` to a natural-log decay of the same shape."""
    x = g + gate.dt_bias.to(g.dtype).reshape(g.shape[1:])
    rate = rearrange(gate.A_log.to(g.dtype).exp(), "h -> h 1")
    if gate.lower_bound is None:
        return -rate * softplus(x, gate.softplus_beta, gate.softplus_threshold)
    return gate.lower_bound * torch.sigmoid(rate * x)


def activate_beta(beta: Tensor, gate: Gate) -> Tensor:
    return gate.beta_scale * torch.sigmoid(beta)
