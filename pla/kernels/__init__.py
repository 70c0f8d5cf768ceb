"""The operators for serving. Each call runs on the best back end that supports it."""

from pla._options import Checkpoints, Conv, Gate, GatedNorm, UpdateRing
from pla.kernels.dispatch import use_backend
from pla.kernels.errors import BackendUnavailableError, UnsupportedCallError
from pla.kernels.operators import (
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

__all__ = [
    "BackendUnavailableError",
    "Checkpoints",
    "Conv",
    "Gate",
    "GatedNorm",
    "UnsupportedCallError",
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
    "use_backend",
]
