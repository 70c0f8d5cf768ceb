"""The contract of prefill."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, Shape, check_flag, check_tensor, check_writable
from pla._contract.memo import Tensors, recall, remember
from pla._contract.shared import (
    NO_ROWS,
    Rows,
    Rule,
    check_activations,
    check_gates,
    check_out,
    check_pools,
    check_scale,
    check_sequences,
    first_row,
    pool_rows,
)
from pla._options import Checkpoints, Gate


@dataclass(slots=True)
class PrefillCall:
    """A prefill call that passed the contract, with its defaults resolved."""

    rule: Rule
    q: Tensor  # [T, H, K]
    k: Tensor  # [T, H, K]
    v: Tensor  # [T, HV, V]
    g: Tensor  # [T, HV], [T, HV, K] or [HV], by rule
    beta: Tensor | None  # [T, HV]; None for Lightning
    out: Tensor  # [T, HV, V]
    sequences: int
    cu_seqlens: Tensor | None  # [N + 1]
    has_initial_state: Tensor | None  # [N]
    initial: Rows  # a sequence out of range here is padding, even without a pool
    final: Rows
    checkpoint: Rows  # slots are [N, C]
    checkpoint_positions: Tensor | None  # [N, C]
    gate: Gate | None
    normalize_qk: bool
    scale: float
    batch_invariant: bool  # a sequence's arithmetic may depend on nothing but its own tokens and state

    @property
    def device(self) -> torch.device:
        return self.q.device


def check_prefill(
    rule: Rule,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor | None,
    *,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    has_initial_state: Tensor | None,
    final_state: Tensor | None,
    final_slots: Tensor | None,
    checkpoints: Checkpoints | None,
    gate: Gate | None,
    normalize_qk: bool,
    scale: float | None,
    out: Tensor | None,
    slot_zero_is_padding: bool,
    batch_invariant: bool = False,
) -> PrefillCall:
    saved = positions = saved_slots = None
    if checkpoints is not None:
        if not isinstance(checkpoints, Checkpoints):
            raise TypeError(f"checkpoints: expected a Checkpoints, got {type(checkpoints).__name__}")
        saved, positions, saved_slots = checkpoints.pool, checkpoints.positions, checkpoints.slots

    by_token = (k, v, out) if rule == "lightning" else (k, v, out, g, beta)
    by_sequence = (slots, has_initial_state, final_slots, positions, saved_slots)
    counted = (q, *by_token, cu_seqlens, *by_sequence)
    fixed = (state, final_state, None if saved is state else saved, g if rule == "lightning" else None)
    settings = (rule, normalize_qk, scale, slot_zero_is_padding, batch_invariant, checkpoints is None, saved is state)
    arguments = (settings, counted + fixed, gate, None, None, None)

    known_scale, sequences = recall(arguments, len(counted)), -1
    if known_scale is not None:
        sequences = _count_sequences(q, by_token, cu_seqlens, by_sequence, fixed[:2] if slots is None else ())
    if sequences >= 0:
        scale = known_scale
        if out is not None:
            check_writable("out", out)  # the same strides may overlap with more tokens
    else:
        tokens, value_heads, value_dim, key_dim = check_activations(q, k, v)
        device = q.device
        check_gates(rule, g, beta, gate, tokens, value_heads, key_dim, device)
        check_flag("normalize_qk", normalize_qk)
        check_flag("slot_zero_is_padding", slot_zero_is_padding)
        check_flag("batch_invariant", batch_invariant)
        scale = check_scale(scale, key_dim)
        sequences = check_sequences(cu_seqlens, has_initial_state, device)
        pool_shape = ("slots", value_heads, value_dim, key_dim)
        check_pools(state, slots, final_state, final_slots, sequences, pool_shape, device)
        if checkpoints is not None:
            _check_checkpoints(checkpoints, sequences, pool_shape, device)
        if out is not None:
            check_out(out, (tokens, value_heads, value_dim), v)
        if known_scale is None:
            remember(arguments, scale, len(counted))

    initial, final = pool_rows(state, slots, final_state, final_slots, slot_zero_is_padding)
    checkpoint = NO_ROWS
    if saved is not None:
        checkpoint = Rows(saved, saved_slots, max(first_row(saved, initial), first_row(saved, final)), saved.shape[0])
    return PrefillCall(
        rule, q, k, v, g, beta, v.new_empty(*v.shape) if out is None else out, sequences, cu_seqlens,
        has_initial_state, initial, final, checkpoint, positions, gate, normalize_qk, scale, batch_invariant,
    )  # fmt: skip


def _count_sequences(
    q: Tensor, by_token: Tensors, cu_seqlens: Tensor | None, by_sequence: Tensors, with_a_row_each: Tensors
) -> int:
    """Negative unless the first axes, which the memo leaves open, plainly agree."""
    tokens, sequences = q.shape[0], 1 if cu_seqlens is None else cu_seqlens.shape[0] - 1
    for tensor in by_token:
        if tensor is not None and tensor.shape[0] != tokens:
            return -1
    for tensor in by_sequence:
        if tensor is not None and tensor.shape[0] != sequences:
            return -1
    for pool in with_a_row_each:
        if pool is not None and pool.shape[0] < sequences:
            return -1
    return sequences


def _check_checkpoints(checkpoints: Checkpoints, sequences: int, pool_shape: Shape, device: torch.device) -> None:
    pool = check_tensor("checkpoints.pool", checkpoints.pool, pool_shape, FLOAT_DTYPES, device)
    check_writable("checkpoints.pool", pool)
    positions = check_tensor("checkpoints.positions", checkpoints.positions, (sequences, "C"), INDEX_DTYPES, device)
    check_tensor("checkpoints.slots", checkpoints.slots, tuple(positions.shape), INDEX_DTYPES, device)
