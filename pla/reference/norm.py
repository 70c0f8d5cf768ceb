"""The gated RMSNorm behind the recurrence."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from pla._options import GatedNorm


def gated_rms_norm(o: Tensor, gate: Tensor, norm: GatedNorm) -> Tensor:
    """`gate` is the part of `norm.gate` that belongs to `o`."""
    activation = silu if norm.activation == "silu" else torch.sigmoid
    return o * torch.rsqrt((o * o).mean(-1, keepdim=True) + norm.eps) * norm.weight.double() * activation(gate.double())
