"""The calling convention that FLA set and others follow: `[B, T, heads, dim]` in, and a new fp32 state out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pla import kernels
from pla._checks import FLOAT_DTYPES, check_tensor
from pla._contract.shared import Rule, check_gate, check_heads, check_scale, check_sequences
from pla._options import Gate

# The output `[B, T, HV, V]`, and the final state if it was asked for.
Result = tuple[Tensor, Tensor | None]

_PREFILL: dict[Rule, Callable[..., Tensor]] = {
    "gdn": kernels.gdn_prefill,
    "kda": kernels.kda_prefill,
    "lightning": kernels.lightning_prefill,
}
_DECODE: dict[Rule, Callable[..., Tensor]] = {
    "gdn": kernels.gdn_decode,
    "kda": kernels.kda_decode,
    "lightning": kernels.lightning_decode,
}


@dataclass
class BatchedCall:
    """Making one raises `TypeError` or `ValueError` for whatever the kernels would refuse, and launches nothing.

    So an integration can learn whether a call is served while there is still time to leave it to its host.
    """

    rule: Rule
    q: Tensor  # [B, T, H, K]
    k: Tensor  # [B, T, H, K]
    v: Tensor  # [B, T, HV, V]
    g: Tensor  # [B, T, HV], [B, T, HV, K] or [HV], by rule
    beta: Tensor | None  # [B, T, HV]; None for Lightning
    initial_state: Tensor | None = None  # [N, HV, K, V], only read
    output_final_state: bool = False
    state_v_first: bool = False  # makes both states [N, HV, V, K]
    cu_seqlens: Tensor | None = None  # [N + 1], with B = 1; without it N = B
    gate: Gate | None = None
    normalize_qk: bool = False
    scale: float | None = None
    out: Tensor | None = None  # [B, T, HV, V]

    def __post_init__(self) -> None:
        batch, length, heads, key_dim = check_queries(self.q).shape
        dtype, device = (self.q.dtype,), self.q.device
        check_tensor("k", self.k, (batch, length, heads, key_dim), dtype, device)
        _, _, value_heads, value_dim = check_tensor("v", self.v, (batch, length, "HV", "V"), dtype, device).shape
        check_heads(heads, value_heads, key_dim, value_dim)
        check_scale(self.scale, key_dim)
        if self.rule == "lightning":
            check_tensor("g", self.g, (value_heads,), FLOAT_DTYPES, device)
        else:
            decay_shape = (value_heads, key_dim) if self.rule == "kda" else (value_heads,)
            check_tensor("g", self.g, (batch, length, *decay_shape), FLOAT_DTYPES, device)
            check_tensor("beta", self.beta, (batch, length, value_heads), FLOAT_DTYPES, device)
            check_gate(self.gate, decay_shape, device)

        sequences = batch
        if self.cu_seqlens is not None:
            if batch != 1:
                raise ValueError(f"q: expected a batch of 1 with cu_seqlens, got B = {batch}")
            sequences = check_sequences(self.cu_seqlens, None, device)
        head_shape = (value_dim, key_dim) if self.state_v_first else (key_dim, value_dim)
        self._state_shape = (sequences, value_heads, *head_shape)
        if self.initial_state is not None:
            check_tensor("initial_state", self.initial_state, self._state_shape, FLOAT_DTYPES, device)
        if self.out is not None and not check_tensor("out", self.out, self.v.shape, dtype, device).is_contiguous():
            raise ValueError(f"out: expected a contiguous tensor, got strides {list(self.out.stride())}")

    @property
    def is_step(self) -> bool:
        """Offsets rule it out even when T = N: only the device knows that no sequence has two tokens."""
        return self.q.shape[1] == 1 and self.cu_seqlens is None and self.initial_state is not None

    def run(self) -> Result:
        final = None
        # Without a pool for the result, the kernels would overwrite the initial state.
        if self.output_final_state or self.initial_state is not None:
            final = self.q.new_empty(self._state_shape, dtype=torch.float32)
        out = self.v.new_empty(self.v.shape) if self.out is None else self.out

        # With one token these are views, whatever the strides.
        inputs = [x.flatten(0, 1) for x in (self.q, self.k, self.v)]
        options: dict[str, Any] = {"final_state": self._as_pool(final), "scale": self.scale, "out": out.flatten(0, 1)}
        if self.beta is None:
            inputs.append(self.g)
        else:
            inputs += [self.g.flatten(0, 1), self.beta.flatten(0, 1)]
            options.update(gate=self.gate, normalize_qk=self.normalize_qk)

        state = self._as_pool(self.initial_state)
        if self.is_step:
            _DECODE[self.rule](*inputs, state, **options)
        else:
            _PREFILL[self.rule](*map(_with_channels_last, inputs), state, cu_seqlens=self._offsets(), **options)
        return out, final if self.output_final_state else None

    def _as_pool(self, state: Tensor | None) -> Tensor | None:
        return state if state is None or self.state_v_first else state.transpose(-1, -2)

    def _offsets(self) -> Tensor | None:
        batch, length = self.q.shape[:2]
        if batch == 1:
            return self.cu_seqlens
        return torch.arange(batch + 1, device=self.q.device) * length


def check_queries(q: Tensor) -> Tensor:
    return check_tensor("q", q, ("B", "T", "H", "K"), FLOAT_DTYPES, None)


def _with_channels_last(x: Tensor) -> Tensor:
    """PyTorch's convolution leaves the tokens innermost, a layout that the Hopper prefill declines."""
    return x.contiguous() if x.ndim == 3 and x.stride(2) != 1 else x
