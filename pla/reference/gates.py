"""What happens to the raw projections before the recurrence."""

import torch
from einops import rearrange, repeat
from torch import Tensor
from torch.nn.functional import softplus

from pla._contract import DecodeCall, PrefillCall, VerifyCall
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


def scan_operands(
    call: PrefillCall | DecodeCall | VerifyCall, projections: tuple[Tensor, ...], tokens: slice | Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """q, k, v, g and beta of these tokens as the recurrence takes them: float64, activated, one per value head."""
    q, k, v = (x.double() for x in projections)
    if call.normalize_qk:
        q, k = normalize(q), normalize(k)
    q, k = (repeat(x, "t h k -> t (h group) k", group=v.shape[1] // x.shape[1]) for x in (q, k))

    if call.beta is None:
        return call.scale * q, k, v, repeat(call.g.double(), "h -> t h 1", t=len(v)), None
    g, beta = torch.atleast_3d(call.g[tokens].double()), call.beta[tokens].double()
    if call.gate is not None:
        g, beta = activate_decay(g, call.gate), activate_beta(beta, call.gate)
    return call.scale * q, k, v, g, beta
