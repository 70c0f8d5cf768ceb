"""The original PLA's KDA verify and commit for SGLang."""

from pla.compat.original.kda_mtp_sglang import commit_kda_replayssm_after_verify, fused_kda_decode_mtp_dspark

__all__ = ["commit_kda_replayssm_after_verify", "fused_kda_decode_mtp_dspark"]
