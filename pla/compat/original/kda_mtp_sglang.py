"""KDA's verify and commit, with the signatures of SGLang's ReplaySSM."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from torch import Tensor

from pla import _signatures, kernels
from pla._options import CONV_WIDTH, Records, SplitConv
from pla.compat.original._steps import gated_norm, raw_gate, verify
from pla.compat.original._views import common_rows, count_requests, first, shaped, tensor, unbatched, written

_DEFAULT_NORM_EPS = 1e-5
_TAPS = CONV_WIDTH - 1


def fused_kda_decode_mtp_dspark(
    *,
    x_q: Tensor,
    x_k: Tensor,
    x_v: Tensor,
    w_q: Tensor,
    w_k: Tensor,
    w_v: Tensor,
    cs_q: Tensor,
    cs_k: Tensor,
    cs_v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    recurrent_state: Tensor,
    intermediate_ssm: Tensor | None = None,
    intermediate_state_indices: Tensor,
    intermediate_conv_q: Tensor,
    intermediate_conv_k: Tensor,
    intermediate_conv_v: Tensor,
    ssm_state_indices: Tensor,
    cu_seqlens: Tensor,
    lower_bound: float,
    scale: float | None = None,
    replayssm_rawv: Tensor | None = None,
    replayssm_rawk: Tensor | None = None,
    replayssm_g: Tensor | None = None,
    replayssm_beta: Tensor | None = None,
    onorm_gate: Tensor | None = None,
    onorm_weight: Tensor | None = None,
    onorm_eps: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Verifies chains of `T / N` tokens, convolution included. Returns the output `[1, T, H, V]`.

    Both states are only read. What commit needs goes to the four `replayssm_*` rings, which are required, in each
    request's slot, and to `intermediate_conv_*`. `intermediate_ssm` is unused.
    """
    if replayssm_rawk is None or replayssm_rawv is None or replayssm_g is None or replayssm_beta is None:
        raise ValueError("replayssm_rawv, replayssm_rawk, replayssm_g, replayssm_beta: expected all four, got None")
    q, k, v = unbatched(x_q, x_k, x_v, ("x_q", "x_k", "x_v"))
    (tokens, heads, value_dim), key_dim, requests = v.shape, q.shape[2], count_requests(cu_seqlens)
    window, rest = divmod(tokens, max(requests, 1))
    if rest:
        raise ValueError(f"x_q: expected equally many tokens for each of the {requests} requests, got T = {tokens}")
    histories = tensor("cs_q", cs_q, 3), tensor("cs_k", cs_k, 3), tensor("cs_v", cs_v, 3)
    state, cs_q, cs_k, cs_v = common_rows(tensor("recurrent_state", recurrent_state, 4), *histories)
    slots = first("ssm_state_indices", ssm_state_indices, requests)
    out = x_v.new_empty(x_v.shape) if out is None else out
    rows = written("out", out, tokens, heads, value_dim)
    eps = _DEFAULT_NORM_EPS if onorm_eps is None else onorm_eps
    verify(
        True, (q, k, v, shaped("g", g, tokens, heads, key_dim), shaped("beta", beta, tokens, heads)), state, window,
        cu_seqlens=cu_seqlens, slots=slots,
        records=Records(replayssm_rawk, replayssm_rawv, replayssm_g, replayssm_beta, slots, normalize_keys=True),
        split_conv=SplitConv(
            w_q, w_k, w_v, cs_q, cs_k, cs_v, intermediate_conv_q, intermediate_conv_k, intermediate_conv_v
        ),
        scratch_rows=first("intermediate_state_indices", intermediate_state_indices, requests),
        norm=gated_norm(("onorm_gate", "onorm_weight"), onorm_gate, onorm_weight, eps, rows),
        gate=raw_gate(A_log, dt_bias, (heads, key_dim), lower_bound), normalize_qk=True, scale=scale, out=rows,
    )  # fmt: skip
    return out


