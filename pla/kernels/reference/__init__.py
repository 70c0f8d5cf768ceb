"""`pla.reference` as a back end. It serves every call on every device, and reads offsets and slots on the host."""

from collections.abc import Callable
from typing import Any

import torch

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
from pla.reference.commit import commit
from pla.reference.conv import conv_prefill
from pla.reference.decode import decode, flush
from pla.reference.mla import attend, merge_partitions
from pla.reference.prefill import prefill
from pla.reference.verify import verify

_RUNNERS: dict[type, Callable[[Any], None]] = {
    PrefillCall: prefill,
    DecodeCall: decode,
    FlushCall: flush,
    ConvCall: conv_prefill,
    VerifyCall: verify,
    CommitCall: commit,
    MlaCall: attend,
    ReduceCall: merge_partitions,
}


def require(device: torch.device) -> None:
    return None


def declines(call: Call) -> str | None:
    return None


def load(call: Call) -> None:
    return None


def run(call: Call) -> None:
    _RUNNERS[type(call)](call)
