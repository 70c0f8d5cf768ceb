"""The public signatures of the reference."""

from torch import Tensor

from pla._contract import check_prefill
from pla._options import Checkpoints, Gate
from pla.reference.prefill import prefill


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
    """Gated DeltaNet: `g` is `[T, HV]`. The arguments are those of `pla.kernels.gdn_prefill`."""
    call = check_prefill(
        "gdn", q, k, v, g, beta, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=gate, normalize_qk=normalize_qk, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip
    prefill(call)
    return call.out


def kda_prefill(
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
    """Kimi Delta Attention: as `gdn_prefill`, with a decay for each key channel, `g` of `[T, HV, K]`."""
    call = check_prefill(
        "kda", q, k, v, g, beta, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=gate, normalize_qk=normalize_qk, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip
    prefill(call)
    return call.out


def lightning_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor | None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    final_state: Tensor | None = None,
    final_slots: Tensor | None = None,
    checkpoints: Checkpoints | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
) -> Tensor:
    """Lightning attention: as `gdn_prefill`, with a constant decay `g` of `[HV]` and no delta correction."""
    call = check_prefill(
        "lightning", q, k, v, g, None, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=None, normalize_qk=False, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip
    prefill(call)
    return call.out
