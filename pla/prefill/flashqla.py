"""The original PLA's GDN prefill."""

from pla.compat.original.flashqla import chunk_gated_delta_rule_fwd, gdn_prefill_packed_qkv_fwd

__all__ = ["chunk_gated_delta_rule_fwd", "gdn_prefill_packed_qkv_fwd"]
