"""Hands a verify or a commit to `csrc/speculative/`."""

import torch
from torch import Tensor

from pla._contract import CommitCall, Rows, VerifyCall
from pla._contract.drafts import Accepted
from pla._environment import pdl_by_default
from pla._options import Records
from pla.kernels.cuda import abi
from pla.kernels.cuda.alignment import has_aligned_rows, is_aligned_pool, misaligned
from pla.kernels.cuda.build import Library
from pla.kernels.cuda.launcher import Launcher
from pla.kernels.cuda.variants import POOL_TYPES, head_size_refusal
from pla.kernels.dtypes import float64_refusal, without_float64_gates

# By (the pool's dtype, keys last).
LAUNCHERS = {
    (dtype, keys_last): Launcher(
        Library(
            f"speculative-{name}-{'k' if keys_last else 'v'}-last",
            "speculative/kernel.cu",
            (f"PLA_STORED={stored}", f"PLA_KEYS_LAST={int(keys_last)}"),
        )
    )
    for dtype, (name, stored) in POOL_TYPES.items()
    for keys_last in (True, False)
}

_ROW_CHOICE = abi.layout(indices=abi.view_layout(2), first="q", stop="q")
_ACCEPTED = abi.layout(counts=abi.view_layout(1), path=abi.view_layout(2), limit="q", most="q")
_RECORDS = abi.layout(
    rows=_ROW_CHOICE,
    **dict.fromkeys(("keys", "values", "decays"), abi.view_layout(5)),
    betas=abi.view_layout(4),
    normalize_keys="q",
    key_sharers="q",
)
_DRAFTS = abi.layout(
    **dict.fromkeys(
        ("tokens", "window", "heads", "normalize_qk", "decay_per_channel", "update_state", "start_columns"), "q"
    ),
    **dict.fromkeys(("cu_seqlens", "start_counts"), abi.view_layout(1)),
    parents=abi.view_layout(2),
    **dict.fromkeys(("q", "k", "v", "g"), abi.view_layout(3)),
    beta=abi.view_layout(2),
    out=abi.view_layout(3),
    save_rows=_ROW_CHOICE,
    saves=abi.view_layout(5),
    gate=abi.GATE,
    scale="d",
    norm_weight=abi.view_layout(1),
    norm_gate=abi.view_layout(3),
    norm_eps="d",
    norm_silu="q",
)
_TRACKING = abi.layout(rows=_ROW_CHOICE, steps=abi.view_layout(1), window_steps=abi.view_layout(1))
_CONV_PART = abi.layout(
    weight=abi.view_layout(2), bias=abi.view_layout(1), state=abi.view_layout(4), windows=abi.view_layout(5)
)
_CONV = abi.layout(
    channels="q",
    steps="q",
    window_rows=_ROW_CHOICE,
    convolved=abi.view_layout(2),
    **{f"parts[{index}]": _CONV_PART for index in range(3)},
)
ARGUMENTS = abi.layout(
    **dict.fromkeys(("is_commit", "requests", "layers", "value_heads", "pdl"), "q"),
    slots=_ROW_CHOICE,
    state=abi.view_layout(5),
    accepted=_ACCEPTED,
    records=_RECORDS,
    drafts=_DRAFTS,
    tracking=_TRACKING,
    conv=_CONV,
)
_pack = abi.packer(ARGUMENTS).pack


def declines(call: VerifyCall | CommitCall) -> str | None:
    if (state := call.state) is not None:
        value_dim, key_dim = state.shape[-2:]
        if reason := head_size_refusal(key_dim, value_dim):
            return reason
        if not is_aligned_pool(state):
            return misaligned("state", state)
    if isinstance(call, VerifyCall):
        if call.out.dtype is torch.float32:
            return "it takes bf16 or fp16 activations, got torch.float32"
        if call.saves.pool is not None and not is_aligned_pool(call.saves.pool):
            return misaligned("snapshots", call.saves.pool)
        for name, tensor in (("q", call.q), ("k", call.k)):
            if call.conv is None and not has_aligned_rows(tensor):
                return misaligned(name, tensor)
    return float64_refusal(call)


def launcher_of(call: VerifyCall | CommitCall) -> Launcher:
    """Any library restores conv windows."""
    state = call.state
    return LAUNCHERS[(torch.float32, True) if state is None else (state.dtype, state.stride(-1) == 1)]


def load(call: VerifyCall | CommitCall) -> None:
    launcher_of(call).load()


def run(call: VerifyCall | CommitCall) -> None:
    if isinstance(call, CommitCall):
        if call.sequences:
            launcher_of(call)(commit_arguments(call), call.device.index)
    elif call.sequences:
        call = without_float64_gates(call)
        convolved = None
        if call.conv is not None:
            channels = sum(part.weight.shape[0] for part in call.conv)
            convolved = call.out.new_empty((call.out.shape[0], channels), dtype=torch.float32)
        launcher_of(call)(verify_arguments(call, convolved), call.device.index)
    else:
        call.out.zero_()