def commit_kda_replayssm_after_verify(
    *,
    spec_state: Any,
    state_batch_indices: Tensor,
    accept_lens: Tensor,
    last_correct_step_indices: Tensor,
    mamba_track_indices: Tensor | None = None,
    mamba_steps_to_track: Tensor | None = None,
    null_block_id: int = -1,
    conv_state_layout: str = "dim_width",
) -> None:
    """Replays the accepted tokens onto the states of all layers, and restores the convolution's windows.

    Args:
        spec_state: has `temporal` and the four `replayssm_*` rings, each with a layer axis, and the lists `conv` and
            `intermediate_conv_window`. A request's row of the windows is its position in the batch.
        mamba_track_indices, mamba_steps_to_track: both states after this step also go to this slot.
        null_block_id: recurrent states in slots up to this one are left alone. The convolution's are not.
        conv_state_layout: `"dim_width"` for windows of `[C, taps]`, or `"width_dim"` for `[taps, C]`.
    """
    if (mamba_track_indices is None) != (mamba_steps_to_track is None):
        raise ValueError("mamba_track_indices, mamba_steps_to_track: expected both or neither, got one")
    requests = tensor("state_batch_indices", state_batch_indices, 1).shape[0]
    shared: dict[str, Any] = {
        "accepted": first("accept_lens", accept_lens, requests),
        "slots": state_batch_indices,
        "track_slots": first("mamba_track_indices", mamba_track_indices, requests),
        "track_steps": first("mamba_steps_to_track", mamba_steps_to_track, requests),
    }
    name = "last_correct_step_indices"
    steps = first(name, tensor(name, last_correct_step_indices), requests)
    convs: list[dict[str, Any]] = [
        {"conv_state": state, "conv_windows": windows, "window_steps": steps}
        for state, windows in _conv_pairs(spec_state, conv_state_layout)
    ]
    calls = [shared | _skipping(null_block_id, shared) | _replay(spec_state, state_batch_indices)]
    # One launch serves the usual call. The copies need their own where they skip other slots than the replay.
    if convs and null_block_id < 0 and convs[0]["conv_state"].shape[:2] == spec_state.temporal.shape[:2]:
        calls[0] |= convs.pop(0)
    calls += [shared | {"state": None, "records": None} | conv for conv in convs]
    for call in calls[1:]:
        _signatures.commit_drafts(**call)  # so that none is refused after the first has written
    for call in calls:
        kernels.commit_drafts(**call)


def _skipping(null_block_id: int, call: dict[str, Any]) -> dict[str, Any]:
    """The options that make padding of every slot up to `null_block_id`."""
    if null_block_id <= 0:
        return {"slot_zero_is_padding": bool(null_block_id == 0)}
    names = [name for name in ("slots", "track_slots") if call[name] is not None]
    return {name: call[name].masked_fill(call[name] <= null_block_id, -1) for name in names}


def _replay(spec_state: Any, rows: Tensor) -> dict[str, Any]:
    names = ("replayssm_rawk", "temporal", "replayssm_rawv", "replayssm_g")
    keys, state, values, decays = (tensor(f"spec_state.{name}", getattr(spec_state, name), 5) for name in names)
    betas = tensor("spec_state.replayssm_beta", spec_state.replayssm_beta, 4)
    return {"state": state, "records": Records(keys, values, decays, betas, rows, normalize_keys=True)}


def _conv_pairs(spec_state: Any, layout: str) -> Iterator[tuple[Tensor, Tensor]]:
    if layout not in ("dim_width", "width_dim"):
        raise ValueError(f"conv_state_layout: expected 'dim_width' or 'width_dim', got {layout!r}")
    states, windows = spec_state.conv, spec_state.intermediate_conv_window
    if len(states) != len(windows):
        raise ValueError(
            f"spec_state.intermediate_conv_window: expected the {len(states)} entries of conv, got {len(windows)}"
        )
    for state, window in zip(states, windows, strict=True):
        tensor("spec_state.conv", state, 4)
        tensor("spec_state.intermediate_conv_window", window, 5)
        yield from _in_three_taps(state.mT, window.mT) if layout == "width_dim" else _in_three_taps(state, window)


def _in_three_taps(state: Tensor, window: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Views that cover windows of any width with the three taps that commit copies. They may overlap."""
    channels, taps = state.shape[-2:]
    if taps == _TAPS or window.shape[-2:] != (channels, taps) or max(channels, taps) < _TAPS:
        yield state, window  # commit refuses all but the first of these
    elif taps > _TAPS:
        for start in sorted({*range(0, taps - _TAPS, _TAPS), taps - _TAPS}):
            yield state.narrow(-1, start, _TAPS), window.narrow(-1, start, _TAPS)
    else:
        # Three channels stand in for the taps.
        spare = channels % _TAPS
        for tap, start in product(range(taps), sorted({0, spare})):
            to, source = (x[..., start : start + channels - spare, tap] for x in (state, window))
            yield to.unflatten(-1, (-1, _TAPS)), source.unflatten(-1, (-1, _TAPS))
