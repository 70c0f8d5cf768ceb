"""The original PLA's GDN and KDA decode, on a k-last pool."""

from pla.compat.original.k_last import (
    fused_sigmoid_gating_delta_rule_forward_k_last,
    fused_sigmoid_gating_delta_rule_forward_k_last_packed,
)

__all__ = ["fused_sigmoid_gating_delta_rule_forward_k_last", "fused_sigmoid_gating_delta_rule_forward_k_last_packed"]
