"""The error of a result against the float64 reference, for each (sequence, head)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

PREFILL_LIMIT = 0.005
DEGENERATE_LIMIT = 0.01
ELEMENT_LIMIT = 0.05
STEP_LIMIT = 1e-5
MLA_LIMIT = 0.005

# States are compared this many elements at a time, so that thousands of them need little memory in float64.
BLOCK_ELEMENTS = 2**26

_FLOAT64_EXPONENT = 0x7FF << 52


class Errors(NamedTuple):
    """Every field is `[N, HV]`. A NaN on either side makes the error infinite, so that it never passes."""

    rms: Tensor  # RMS of the difference, over `size`
    element: Tensor  # the largest difference, over `largest`
    size: Tensor
    largest: Tensor

    @property
    def worst(self) -> float:
        """The RMS error of the worst (sequence, head)."""
        return float(self.rms.max()) if self.rms.numel() else 0.0

    def failing(self, limit: float) -> Tensor:
        return (self.rms > limit) | (self.element > ELEMENT_LIMIT)

    def passes(self, limit: float = PREFILL_LIMIT) -> bool:
        return not self.failing(limit).any()


class PrefillErrors(NamedTuple):
    out: Errors
    state: Errors

    def passes(self, limit: float = PREFILL_LIMIT) -> bool:
        return self.out.passes(limit) and self.state.passes(limit)


def prefill_errors(
    out: Tensor,  # [T, HV, V]
    final: Tensor,  # [N, HV, V, K]
    expected_out: Tensor,
    expected_final: Tensor,
    q: Tensor,  # [T, H, K], as the recurrence sees it: after any normalisation, before the scale
    offsets: Tensor | Sequence[int],  # [N + 1]
    scale: float,
) -> PrefillErrors:
    return PrefillErrors(
        output_errors(out, expected_out, expected_final, q, offsets, scale), state_errors(final, expected_final)
    )


def output_errors(
    out: Tensor, expected: Tensor, expected_final: Tensor, q: Tensor, offsets: Tensor | Sequence[int], scale: float
) -> Errors:
    """Rows outside `offsets` are not looked at.

    A short sequence's output can be near zero by chance, so neither divisor goes below the output's typical size,
    `scale * RMS(|q|) * RMS(final state)`.
    """
    _check_same_shape("out", out, expected)
    offsets = torch.as_tensor(offsets, device=out.device).long()
    if len(offsets) != len(expected_final) + 1:
        raise ValueError(f"offsets: expected {len(expected_final) + 1}, one more than the states, got {len(offsets)}")
    lengths = offsets.diff()
    sequence = torch.repeat_interleave(lengths)
    rows = slice(int(offsets[0]), int(offsets[-1]))

    def over_tokens(per_token: Tensor, reduction: str) -> Tensor:
        per_token = _nan_to_inf(per_token)
        total = per_token.new_zeros((len(lengths), per_token.shape[1]))
        return total.scatter_reduce_(0, sequence[:, None].expand_as(per_token), per_token, reduction)

    def rms(per_token: Tensor) -> Tensor:
        return (over_tokens(per_token.square(), "sum") / lengths.clamp(min=1)[:, None]).sqrt()

    expected = expected[rows].double()
    difference = out[rows] - expected
    q_length = rms(vector_norm(q[rows].double(), dim=-1)).repeat_interleave(out.shape[1] // q.shape[1], dim=1)
    typical = abs(scale) * q_length * torch.cat([_rms(block) for block in _blocks(expected_final)])
    return _relative(
        rms(_rms(difference)),
        over_tokens(_peak(difference), "amax"),
        torch.maximum(rms(_rms(expected)), typical),
        torch.maximum(over_tokens(_peak(expected), "amax"), typical),
    )


def state_errors(state: Tensor, expected: Tensor) -> Errors:
    """Both are `[N, HV, V, K]`."""
    _check_same_shape("state", state, expected)
    parts = []
    for actual, wanted in zip(_blocks(state), _blocks(expected), strict=True):
        difference = actual - wanted.double()
        parts.append((_rms(difference), _peak(difference), _rms(wanted), _peak(wanted)))
    return _relative(*(torch.cat(column) for column in zip(*parts, strict=True)))


def errors_beyond_rounding(actual: Tensor, expected: Tensor, floor: Tensor | float = 0.0, ulps: float = 0.5) -> Errors:
    """Both lead with `[N, HV]`. Only what rounding to `actual`'s dtype cannot explain counts as a difference.

    So one tight limit serves every dtype, and truncating or rounding twice fails. No divisor goes below `floor`.
    """
    _check_same_shape("result", actual, expected)
    parts = []
    for block, wanted in zip(_blocks(actual), _blocks(expected), strict=True):
        exact = wanted.double()
        # Kernels may flush what is subnormal in fp32.
        allowance = (ulps * _ulp(exact, actual.dtype)).clamp(min=torch.finfo(torch.float32).tiny)
        excess = ((block - exact).abs() - allowance).clamp(min=0)
        parts.append((_rms(excess), _peak(excess), _rms(exact), _peak(exact)))
    rms, peak, size, largest = (torch.cat(column) for column in zip(*parts, strict=True))
    least = torch.as_tensor(floor, dtype=torch.float64, device=size.device)
    return _relative(rms, peak, torch.maximum(size, least), torch.maximum(largest, least))


def _ulp(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype`'s numbers around the float64 `x`."""
    info = torch.finfo(dtype)
    power_of_two = (x.abs().clamp(min=info.tiny).view(torch.int64) & _FLOAT64_EXPONENT).view(torch.float64)
    return power_of_two * info.eps


def first_bad_token(out: Tensor, expected: Tensor, size: float, largest: float, limit: float) -> int:
    """The first row of one failing head's `[L, V]` output that breaks a limit on its own."""
    difference = out - expected.double()
    good = (_rms(difference) <= limit * size) & (_peak(difference) <= ELEMENT_LIMIT * largest)
    return int(good.int().argmin())


def _relative(rms: Tensor, peak: Tensor, size: Tensor, largest: Tensor) -> Errors:
    def ratio(difference: Tensor, divisor: Tensor) -> Tensor:
        quotient = torch.where(difference == 0, 0.0, _nan_to_inf(difference / divisor))
        return torch.where(divisor.isfinite(), quotient, math.inf)

    return Errors(ratio(rms, size), ratio(peak, largest), size, largest)


def _blocks(states: Tensor) -> list[Tensor]:
    rows = max(1, BLOCK_ELEMENTS // math.prod(states.shape[1:]))
    return [states[start : start + rows].flatten(2) for start in range(0, max(len(states), 1), rows)]


def _rms(x: Tensor) -> Tensor:
    norm: Tensor = vector_norm(x, dim=-1, dtype=torch.float64)
    return norm / math.sqrt(x.shape[-1])


def _peak(x: Tensor) -> Tensor:
    return x.abs().amax(-1).double()


def _nan_to_inf(x: Tensor) -> Tensor:
    return torch.where(x.isnan(), math.inf, x)


def _check_same_shape(name: str, actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape:
        raise ValueError(f"{name}: expected shape {list(expected.shape)}, got {list(actual.shape)}")
