"""The parts of the contract that several operators have."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, Shape, check_number, check_tensor, check_writable
from pla._options import Gate

Rule = Literal["gdn", "kda", "lightning"]

HEAD_DIMS = range(16, 257, 16)


class Rows(NamedTuple):
    """Where states live: sequence n uses row `slots[n]` of `pool` (row n without `slots`), if it is in range."""

    pool: Tensor | None
    slots: Tensor | None
    first: int
    stop: int


NO_ROWS = Rows(None, None, 0, 0)


def check_activations(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, int, int, int]:
    tokens, heads, key_dim = check_tensor("q", q, ("T", "H", "K"), FLOAT_DTYPES, None).shape
    check_tensor("k", k, (tokens, heads, key_dim), (q.dtype,), q.device)
    _, value_heads, value_dim = check_tensor("v", v, (tokens, "HV", "V"), (q.dtype,), q.device).shape
    check_heads(heads, value_heads, key_dim, value_dim)
    return tokens, value_heads, value_dim, key_dim


def check_heads(heads: int, value_heads: int, key_dim: int, value_dim: int) -> None:
    if heads == 0:
        raise ValueError("q: expected at least one head, got H = 0")
    if value_heads == 0 or value_heads % heads:
        raise ValueError(f"v: expected a positive multiple of q's {heads} heads, got HV = {value_heads}")
    if key_dim not in HEAD_DIMS:
        raise ValueError(f"q: expected a head dimension that is a multiple of 16 up to 256, got K = {key_dim}")
    if value_dim not in HEAD_DIMS:
        raise ValueError(f"v: expected a head dimension that is a multiple of 16 up to 256, got V = {value_dim}")


def check_gates(
    rule: Rule,
    g: Tensor,
    beta: Tensor | None,
    gate: Gate | None,
    tokens: int,
    value_heads: int,
    key_dim: int,
    device: torch.device,
) -> None:
    if rule == "lightning":
        check_tensor("g", g, (value_heads,), FLOAT_DTYPES, device)
        return
    decay_shape = (value_heads, key_dim) if rule == "kda" else (value_heads,)
    check_tensor("g", g, (tokens, *decay_shape), FLOAT_DTYPES, device)
    check_tensor("beta", beta, (tokens, value_heads), FLOAT_DTYPES, device)
    check_gate(gate, decay_shape, device)


def check_gate(gate: Gate | None, decay_shape: tuple[int, ...], device: torch.device) -> None:
    if gate is None:
        return
    if not isinstance(gate, Gate):
        raise TypeError(f"gate: expected a Gate, got {type(gate).__name__}")
    check_tensor("gate.A_log", gate.A_log, decay_shape[:1], FLOAT_DTYPES, device)
    check_tensor("gate.dt_bias", gate.dt_bias, decay_shape, FLOAT_DTYPES, device)
    if gate.lower_bound is not None:
        check_number("gate.lower_bound", gate.lower_bound, "a finite log decay <= 0", lambda x: -math.inf < x <= 0)
    check_number("gate.softplus_beta", gate.softplus_beta, "a finite number > 0", lambda x: 0 < x < math.inf)
    check_number("gate.softplus_threshold", gate.softplus_threshold, "a number >= 0", lambda x: x >= 0)
    check_number("gate.beta_scale", gate.beta_scale, "a number in [0, 2]", lambda x: 0 <= x <= 2)


def check_pools(
    state: Tensor | None,
    slots: Tensor | None,
    final_state: Tensor | None,
    final_slots: Tensor | None,
    sequences: int,
    pool_shape: Shape,
    device: torch.device,
) -> None:
    for name, pool in (("state", state), ("final_state", final_state)):
        if pool is not None:
            rows = check_tensor(name, pool, pool_shape, FLOAT_DTYPES, device).shape[0]
            if slots is None and (name == "state" or final_slots is None) and rows < sequences:
                raise ValueError(f"{name}: expected a row for each of the {sequences} sequences, got {rows} rows")
    for name, indices in (("slots", slots), ("final_slots", final_slots)):
        if indices is not None:
            check_tensor(name, indices, (sequences,), INDEX_DTYPES, device)

    written = state if final_state is None else final_state
    if written is not None:
        check_writable("state" if final_state is None else "final_state", written)
    elif final_slots is not None:
        raise ValueError("final_slots: expected a pool to write to, got neither state nor final_state")
    slots_index_both = slots is not None and final_slots is None
    if slots_index_both and state is not None and final_state is not None and len(final_state) < len(state):
        raise ValueError(
            f"final_state: expected the {len(state)} rows of state, since slots indexes both, "
            f"got {len(final_state)} rows. Pass final_slots to index it separately"
        )


def pool_rows(
    state: Tensor | None,
    slots: Tensor | None,
    final_state: Tensor | None,
    final_slots: Tensor | None,
    slot_zero_is_padding: bool,
) -> tuple[Rows, Rows]:
    """Where the starting and the final states live."""
    written = state if final_state is None else final_state
    indexed = final_state if state is None and final_slots is None else state
    initial = Rows(state, slots, int(slot_zero_is_padding), 2**31 - 1 if indexed is None else indexed.shape[0])
    if written is None:
        return initial, NO_ROWS
    if final_slots is not None:
        return initial, Rows(written, final_slots, first_row(written, initial), written.shape[0])
    return initial, Rows(written, slots, initial.first, written.shape[0])


def first_row(pool: Tensor, other: Rows) -> int:
    """Row 0 is reserved only in the pool that `slots` indexes: a side buffer has no null row."""
    if other.first and other.pool is not None and pool.data_ptr() == other.pool.data_ptr():
        return other.first
    return 0


def check_sequences(cu_seqlens: Tensor | None, has_initial_state: Tensor | None, device: torch.device) -> int:
    sequences = 1
    if cu_seqlens is not None:
        sequences = check_tensor("cu_seqlens", cu_seqlens, ("N + 1",), INDEX_DTYPES, device).shape[0] - 1
        if sequences < 0:
            raise ValueError("cu_seqlens: expected at least one offset, got an empty tensor")
    if has_initial_state is not None:
        check_tensor("has_initial_state", has_initial_state, (sequences,), (torch.bool,), device)
    return sequences


def count_requests(cu_seqlens: Tensor | None, tokens: int, window: int, device: torch.device) -> int:
    if cu_seqlens is not None:
        return check_sequences(cu_seqlens, None, device)
    if tokens % window:
        raise ValueError(f"q: expected whole windows of {window} tokens without cu_seqlens, got T = {tokens}")
    return tokens // window


def check_scale(scale: float | None, key_dim: int) -> float:
    return float(key_dim**-0.5) if scale is None else check_number("scale", scale, "a finite number")


def check_out(out: Tensor | None, shape: tuple[int, ...], like: Tensor) -> Tensor:
    if out is None:
        return like.new_empty(*shape)
    check_writable("out", check_tensor("out", out, shape, (like.dtype,), like.device))
    return out


def check_stored_key_heads(name: str, stored: int, key_heads: int | None, value_heads: int) -> None:
    """A ring or records keep a key for each value head, or once for its group. Not every call knows the groups."""
    if key_heads is None and (stored == 0 or value_heads % stored):
        raise ValueError(f"{name}: expected a number of heads that divides HV = {value_heads}, got {stored}")
    if key_heads is not None and stored not in (key_heads, value_heads):
        raise ValueError(f"{name}: expected as many heads as k ({key_heads}) or as v ({value_heads}), got {stored}")
