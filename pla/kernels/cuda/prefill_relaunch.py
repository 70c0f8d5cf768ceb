"""Launches a prefill call that is like an earlier one: only its addresses and its counts may differ."""

from pla._contract import PrefillCall
from pla.kernels.cuda import prefill_launch
from pla.kernels.cuda.alignment import has_aligned_rows
from pla.kernels.cuda.template import Template
from pla.kernels.dtypes import without_float64_gates


def can_relaunch(call: PrefillCall) -> bool:
    """Only on the caller's own tensors. With one token, the back end takes a token stride that is not aligned."""
    return call.q.shape[0] > 1 and has_aligned_rows(call.out) and without_float64_gates(call) is call


class Relaunch:
    """Serves calls with the settings, strides and dtypes of one that the back end has run. Keeps no tensor."""

    def __init__(self, call: PrefillCall) -> None:
        # Whether a pool's row 0 is reserved depends on its address.
        reserved = ("final.first", "checkpoint.first")
        self._operands = Template(prefill_launch.OPERANDS, prefill_launch.pack_operands(call), reserved)

    def __call__(self, call: PrefillCall) -> bool:
        """Returns False, having done nothing, if an address is not aligned this time."""
        initial, final, checkpoint, gate = call.initial, call.final, call.checkpoint, call.gate
        tensors = (
            call.q, call.k, call.v, call.out, call.g, call.beta, call.cu_seqlens, call.has_initial_state,
            initial.pool, initial.slots, final.pool, final.slots, checkpoint.pool, checkpoint.slots,
            call.checkpoint_positions, *((None, None) if gate is None else (gate.A_log, gate.dt_bias)),
        )  # fmt: skip
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        q, k, v, out, g, _, _, _, initial_pool, _, final_pool, _, checkpoint_pool, _, _, _, _ = addresses
        if (q | k | v | out | initial_pool | final_pool | checkpoint_pool | (g if call.rule == "kda" else 0)) % 16:
            return False
        values = (*addresses[:12], final.first, *addresses[12:14], checkpoint.first, *addresses[14:])
        prefill_launch.launch(call, self._operands.fill(values))
        return True
