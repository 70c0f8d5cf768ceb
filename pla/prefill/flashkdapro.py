"""The original PLA's KDA prefill."""

from pla.compat.original.flashkdapro import flashkda_fwd

__all__ = ["flashkda_fwd"]