def verify_arguments(call: VerifyCall, convolved: Tensor | None) -> bytes:
    pdl = pdl_by_default() if call.pdl is None else call.pdl
    return _pack(
        *(False, call.sequences, 1, call.out.shape[1], pdl),
        *_row_choice(call.initial),
        *_layered(call.state, 5),
        *_accepted(call.fold),
        *_records(call.records, call.record_rows),
        *_drafts(call),
        *_absent(_TRACKING),
        *_verify_conv(call, convolved),
    )


def commit_arguments(call: CommitCall) -> bytes:
    layers = next(pool.shape[0] for pool in (call.state, call.conv_state) if pool is not None)
    value_heads = 0 if call.state is None else call.state.shape[2]
    return _pack(
        *(True, call.sequences, layers, value_heads, False),
        *_row_choice(call.rows),
        *_layered(call.state, 5),
        *_accepted(call.accepted),
        *_records(call.records, call.record_rows),
        *_absent(_DRAFTS),
        *_row_choice(call.tracked),
        *abi.view(call.track_steps, 1),
        *abi.view(call.window_steps, 1),
        *_commit_conv(call),
    )


def _absent(layout: abi.Layout) -> abi.Values:
    return (0,) * len(layout)


def _layered(tensor: Tensor | None, rank: int) -> abi.Values:
    """A view with a layer axis, which the tensor may lack."""
    if tensor is None or tensor.ndim == rank:
        return abi.view(tensor, rank)
    data, dtype, *strides = abi.view(tensor, rank - 1)
    return (data, dtype, 0, *strides)


def _row_choice(rows: Rows) -> abi.Values:
    return (*abi.view(rows.slots, 2), rows.first, rows.stop)


def _accepted(accepted: Accepted | None) -> abi.Values:
    if accepted is None:
        return _absent(_ACCEPTED)
    counts, path, limit = accepted
    return (*abi.view(counts, 1), *abi.view(path, 2), limit, limit if path is None else min(limit, path.shape[1]))


def _records(records: Records | None, rows: Rows) -> abi.Values:
    if records is None:
        return _absent(_RECORDS)
    *decays, channel_stride = _layered(records.decays, 5)
    return (
        *_row_choice(rows),
        *_layered(records.keys, 5),
        *_layered(records.values, 5),
        *decays,
        channel_stride if records.decays.shape[-1] > 1 else 0,
        *_layered(records.betas, 4),
        records.normalize_keys,
        records.values.shape[-3] // records.keys.shape[-3],
    )


def _drafts(call: VerifyCall) -> abi.Values:
    tokens, heads, _ = call.q.shape
    slots, norm = call.initial.slots, call.norm
    start_columns = slots.shape[1] if slots is not None and call.has_slot_table else 1
    return (
        *(tokens, call.window, heads, call.normalize_qk, call.rule == "kda", call.update_state, start_columns),
        *abi.view(call.cu_seqlens, 1),
        *abi.view(call.start_counts, 1),
        *abi.view(call.parents, 2),
        *abi.view(call.q, 3),
        *abi.view(call.k, 3),
        *abi.view(call.v, 3),
        *abi.view(call.g.expand(2, -1) if call.beta is None else call.g, 3),  # Lightning's gets a token stride of 0
        *abi.view(call.beta, 2),
        *abi.view(call.out, 3),
        *_row_choice(call.saves),
        *abi.view(call.saves.pool, 5),
        *abi.gate(call.gate),
        call.scale,
        *abi.view(None if norm is None else norm.weight, 1),
        *abi.view(None if norm is None else norm.gate, 3),
        *((0.0, False) if norm is None else (norm.eps, norm.activation == "silu")),
    )


def _conv_part(weight: Tensor | None, bias: Tensor | None, state: Tensor, windows: Tensor | None) -> abi.Values:
    return (*abi.view(weight, 2), *abi.view(bias, 1), *_layered(state, 4), *_layered(windows, 5))


def _verify_conv(call: VerifyCall, convolved: Tensor | None) -> abi.Values:
    if call.conv is None or convolved is None:
        return _absent(_CONV)
    windows = call.conv[0].windows
    return (
        convolved.shape[1],
        0 if windows is None else windows.shape[1],
        *_row_choice(call.window_rows),
        *abi.view(convolved, 2),
        *(value for part in call.conv for value in _conv_part(*part)),
    )


def _commit_conv(call: CommitCall) -> abi.Values:
    if call.conv_state is None or call.conv_windows is None:
        return _absent(_CONV)
    _, _, steps, channels, _ = call.conv_windows.shape
    return (
        channels,
        steps,
        *_row_choice(call.window_rows),
        *abi.view(None, 2),
        *_conv_part(None, None, call.conv_state, call.conv_windows),
        *_absent(_CONV_PART) * 2,
    )
