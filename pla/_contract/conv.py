"""The contract of the causal convolution."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, check_flag, check_tensor, check_writable
from pla._contract.shared import Rows, check_out, check_sequences
from pla._options import CONV_WIDTH, Conv
from pla._overlap import describe_view, is_same_view, overlap


@dataclass(slots=True)
class ConvCall:
    """A packed convolution that passed the contract."""

    x: Tensor  # [T, C]
    conv: Conv
    out: Tensor  # [T, C]
    sequences: int
    cu_seqlens: Tensor | None  # [N + 1]
    has_initial_state: Tensor | None  # [N]
    rows: Rows  # of conv.state

    @property
    def device(self) -> torch.device:
        return self.x.device


def check_conv_prefill(
    x: Tensor,
    conv: Conv,
    *,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    has_initial_state: Tensor | None,
    out: Tensor | None,
    slot_zero_is_padding: bool,
) -> ConvCall:
    tokens, channels = check_tensor("x", x, ("T", "C"), FLOAT_DTYPES, None).shape
    rows = check_conv(conv, "slots", channels, x.device)
    sequences = check_sequences(cu_seqlens, has_initial_state, x.device)
    check_flag("slot_zero_is_padding", slot_zero_is_padding)
    if slots is not None:
        check_tensor("slots", slots, (sequences,), INDEX_DTYPES, x.device)
    elif rows < sequences:
        raise ValueError(f"conv.state: expected a row for each of the {sequences} sequences, got {rows} rows")
    out = check_out(out, (tokens, channels), x)
    # A token reads the three before it. The kernels work from a copy if `out` is `x`, and cannot see other overlaps.
    if out.untyped_storage() is x.untyped_storage() and not is_same_view(x, out) and overlap(x, out):
        raise ValueError(
            f"out: expected x itself or memory apart from it, got a view that overlaps x in part "
            f"(out is {describe_view(out)}; x is {describe_view(x)})"
        )
    pool = Rows(conv.state, slots, int(slot_zero_is_padding), rows)
    return ConvCall(x, conv, out, sequences, cu_seqlens, has_initial_state, pool)


def check_conv(conv: Conv, rows: int | str, channels: int, device: torch.device, takes_parts: bool = False) -> int:
    """Returns the rows of its state. With `takes_parts`, the weight may have an axis for q, k and v."""
    if not isinstance(conv, Conv):
        raise TypeError(f"conv: expected a Conv, got {type(conv).__name__}")
    in_parts = isinstance(conv.weight, Tensor) and conv.weight.ndim == 3 and len(conv.weight) == 3
    if in_parts and not takes_parts:
        raise ValueError(
            f"conv.weight: expected shape [{channels}, {CONV_WIDTH}], since only a layer step whose q, k and v are "
            f"equally wide takes one in three parts, got {list(conv.weight.shape)}"
        )
    weight_shape = (3, channels // 3, CONV_WIDTH) if in_parts else (channels, CONV_WIDTH)
    check_tensor("conv.weight", conv.weight, weight_shape, FLOAT_DTYPES, device)
    if conv.bias is not None:
        check_tensor("conv.bias", conv.bias, (channels,), FLOAT_DTYPES, device)
    check_tensor("conv.state", conv.state, (rows, channels, CONV_WIDTH - 1), FLOAT_DTYPES, device)
    check_writable("conv.state", conv.state)
    return conv.state.shape[0]
