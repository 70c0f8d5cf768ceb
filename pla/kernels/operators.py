"""The public operators: check the call, choose a back end, run it."""

from torch import Tensor

from pla._contract import check_prefill
from pla._options import Checkpoints, Gate
from pla.kernels.dispatch import choose_backend


def gdn_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    final_slots: Tensor | None = None,
    checkpoints: Checkpoints | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
) -> Tensor:
    """Gated DeltaNet over packed sequences. Returns the output `[T, HV, V]` and updates `state` in place.

    Per value head and token:  S = S * exp(g);  S += outer(beta * (v - S k), k);  o = scale * S q.

    Args:
        q, k: `[T, H, K]`. Value head j reads head `j // (HV / H)`.
        v: `[T, HV, V]`, in the dtype of q and k.
        g, beta: `[T, HV]`: the natural-log decay (<= 0) and the write strength (in [0, 2]), or raw with `gate`.
        state: the pool `[slots, HV, V, K]`, in any layout. None starts every sequence from zero.
        cu_seqlens: `[N + 1]` token offsets, on the device. None means one sequence.
        slots: `[N]` rows of the pool (default n). A slot outside it is padding: zero output, no state touched.
        has_initial_state: `[N]` bool. False starts from zero, whatever the row holds.
        final_state, final_slots: another pool (default `state`) and other rows (default `slots`) for the result.
        checkpoints: states to save on the way.
        gate: activates raw `g` and `beta` in the kernel.
        normalize_qk: divides q and k by `sqrt(sum(x * x) + 1e-6)`.
        scale: defaults to `K ** -0.5`.
        out: where to write the output. Rows that belong to no sequence become zero.
        slot_zero_is_padding: treats slot 0 as padding too, as vLLM does.

    Raises:
        TypeError, ValueError: for a bad call, before anything is written.
    """
    call = check_prefill(
        "gdn", q, k, v, g, beta, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=gate, normalize_qk=normalize_qk, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip
    choose_backend(call).prefill(call)
    return call.out
