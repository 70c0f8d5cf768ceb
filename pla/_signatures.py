"""The signatures and docstrings that `pla.kernels` and `pla.reference` share.

Each function here only checks its arguments. The operator of the same name runs the checked call and returns its `out`.
"""

from torch import Tensor

from pla._contract import (
    CommitCall,
    ConvCall,
    DecodeCall,
    FlushCall,
    PrefillCall,
    VerifyCall,
    check_commit,
    check_conv_prefill,
    check_decode,
    check_flush,
    check_layer_step,
    check_prefill,
    check_verify,
)
from pla._mla_signatures import mla_decode as mla_decode
from pla._mla_signatures import mla_splitk_reduce as mla_splitk_reduce
from pla._options import Checkpoints, Conv, Gate, GatedNorm, Records, SplitConv, UpdateRing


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
    batch_invariant: bool = False,
) -> PrefillCall:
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
        batch_invariant: makes a sequence's bits independent of its neighbours, of its position in the batch, and of
            a split into calls at multiples of 64 tokens with an fp32 pool. Long sequences with few heads take longer.

    Raises:
        TypeError, ValueError: for a bad call, before anything is written.
    """
    return check_prefill(
        "gdn", q, k, v, g, beta, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=gate, normalize_qk=normalize_qk, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
        batch_invariant=batch_invariant,
    )  # fmt: skip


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
    batch_invariant: bool = False,
) -> PrefillCall:
    """Kimi Delta Attention: as `gdn_prefill`, with a decay for each key channel, `g` of `[T, HV, K]`."""
    return check_prefill(
        "kda", q, k, v, g, beta, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=gate, normalize_qk=normalize_qk, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
        batch_invariant=batch_invariant,
    )  # fmt: skip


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
    batch_invariant: bool = False,
) -> PrefillCall:
    """Lightning attention: as `gdn_prefill`, with a constant decay `g` of `[HV]` and no delta correction."""
    return check_prefill(
        "lightning", q, k, v, g, None, state,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state,
        final_state=final_state, final_slots=final_slots, checkpoints=checkpoints,
        gate=None, normalize_qk=False, scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding,
        batch_invariant=batch_invariant,
    )  # fmt: skip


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
) -> DecodeCall:
    """One Gated DeltaNet step for each of N requests. Returns the output `[N, HV, V]` and updates `state` in place.

    The arguments are those of `gdn_prefill` with `T = N`, and:

    Args:
        ring: defers the state's write. The pool is then up to date only after `flush_ring`.
        pdl: launches early, behind the previous kernel of the stream. The default is `PLA_PDL=1`.
    """
    return check_decode(
        "gdn", q, k, v, g, beta, state,
        slots=slots, final_state=final_state, final_slots=final_slots, gate=gate, normalize_qk=normalize_qk,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip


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
) -> DecodeCall:
    """As `gdn_decode`, with a decay for each key channel: `g` is `[N, HV, K]`."""
    return check_decode(
        "kda", q, k, v, g, beta, state,
        slots=slots, final_state=final_state, final_slots=final_slots, gate=gate, normalize_qk=normalize_qk,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip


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
) -> DecodeCall:
    """As `gdn_decode`, with a constant decay `g` of `[HV]` and no delta correction."""
    return check_decode(
        "lightning", q, k, v, g, None, state,
        gate=None, normalize_qk=False, slots=slots, final_state=final_state, final_slots=final_slots, scale=scale,
        out=out, slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip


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
) -> DecodeCall:
    """The convolution, `gdn_decode` and the output norm, with no rounding between them. Returns `[N, HV, V]`.

    Args:
        x: `[N, 2 * H * K + HV * V]`: q, k and v before the convolution. The pool's shape gives HV, V and K.
        conv: the convolution. Its state has the rows of `state`, and is updated in place.
        norm: the gated RMSNorm, if the output is to have one.
    """
    return check_layer_step(
        "gdn", x, g, beta, state, conv,
        slots=slots, gate=gate, normalize_qk=normalize_qk, scale=scale, norm=norm, out=out,
        slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip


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
) -> DecodeCall:
    """As `gdn_layer_step`, with a decay for each key channel: `g` is `[N, HV, K]`."""
    return check_layer_step(
        "kda", x, g, beta, state, conv,
        slots=slots, gate=gate, normalize_qk=normalize_qk, scale=scale, norm=norm, out=out,
        slot_zero_is_padding=slot_zero_is_padding, ring=ring, pdl=pdl,
    )  # fmt: skip


def flush_ring(
    state: Tensor, ring: UpdateRing, *, slots: Tensor | None = None, slot_zero_is_padding: bool = False
) -> FlushCall:
    """Folds the pending updates of these rows (default: all) into `state`, and empties their rings."""
    return check_flush(state, ring, slots=slots, slot_zero_is_padding=slot_zero_is_padding)


def causal_conv_prefill(
    x: Tensor,
    conv: Conv,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
) -> ConvCall:
    """The layer step's convolution over packed sequences `[T, C]`. Returns `[T, C]` and updates `conv.state`.

    Sequences, slots and padding are as in `gdn_prefill`.
    """
    return check_conv_prefill(
        x, conv,
        cu_seqlens=cu_seqlens, slots=slots, has_initial_state=has_initial_state, out=out,
        slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip


def gdn_verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    window: int,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    parents: Tensor | None = None,
    accepted: Tensor | None = None,
    path: Tensor | None = None,
    snapshots: Tensor | None = None,
    records: Records | None = None,
    scratch_rows: Tensor | None = None,
    update_state: bool = False,
    conv: Conv | None = None,
    conv_windows: Tensor | None = None,
    split_conv: SplitConv | None = None,
    norm: GatedNorm | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    pdl: bool | None = None,
) -> VerifyCall:
    """Gated DeltaNet over each request's draft tokens. Returns the output `[T, HV, V]`.

    It keeps at most one of three things: a state for each token in the rows of a slot table, the same in `snapshots`,
    or `records`. The other arguments are those of `gdn_prefill` and `gdn_layer_step`.

    Args:
        window: the most tokens of a request, 1 to 32. Without `cu_seqlens`, every request has as many.
        slots: `[N]`, or a slot table `[N, S]`: the state after token t goes to row `slots[n, t]`.
        parents: `[N, >= window]`, for a tree: the earlier token that token t continues from.
        accepted: `[N]` counts of the last step. With a slot table, the start is row `slots[n, accepted[n] - 1]`.
            With `records`, those are committed first, as `commit_drafts` would.
        path: `[N, P]`, the accepted entries of `records` if the last step was a tree.
        snapshots: `[rows, >= window, HV, V, K]`, for the state after each token.
        records: for what `commit_drafts` replays.
        scratch_rows: `[N]` rows of `snapshots` and `conv_windows` (default n).
        update_state: writes the state after the last token to the starting row.
        conv: q, k and v come before this convolution, which has their channels in that order.
        conv_windows: `[rows, >= window, C, 3]`, for the convolution's state after each token.
        split_conv: takes the place of both, if q, k and v have tensors of their own.
    """
    return check_verify(
        "gdn", q, k, v, g, beta, state,
        window=window, cu_seqlens=cu_seqlens, slots=slots, parents=parents, accepted=accepted, path=path,
        snapshots=snapshots, records=records, scratch_rows=scratch_rows, update_state=update_state,
        conv=conv, conv_windows=conv_windows, split_conv=split_conv, norm=norm, gate=gate, normalize_qk=normalize_qk,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, pdl=pdl,
    )  # fmt: skip


def kda_verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    *,
    window: int,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    parents: Tensor | None = None,
    accepted: Tensor | None = None,
    path: Tensor | None = None,
    snapshots: Tensor | None = None,
    records: Records | None = None,
    scratch_rows: Tensor | None = None,
    update_state: bool = False,
    conv: Conv | None = None,
    conv_windows: Tensor | None = None,
    split_conv: SplitConv | None = None,
    norm: GatedNorm | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    pdl: bool | None = None,
) -> VerifyCall:
    """As `gdn_verify`, with a decay for each key channel: `g` is `[T, HV, K]`."""
    return check_verify(
        "kda", q, k, v, g, beta, state,
        window=window, cu_seqlens=cu_seqlens, slots=slots, parents=parents, accepted=accepted, path=path,
        snapshots=snapshots, records=records, scratch_rows=scratch_rows, update_state=update_state,
        conv=conv, conv_windows=conv_windows, split_conv=split_conv, norm=norm, gate=gate, normalize_qk=normalize_qk,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, pdl=pdl,
    )  # fmt: skip


def lightning_verify(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    state: Tensor,
    *,
    window: int,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    parents: Tensor | None = None,
    accepted: Tensor | None = None,
    path: Tensor | None = None,
    snapshots: Tensor | None = None,
    records: Records | None = None,
    scratch_rows: Tensor | None = None,
    update_state: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    slot_zero_is_padding: bool = False,
    pdl: bool | None = None,
) -> VerifyCall:
    """As `gdn_verify`, with a constant decay `g` of `[HV]` and no delta correction."""
    return check_verify(
        "lightning", q, k, v, g, None, state,
        window=window, cu_seqlens=cu_seqlens, slots=slots, parents=parents, accepted=accepted, path=path,
        snapshots=snapshots, records=records, scratch_rows=scratch_rows, update_state=update_state,
        scale=scale, out=out, slot_zero_is_padding=slot_zero_is_padding, pdl=pdl,
    )  # fmt: skip


def commit_drafts(
    state: Tensor | None,
    records: Records | None,
    accepted: Tensor,
    *,
    slots: Tensor | None = None,
    path: Tensor | None = None,
    track_steps: Tensor | None = None,
    track_slots: Tensor | None = None,
    conv_state: Tensor | None = None,
    conv_windows: Tensor | None = None,
    scratch_rows: Tensor | None = None,
    window_steps: Tensor | None = None,
    slot_zero_is_padding: bool = False,
) -> CommitCall:
    """Replays each request's first `accepted[n]` records onto `state`, and restores the last one's conv window.

    The pools, records and windows may all have a leading layer axis. `state` and `records` may both be None.

    Args:
        path: `[N, P]`, for a tree: the entries to replay are `path[n, :accepted[n]]`.
        track_steps, track_slots: `[N]`: the states after this accepted entry also go to this slot.
        conv_state, conv_windows: `[slots, C, 3]` and `[rows, steps, C, 3]`.
        scratch_rows: `[N]` rows of `conv_windows` (default n).
        window_steps: `[N]` windows to restore instead. Then this copy and the tracked one ignore `accepted`.
    """
    return check_commit(
        state, records, accepted,
        slots=slots, path=path, track_steps=track_steps, track_slots=track_slots, conv_state=conv_state,
        conv_windows=conv_windows, scratch_rows=scratch_rows, window_steps=window_steps,
        slot_zero_is_padding=slot_zero_is_padding,
    )  # fmt: skip
