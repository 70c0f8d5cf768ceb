"""Launches a prefill call that is like an earlier one: only its addresses and its counts may differ."""

from pla._contract import PrefillCall
from pla.kernels.cuda import prefill_launch


def can_relaunch(call: PrefillCall) -> bool:
    """With fewer than two tokens, the back end takes a token stride that is not aligned."""
    return call.q.shape[0] > 1


def relaunch(call: PrefillCall) -> bool:
    """Returns False, having done nothing, if an address is not aligned this time."""
    addresses = call.q.data_ptr() | call.k.data_ptr() | call.v.data_ptr()
    for tensor in (call.g if call.rule == "kda" else None, call.initial.pool, call.final.pool, call.checkpoint.pool):
        if tensor is not None:
            addresses |= tensor.data_ptr()
    if addresses % 16:
        return False
    prefill_launch.run(call)
    return True
