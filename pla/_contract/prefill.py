"""The contract of prefill."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, Shape, check_flag, check_tensor, check_writable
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
    initial, final = pool_rows(state, slots, final_state, final_slots, slot_zero_is_padding)
    checkpoint, positions = NO_ROWS, None
    if checkpoints is not None:
        checkpoint = _check_checkpoints(checkpoints, initial, final, sequences, pool_shape, device)
        positions = checkpoints.positions

    out = check_out(out, (tokens, value_heads, value_dim), v)
    return PrefillCall(
        rule, q, k, v, g, beta, out, sequences, cu_seqlens, has_initial_state,
        initial, final, checkpoint, positions, gate, normalize_qk, scale, batch_invariant,
    )  # fmt: skip


def _check_checkpoints(
    checkpoints: Checkpoints, initial: Rows, final: Rows, sequences: int, pool_shape: Shape, device: torch.device
) -> Rows:
    if not isinstance(checkpoints, Checkpoints):
        raise TypeError(f"checkpoints: expected a Checkpoints, got {type(checkpoints).__name__}")
    pool = check_tensor("checkpoints.pool", checkpoints.pool, pool_shape, FLOAT_DTYPES, device)
    check_writable("checkpoints.pool", pool)
    positions = check_tensor("checkpoints.positions", checkpoints.positions, (sequences, "C"), INDEX_DTYPES, device)
    slots = check_tensor("checkpoints.slots", checkpoints.slots, tuple(positions.shape), INDEX_DTYPES, device)
    return Rows(pool, slots, max(first_row(pool, initial), first_row(pool, final)), pool.shape[0])
