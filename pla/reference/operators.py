"""The public signatures of the reference."""

from torch import Tensor

from pla._contract import check_conv_prefill, check_decode, check_flush, check_layer_step, check_prefill
from pla._options import Checkpoints, Conv, Gate, GatedNorm, UpdateRing
from pla.reference.conv import conv_prefill
from pla.reference.decode import decode, flush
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


def gdn_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    final_state: Tensor | None = None,
    final_slots: Tensor | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    ring: UpdateRing | None = None,
    pdl: bool | None = None,
) -> Tensor:
    """Defines `pla.kernels.gdn_decode`."""
    call = check_decode(
        "gdn", q, k, v, g, beta, state,
        slots=slots, final_state=final_state, final_slots=final_slots, gate=gate, normalize_qk=normalize_qk,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip
    decode(call)
    return call.out


def kda_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    final_state: Tensor | None = None,
    final_slots: Tensor | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    ring: UpdateRing | None = None,
    pdl: bool | None = None,
) -> Tensor:
    """Defines `pla.kernels.kda_decode`."""
    call = check_decode(
        "kda", q, k, v, g, beta, state,
        slots=slots, final_state=final_state, final_slots=final_slots, gate=gate, normalize_qk=normalize_qk,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip
    decode(call)
    return call.out


def lightning_decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    final_state: Tensor | None = None,
    final_slots: Tensor | None = None,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    ring: UpdateRing | None = None,
    pdl: bool | None = None,
) -> Tensor:
    """Defines `pla.kernels.lightning_decode`."""
    call = check_decode(
        "lightning", q, k, v, g, None, state,
        gate=None, normalize_qk=False, slots=slots, final_state=final_state, final_slots=final_slots, scale=scale,
        out=out, slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip
    decode(call)
    return call.out


def gdn_layer_step(
    x: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    conv: Conv,
    *,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    norm: GatedNorm | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    ring: UpdateRing | None = None,
    pdl: bool | None = None,
) -> Tensor:
    """Defines `pla.kernels.gdn_layer_step`."""
    call = check_layer_step(
        "gdn", x, g, beta, state, conv,
        slots=slots, gate=gate, normalize_qk=normalize_qk, scale=scale, norm=norm, out=out,
        slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip
    decode(call)
    return call.out


def kda_layer_step(
    x: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    conv: Conv,
    *,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    norm: GatedNorm | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    ring: UpdateRing | None = None,
    pdl: bool | None = None,
) -> Tensor:
    """Defines `pla.kernels.kda_layer_step`."""
    call = check_layer_step(
        "kda", x, g, beta, state, conv,
        slots=slots, gate=gate, normalize_qk=normalize_qk, scale=scale, norm=norm, out=out,
        slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip
    decode(call)
    return call.out


def flush_ring(
    state: Tensor, ring: UpdateRing, *, slots: Tensor | None = None, slot_zero_is_padding: bool = False
) -> None:
    """Defines `pla.kernels.flush_ring`."""
    call = check_flush(state, ring, slots=slots, slot_zero_is_padding=slot_zero_is_padding)
    flush(call)


def causal_conv_prefill(
    x: Tensor,
    conv: Conv,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
) -> Tensor:
    """Defines `pla.kernels.causal_conv_prefill`."""
    call = check_conv_prefill(
        x, conv,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state, out=out,
        slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip
    conv_prefill(call)
    return call.out
