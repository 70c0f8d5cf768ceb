"""Pure PyTorch, float64 inside. These functions define what `pla.kernels` computes."""

from pla._options import Checkpoints, Gate
from pla.reference.operators import gdn_prefill, kda_prefill, lightning_prefill
from pla.reference.prefill import token_by_token

__all__ = ["Checkpoints", "Gate", "gdn_prefill", "kda_prefill", "lightning_prefill", "token_by_token"]
