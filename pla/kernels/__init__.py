"""The operators for serving. Each call runs on the best back end that supports it."""

from pla._options import Checkpoints, Conv, Gate, GatedNorm, LatentCache, Records, SplitConv, UpdateRing
from pla.kernels.dispatch import use_backend
from pla.kernels.errors import BackendUnavailableError, UnsupportedCallError
from pla.kernels.operators import (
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
    mla_decode,
    mla_splitk_reduce,
)

__all__ = [
    "BackendUnavailableError",
    "Checkpoints",
    "Conv",
    "Gate",
    "GatedNorm",
    "LatentCache",
    "Records",
    "SplitConv",
    "UnsupportedCallError",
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
    "mla_decode",
    "mla_splitk_reduce",
    "use_backend",
]
