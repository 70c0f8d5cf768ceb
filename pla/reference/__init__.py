"""Pure PyTorch, float64 inside. These functions define what `pla.kernels` computes."""

from pla._options import Checkpoints, Conv, Gate, GatedNorm, UpdateRing
from pla.reference.operators import (
    causal_conv_prefill,
    flush_ring,
    gdn_decode,
    gdn_layer_step,
    gdn_prefill,
    kda_decode,
    kda_layer_step,
    kda_prefill,
    lightning_decode,
    lightning_prefill,
)
from pla.reference.prefill import token_by_token

__all__ = [
    "Checkpoints",
    "Conv",
    "Gate",
    "GatedNorm",
    "UpdateRing",
    "causal_conv_prefill",
    "flush_ring",
    "gdn_decode",
    "gdn_layer_step",
    "gdn_prefill",
    "kda_decode",
    "kda_layer_step",
    "kda_prefill",
    "lightning_decode",
    "lightning_prefill",
    "token_by_token",
]
