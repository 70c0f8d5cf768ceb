"""The contract of verify."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, check_count, check_flag, check_tensor, check_writable
from pla._contract.conv import check_conv
from pla._contract.decode import check_flags, check_norm
from pla._contract.drafts import Accepted, check_accepted, check_indices, check_records, check_rows
from pla._contract.shared import (
    NO_ROWS,
    Rows,
    Rule,
    check_activations,
    check_gates,
    check_out,
    check_scale,
    count_requests,
)
from pla._options import CONV_WIDTH, MAX_WINDOW, Conv, Gate, GatedNorm, Records, SplitConv


class ConvPart(NamedTuple):
    """The convolution of q, of k or of v. The three agree in their types and rows, but not in their strides."""

    weight: Tensor  # [channels, 4]
    bias: Tensor | None  # [channels]
    state: Tensor  # [slots, channels, 3]
    windows: Tensor | None  # [rows, >= window, channels, 3]; steps may overlap in a chain


@dataclass(slots=True)
class VerifyCall:
    """Up to `window` tokens for each of N requests. At most one of `saves` and `records` is in use."""

    rule: Rule
    q: Tensor  # [T, H, K]; like k and v, before the convolution if there is one
    k: Tensor  # [T, H, K]
    v: Tensor  # [T, HV, V]
    g: Tensor  # [T, HV], [T, HV, K] or [HV], by rule
    beta: Tensor | None  # [T, HV]; None for Lightning
    out: Tensor  # [T, HV, V]
    state: Tensor  # [slots, HV, V, K], the pool of `initial`
    sequences: int
    window: int
    cu_seqlens: Tensor | None  # [N + 1]; without it, request n starts at token n * window
    parents: Tensor | None  # [N, >= window]; an entry outside [0, t) means t - 1
    # Also of the convolution's state. With a slot table, slots are [N, S], and the column is
    # clamp(start_counts[n], 1, S) - 1, or 0 without `start_counts`.
    initial: Rows
    start_counts: Tensor | None  # [N]
    # The state after token t goes to pool[slots[n, t], t], or to pool[n, t] without slots. The pool is
    # [rows, >= window, HV, V, K], with the type and axis order of `state`. A slot table has a step stride of 0, and
    # snapshots have slots with a column stride of 0.
    saves: Rows
    update_state: bool  # the last token's state goes to the starting row, after all saves. Never with records or conv
    records: Records | None  # with L >= window
    record_rows: Rows
    fold: Accepted | None  # what to commit first, from `records` and the windows
    conv: tuple[ConvPart, ConvPart, ConvPart] | None  # never with a slot table
    window_rows: Rows
    norm: GatedNorm | None
    gate: Gate | None
    normalize_qk: bool
    scale: float
    pdl: bool | None

    @property
    def device(self) -> torch.device:
        return self.state.device

    @property
    def has_slot_table(self) -> bool:
        return self.initial.slots is not None and self.initial.slots.ndim == 2


def check_verify(
    rule: Rule,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None,
    state: Tensor,
    *,
    window: int,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    parents: Tensor | None,
    accepted: Tensor | None,
    path: Tensor | None,
    snapshots: Tensor | None,
    records: Records | None,
    scratch_rows: Tensor | None,
    update_state: bool,
    scale: float | None,
    out: Tensor | None,
    slot_zero_is_padding: bool,
    pdl: bool | None,
    conv: Conv | None = None,
    conv_windows: Tensor | None = None,
    split_conv: SplitConv | None = None,
    norm: GatedNorm | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
) -> VerifyCall:
    tokens, value_heads, value_dim, key_dim = check_activations(q, k, v)
    device, out_shape = q.device, (tokens, value_heads, value_dim)
    check_gates(rule, g, beta, gate, tokens, value_heads, key_dim, device)
    check_flags(normalize_qk, slot_zero_is_padding, pdl)
    check_flag("update_state", update_state)
    check_count("window", window, MAX_WINDOW)
    scale = check_scale(scale, key_dim)
    requests = count_requests(cu_seqlens, tokens, window, device)
    check_tensor("state", state, ("slots", value_heads, value_dim, key_dim), FLOAT_DTYPES, device)
    check_writable("state", state)
    if parents is not None:
        _check_table("parents", parents, requests, window, device)
    if norm is not None:
        check_norm(norm, out_shape, device)

    table = slots if isinstance(slots, Tensor) and slots.ndim == 2 else None
    _refuse_together(("a slot table", table), ("snapshots", snapshots), ("records", records))
    _refuse_together(("a slot table", table), ("conv", conv), ("split_conv", split_conv))
    for other in (("records", records), ("conv", conv), ("split_conv", split_conv)):
        _refuse_together(other, ("update_state", update_state or None))

    initial, saves = Rows(state, slots, int(slot_zero_is_padding), len(state)), NO_ROWS
    if table is None:
        check_rows("slots", slots, "state", len(state), requests, device)
    else:
        _check_table("slots", table, requests, window, device)
        check_indices("accepted", accepted, requests, device)
        saves = initial._replace(pool=state[:, None].expand(-1, window, -1, -1, -1))
    if snapshots is not None:
        saves = _check_snapshots(snapshots, scratch_rows, state, requests, window)

    widths = (q.shape[1] * key_dim, q.shape[1] * key_dim, value_heads * value_dim)
    parts, window_rows = _check_convs(conv, conv_windows, split_conv, widths, state, window, parents is None), NO_ROWS
    if parts is not None and (windows := parts[0].windows) is not None:
        name = "conv_windows" if split_conv is None else "split_conv.windows_q"
        check_rows("scratch_rows", scratch_rows, name, len(windows), requests, device)
        window_rows = Rows(None, scratch_rows, 0, len(windows))
    elif snapshots is None and scratch_rows is not None:
        raise ValueError("scratch_rows: expected snapshots or conv windows for it to index, got neither")

    record_rows, fold = NO_ROWS, None
    if records is not None:
        record_rows = check_records(records, state, slots, requests, rule, k.shape[1])
        _check_recording(records, window, normalize_qk)
        if accepted is not None:
            fold = check_accepted(accepted, path, records.keys.shape[2], requests, device)
            _check_folded_conv(parts, slots, scratch_rows)
    elif accepted is not None and table is None:
        raise ValueError("accepted: expected a slot table or records for it to pick from, got neither")
    if path is not None and fold is None:
        raise ValueError("path: expected records and accepted with it, got a call that commits nothing")

    return VerifyCall(
        rule, q, k, v, g, beta, check_out(out, out_shape, v), state, requests, window, cu_seqlens, parents,
        initial, None if table is None else accepted, saves, update_state, records, record_rows, fold,
        parts, window_rows, norm, gate, normalize_qk, scale, pdl,
    )  # fmt: skip


def _refuse_together(*options: tuple[str, object]) -> None:
    given = [name for name, value in options if value is not None]
    if len(given) > 1:
        raise ValueError(f"{given[1]}: expected a call without {given[0]}, got both")


def _check_steps(name: str, steps: int, window: int) -> None:
    if steps < window:
        raise ValueError(f"{name}: expected an entry for each of the window's {window} tokens, got {steps}")


def _check_table(name: str, table: Tensor, requests: int, window: int, device: torch.device) -> None:
    _check_steps(name, check_tensor(name, table, (requests, "steps"), INDEX_DTYPES, device).shape[1], window)


def _check_snapshots(snapshots: Tensor, rows: Tensor | None, state: Tensor, requests: int, window: int) -> Rows:
    check_tensor("snapshots", snapshots, ("rows", "steps", *state.shape[1:]), (state.dtype,), state.device)
    _check_steps("snapshots", snapshots.shape[1], window)
    check_writable("snapshots", snapshots)
    if (snapshots.stride(-1) < snapshots.stride(-2)) != (state.stride(-1) < state.stride(-2)):
        raise ValueError(
            f"snapshots: expected V and K in the order that state has them in memory, "
            f"got strides {list(snapshots.stride())} beside {list(state.stride())}"
        )
    check_rows("scratch_rows", rows, "snapshots", len(snapshots), requests, state.device)
    return Rows(snapshots, None if rows is None else rows[:, None].expand(-1, window), 0, len(snapshots))


def _check_recording(records: Records, window: int, normalize_qk: bool) -> None:
    _check_steps("records.keys", records.keys.shape[2], window)
    for name in ("keys", "values", "decays", "betas"):
        if (buffer := getattr(records, name)) is not None:
            check_writable(f"records.{name}", buffer)
    if records.betas is not None and records.normalize_keys != normalize_qk:
        raise ValueError(
            f"records.normalize_keys: expected {normalize_qk}, like normalize_qk, got {records.normalize_keys}"
        )


def _check_folded_conv(parts: tuple[ConvPart, ...] | None, slots: Tensor | None, scratch_rows: Tensor | None) -> None:
    if parts is None:
        return
    if parts[0].windows is None:
        raise ValueError("conv_windows: expected the windows that accepted picks from, got None")
    if scratch_rows is None and slots is not None:
        raise ValueError(
            "scratch_rows: expected rows that stay with a request from step to step, such as slots, got None"
        )


def _check_convs(
    conv: Conv | None,
    windows: Tensor | None,
    split: SplitConv | None,
    widths: tuple[int, int, int],
    state: Tensor,
    window: int,
    is_chain: bool,
) -> tuple[ConvPart, ConvPart, ConvPart] | None:
    if conv is None:
        if windows is not None:
            raise ValueError("conv_windows: expected conv with it, got None")
        return None if split is None else _check_split_conv(split, widths, state, window, is_chain)
    check_conv(conv, len(state), sum(widths), state.device)
    if windows is not None:
        check_tensor("conv_windows", windows, ("rows", "steps", *conv.state.shape[1:]), FLOAT_DTYPES, state.device)
        _check_window_layout("conv_windows", windows, window, is_chain)
    q, k, v = (
        ConvPart(
            conv.weight[begin:end],
            None if conv.bias is None else conv.bias[begin:end],
            conv.state[:, begin:end],
            None if windows is None else windows[:, :, begin:end],
        )
        for begin, end in pairwise(accumulate(widths, initial=0))
    )
    return q, k, v


def _check_split_conv(
    split: SplitConv, widths: tuple[int, int, int], state: Tensor, window: int, is_chain: bool
) -> tuple[ConvPart, ConvPart, ConvPart]:
    if not isinstance(split, SplitConv):
        raise TypeError(f"split_conv: expected a SplitConv, got {type(split).__name__}")

    def check(field: str, part: str, *shape: int | str) -> Tensor:
        dtypes = FLOAT_DTYPES if part == "q" else (getattr(split, f"{field}_q").dtype,)
        return check_tensor(
            f"split_conv.{field}_{part}", getattr(split, f"{field}_{part}"), shape, dtypes, state.device
        )

    def check_part(part: str, width: int) -> ConvPart:
        weight, history = check("weight", part, width, CONV_WIDTH), check("state", part, len(state), width, 3)
        check_writable(f"split_conv.state_{part}", history)
        leading = ("rows", "steps") if part == "q" else split.windows_q.shape[:2]
        windows = check("windows", part, *leading, width, 3)
        _check_window_layout(f"split_conv.windows_{part}", windows, window, is_chain)
        return ConvPart(weight, None, history, windows)

    q, k, v = map(check_part, "qkv", widths)
    return q, k, v


def _check_window_layout(name: str, windows: Tensor, window: int, is_chain: bool) -> None:
    """A chain's windows may slide over one run of inputs, since those that overlap agree."""
    rows, steps, channels, taps = windows.shape
    _check_steps(name, steps, window)
    if is_chain and windows.stride(1) == windows.stride(3):
        windows = windows.as_strided((rows, steps + taps - 1, channels), windows.stride()[:3])
    check_writable(name, windows)
