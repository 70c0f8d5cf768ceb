"""The original PLA's GDN decode on a v-last pool."""

from pla.compat.original.v_last import fused_sigmoid_gating_delta_rule, fused_sigmoid_gating_delta_rule_forward

__all__ = ["fused_sigmoid_gating_delta_rule", "fused_sigmoid_gating_delta_rule_forward"]
