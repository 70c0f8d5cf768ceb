"""Checks of the numbers in a tensor. `rows` picks those along its first axis that the call reads; None is all."""

from collections.abc import Callable

import torch
from torch import Tensor

from pla._options import FP8, Conv, Gate, UpdateRing


def check_finite(name: str, tensor: Tensor | None, rows: Tensor | None = None, used: Tensor | None = None) -> None:
    _refuse(name, tensor, rows, lambda x: ~x.isfinite(), "finite values", used=used)


def check_finite_at(name: str, tensor: Tensor | None, place: dict[int, int], is_logarithm: bool = False) -> None:
    """`place` gives the index on some of the axes. A logarithm may be -inf."""
    if tensor is None:
        return
    part = tensor[tuple(place.get(axis, slice(None)) for axis in range(tensor.ndim))]
    bad = ~part.isfinite() & ~(part.isneginf() & is_logarithm)
    if bad.any():
        rest = iter(bad.nonzero()[0].tolist())
        first = [place[axis] if axis in place else next(rest) for axis in range(tensor.ndim)]
        raise ValueError(f"{name}: expected finite values, got {tensor[tuple(first)].item():.7g} at {name}{first}")


def check_gates(g: Tensor, beta: Tensor | None, gate: Gate | None, tokens: Tensor) -> None:
    decay_rows = None if beta is None else tokens  # Lightning's decay has no token axis
    _refuse("g", g, decay_rows, torch.isnan, "no NaN")
    _refuse("beta", beta, tokens, torch.isnan, "no NaN")
    if gate is not None:
        _refuse("gate.A_log", gate.A_log, None, torch.isnan, "no NaN")
        _refuse("gate.dt_bias", gate.dt_bias, None, torch.isnan, "no NaN")
        return
    raw = ". A raw projection needs gate=Gate(...)"
    multiplier = ". g is the logarithm of the decay: if this is the multiplier itself, pass g.log()"
    _refuse("g", g, decay_rows, lambda x: x > 0, "a log decay <= 0", multiplier + ("" if beta is None else raw))
    _refuse("beta", beta, tokens, lambda x: (x < 0) | (x > 2), "values in [0, 2]", raw)


def check_exponent_sums(sums: Tensor, used: Tensor) -> None:
    _refuse("sums", sums, None, lambda x: ~x.isfinite() | (x < 0), "finite sums of exponentials, >= 0", used=used)


def check_conv(conv: Conv, rows: Tensor) -> None:
    check_finite("conv.weight", conv.weight)
    check_finite("conv.bias", conv.bias)
    check_finite("conv.state", conv.state, rows)


def check_ring(ring: UpdateRing, rows: Tensor) -> None:
    capacity = ring.keys.shape[2]
    _refuse("ring.fill", ring.fill, rows, lambda x: (x < 0) | (x > capacity), f"counts from 0 to L = {capacity}")
    group = ring.fill.shape[1] // ring.keys.shape[1]
    equal = f"equal counts within each group of {group} heads that share their keys"
    _refuse("ring.fill", ring.fill, rows, lambda x: x != x[:, ::group].repeat_interleave(group, dim=1), equal)
    pending = (torch.arange(capacity, device=rows.device) < ring.fill[rows][..., None])[..., None]
    check_finite("ring.keys", ring.keys, rows, pending[:, ::group])
    check_finite("ring.updates", ring.updates, rows, pending)
    check_finite("ring.decays", ring.decays, rows, pending)


def _refuse(
    name: str,
    tensor: Tensor | None,
    rows: Tensor | None,
    is_bad: Callable[[Tensor], Tensor],
    expected: str,
    hint: str = "",
    used: Tensor | None = None,
) -> None:
    """Raises for the first bad element. `used` is a mask that broadcasts over `tensor[rows]`."""
    if tensor is None:
        return
    read = tensor if rows is None else tensor[rows]
    bad = is_bad(read.half() if read.dtype is FP8 else read)  # PyTorch has no `isfinite` for FP8
    if used is not None:
        bad = bad & used
    if not bad.any():
        return
    # Not `nonzero`, which would list every element of a tensor that is all NaN.
    first = bad.flatten().to(torch.uint8).argmax().cpu()
    place = [int(index) for index in torch.unravel_index(first, bad.shape)]
    if rows is not None:
        place[0] = int(rows[place[0]])
    raise ValueError(f"{name}: expected {expected}, got {tensor[tuple(place)].item():.7g} at {name}{place}{hint}")
