"""The contracts of decode, the fused layer step and the ring's flush."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, check_flag, check_number, check_tensor, check_writable
from pla._contract.conv import check_conv
from pla._contract.memo import Verdict, recall, remember
from pla._contract.shared import (
    HEAD_DIMS,
    Rows,
    Rule,
    check_activations,
    check_gates,
    check_out,
    check_pools,
    check_scale,
    check_stored_key_heads,
    pool_rows,
)
from pla._options import MAX_RING_CAPACITY, Conv, Gate, GatedNorm, UpdateRing


class Projections(NamedTuple):
    q: Tensor  # [N, H, K]
    k: Tensor  # [N, H, K]
    v: Tensor  # [N, HV, V]


class Layer(NamedTuple):
    """What the fused layer step has in their place."""

    x: Tensor  # [N, 2 H K + HV V]: q, k and v before the convolution
    conv: Conv
    norm: GatedNorm | None

    @property
    def weight_part_gap(self) -> int:
        """How many elements past its channel stride the weight steps from q to k, and from k to v. May be negative."""
        weight = self.conv.weight
        return 0 if weight.ndim == 2 else weight.stride(0) - weight.shape[1] * weight.stride(1)


@dataclass(slots=True)
class DecodeCall:
    """One token for each of N requests, with the defaults resolved."""

    rule: Rule
    inputs: Projections | Layer
    heads: int
    g: Tensor  # [N, HV], [N, HV, K] or [HV], by rule
    beta: Tensor | None  # [N, HV]; None for Lightning
    out: Tensor  # [N, HV, V]
    state: Tensor  # [slots, HV, V, K], the pool of `initial`
    initial: Rows  # also of the convolution's state and the ring
    final: Rows
    ring: UpdateRing | None
    gate: Gate | None
    normalize_qk: bool
    scale: float
    pdl: bool | None

    @property
    def device(self) -> torch.device:
        return self.state.device


@dataclass(slots=True)
class FlushCall:
    state: Tensor  # [slots, HV, V, K], the pool of `rows`
    ring: UpdateRing
    rows: Rows
    count: int  # of rows named: all of the pool's, without slots

    @property
    def out(self) -> None:
        return None

    @property
    def device(self) -> torch.device:
        return self.state.device


def check_decode(
    rule: Rule,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor,
    *,
    slots: Tensor | None,
    final_state: Tensor | None,
    final_slots: Tensor | None,
    gate: Gate | None,
    normalize_qk: bool,
    scale: float | None,
    out: Tensor | None,
    slot_zero_is_padding: bool,
    ring: UpdateRing | None,
    pdl: bool | None,
) -> DecodeCall:
    settings = (rule, normalize_qk, scale, slot_zero_is_padding, pdl)
    arguments = (settings, (q, k, v, g, beta, state, slots, final_state, final_slots, out), gate, ring, None, None)
    if (verdict := recall(arguments)) is None:
        requests, value_heads, value_dim, key_dim = check_activations(q, k, v)
        device = q.device
        check_gates(rule, g, beta, gate, requests, value_heads, key_dim, device)
        check_flags(normalize_qk, slot_zero_is_padding, pdl)
        if state is None:
            raise TypeError("state: expected a tensor, got NoneType")
        check_pools(
            state, slots, final_state, final_slots, requests, ("slots", value_heads, value_dim, key_dim), device
        )
        if ring is not None:
            if final_state is not None or final_slots is not None:
                raise ValueError("ring: expected an update in place, got final_state or final_slots with it")
            _check_ring(ring, state, rule, q.shape[1])
        verdict = Verdict(q.shape[1], len(state), (requests, value_heads, value_dim), check_scale(scale, key_dim))
        if out is not None:
            check_out(out, verdict.out_shape, v)
        remember(arguments, verdict)

    heads, rows, out_shape, scale = verdict
    if final_state is None and final_slots is None:
        initial = final = Rows(state, slots, 1 if slot_zero_is_padding else 0, rows)
    else:
        initial, final = pool_rows(state, slots, final_state, final_slots, slot_zero_is_padding)
    if out is None:
        out = v.new_empty(*out_shape)  # parsed faster than a tuple
    return DecodeCall(
        rule, Projections(q, k, v), heads, g, beta, out, state, initial, final, ring, gate, normalize_qk, scale, pdl
    )


def check_layer_step(
    rule: Rule,
    x: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    conv: Conv,
    *,
    slots: Tensor | None,
    gate: Gate | None,
    normalize_qk: bool,
    scale: float | None,
    norm: GatedNorm | None,
    out: Tensor | None,
    slot_zero_is_padding: bool,
    ring: UpdateRing | None,
    pdl: bool | None,
) -> DecodeCall:
    settings = (rule, normalize_qk, scale, slot_zero_is_padding, pdl)
    arguments = (settings, (x, g, beta, state, slots, out), gate, ring, conv, norm)
    if (verdict := recall(arguments)) is None:
        requests, channels = check_tensor("x", x, ("N", "C"), FLOAT_DTYPES, None).shape
        device = x.device
        rows, value_heads, value_dim, key_dim = check_state(state, device)
        heads, rest = divmod(channels - value_heads * value_dim, 2 * key_dim)
        if rest or heads < 1 or value_heads % heads:
            raise ValueError(
                f"x: expected 2 * H * {key_dim} + {value_heads} * {value_dim} channels (q, k, v) "
                f"for an H that divides the state's {value_heads} heads, got {channels}"
            )
        check_gates(rule, g, beta, gate, requests, value_heads, key_dim, device)
        check_conv(conv, rows, channels, device, takes_parts=channels == 3 * heads * key_dim)
        check_flags(normalize_qk, slot_zero_is_padding, pdl)
        check_pools(state, slots, None, None, requests, state.shape, device)
        if norm is not None:
            check_norm(norm, (requests, value_heads, value_dim), device)
        if ring is not None:
            _check_ring(ring, state, rule, heads)
        verdict = Verdict(heads, rows, (requests, value_heads, value_dim), check_scale(scale, key_dim))
        if out is not None:
            check_out(out, verdict.out_shape, x)
        remember(arguments, verdict)

    heads, rows, out_shape, scale = verdict
    pool = Rows(state, slots, 1 if slot_zero_is_padding else 0, rows)
    if out is None:
        out = x.new_empty(*out_shape)
    return DecodeCall(
        rule, Layer(x, conv, norm), heads, g, beta, out, state, pool, pool, ring, gate, normalize_qk, scale, pdl
    )


def check_flush(state: Tensor, ring: UpdateRing, *, slots: Tensor | None, slot_zero_is_padding: bool) -> FlushCall:
    rows, *_ = check_state(state, None)
    check_writable("state", state)
    _check_ring(ring, state, None, None)
    check_flag("slot_zero_is_padding", slot_zero_is_padding)
    count = rows if slots is None else check_tensor("slots", slots, ("N",), INDEX_DTYPES, state.device).shape[0]
    return FlushCall(state, ring, Rows(state, slots, int(slot_zero_is_padding), rows), count)


def check_flags(normalize_qk: bool, slot_zero_is_padding: bool, pdl: bool | None) -> None:
    check_flag("normalize_qk", normalize_qk)
    check_flag("slot_zero_is_padding", slot_zero_is_padding)
    if pdl is not None:
        check_flag("pdl", pdl)


def check_state(state: Tensor, device: torch.device | None) -> torch.Size:
    shape = check_tensor("state", state, ("slots", "HV", "V", "K"), FLOAT_DTYPES, device).shape
    if shape[1] == 0 or shape[2] not in HEAD_DIMS or shape[3] not in HEAD_DIMS:
        raise ValueError(
            f"state: expected at least one head, and V and K that are multiples of 16 up to 256, got {list(shape)}"
        )
    return shape


def check_norm(norm: GatedNorm, out_shape: tuple[int, int, int], device: torch.device) -> None:
    if not isinstance(norm, GatedNorm):
        raise TypeError(f"norm: expected a GatedNorm, got {type(norm).__name__}")
    check_tensor("norm.weight", norm.weight, out_shape[2:], FLOAT_DTYPES, device)
    check_tensor("norm.gate", norm.gate, out_shape, FLOAT_DTYPES, device)
    check_number("norm.eps", norm.eps, "a finite number > 0", lambda x: 0 < x < math.inf)
    if norm.activation not in ("silu", "sigmoid"):
        raise ValueError(f"norm.activation: expected 'silu' or 'sigmoid', got {norm.activation!r}")


def _check_ring(ring: UpdateRing, state: Tensor, rule: Rule | None, key_heads: int | None) -> None:
    """A flush knows neither the rule nor the key heads."""
    if not isinstance(ring, UpdateRing):
        raise TypeError(f"ring: expected an UpdateRing, got {type(ring).__name__}")
    rows, heads, value_dim, key_dim = state.shape
    dtypes, device = (torch.float64 if state.dtype is torch.float64 else torch.float32,), state.device
    _, stored, capacity, _ = check_tensor("ring.keys", ring.keys, (rows, "H or HV", "L", key_dim), dtypes, device).shape
    check_stored_key_heads("ring.keys", stored, key_heads, heads)
    if not 1 <= capacity <= MAX_RING_CAPACITY:
        raise ValueError(f"ring.keys: expected 1 to {MAX_RING_CAPACITY} entries, got L = {capacity}")
    check_tensor("ring.updates", ring.updates, (rows, heads, capacity, value_dim), dtypes, device)
    width = "K or 1" if rule is None else key_dim if rule == "kda" else 1
    if check_tensor("ring.decays", ring.decays, (rows, heads, capacity, width), dtypes, device).shape[3] not in (
        1,
        key_dim,
    ):
        raise ValueError(f"ring.decays: expected a last axis of {key_dim} or 1, got shape {list(ring.decays.shape)}")
    check_tensor("ring.fill", ring.fill, (rows, heads), (torch.int32,), device)
    check_writable("ring.keys", ring.keys)
    check_writable("ring.updates", ring.updates)
    check_writable("ring.decays", ring.decays)
    check_writable("ring.fill", ring.fill)
