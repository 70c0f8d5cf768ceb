"""Pure PyTorch, float64 inside. These functions define what `pla.kernels` computes."""

from pla._options import Checkpoints, Conv, Gate, GatedNorm, Records, SplitConv, UpdateRing
from pla.reference.operators import (
    causal_conv_prefill,
    commit_drafts,
    flush_ring,
    gdn_decode,
    gdn_layer_step,
    gdn_prefill,
    gdn_verify,
    kda_decode,
    kda_layer_step,
    kda_prefill,
    kda_verify,
    lightning_decode,
    lightning_prefill,
    lightning_verify,
)
from pla.reference.prefill import token_by_token

__all__ = [
    "Checkpoints",
    "Conv",
    "Gate",
    "GatedNorm",
    "Records",
    "SplitConv",
    "UpdateRing",
    "causal_conv_prefill",
    "commit_drafts",
    "flush_ring",
    "gdn_decode",
    "gdn_layer_step",
    "gdn_prefill",
    "gdn_verify",
    "kda_decode",
    "kda_layer_step",
    "kda_prefill",
    "kda_verify",
    "lightning_decode",
    "lightning_prefill",
    "lightning_verify",
    "token_by_token",
]
