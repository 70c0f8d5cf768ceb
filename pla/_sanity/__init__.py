"""`PLA_SANITY_CHECK`: the mistakes that the contract lets through, because finding them takes time or device memory."""

from collections.abc import Callable
from typing import Any

from pla._contract import (
    Call,
    CommitCall,
    ConvCall,
    DecodeCall,
    FlushCall,
    MlaCall,
    PrefillCall,
    ReduceCall,
    VerifyCall,
)
from pla._sanity import calls, drafts, mla
from pla._sanity.aliasing import check_aliasing

_VALUE_CHECKS: dict[type, Callable[[Any], None]] = {
    PrefillCall: calls.check_prefill,
    DecodeCall: calls.check_decode,
    FlushCall: calls.check_flush,
    ConvCall: calls.check_conv,
    VerifyCall: drafts.check_verify,
    CommitCall: drafts.check_commit,
    MlaCall: mla.check_mla,
    ReduceCall: mla.check_reduce,
}


def check_values(call: Call) -> None:
    """Reads device memory, so it waits for the GPU and cannot be captured."""
    _VALUE_CHECKS[type(call)](call)


__all__ = ["check_aliasing", "check_values"]
