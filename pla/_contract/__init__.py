"""The one contract check behind every back end, and the checked calls that it hands them.

Each `check_*` raises `TypeError` or `ValueError` for a bad call, and allocates `out` if there is none.
"""

from pla._contract.commit import CommitCall, check_commit
from pla._contract.conv import ConvCall, check_conv_prefill
from pla._contract.decode import DecodeCall, FlushCall, check_decode, check_flush, check_layer_step
from pla._contract.mla import MlaCall, ReduceCall, check_mla_decode, check_splitk_reduce
from pla._contract.prefill import PrefillCall, check_prefill
from pla._contract.shared import NO_ROWS, Rows, Rule
from pla._contract.verify import VerifyCall, check_verify

Call = PrefillCall | DecodeCall | FlushCall | ConvCall | VerifyCall | CommitCall | MlaCall | ReduceCall

__all__ = [
    "NO_ROWS",
    "Call",
    "CommitCall",
    "ConvCall",
    "DecodeCall",
    "FlushCall",
    "MlaCall",
    "PrefillCall",
    "ReduceCall",
    "Rows",
    "Rule",
    "VerifyCall",
    "check_commit",
    "check_conv_prefill",
    "check_decode",
    "check_flush",
    "check_layer_step",
    "check_mla_decode",
    "check_prefill",
    "check_splitk_reduce",
    "check_verify",
]
