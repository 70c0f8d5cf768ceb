"""The original PLA's KDA decode and fused layer step."""

from pla.compat.original.kda import fused_kda_decode_mega_forward, fused_recurrent_kda

__all__ = ["fused_kda_decode_mega_forward", "fused_recurrent_kda"]
