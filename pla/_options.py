"""The argument bundles that `pla.kernels` and `pla.reference` both export."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, check_tensor

CHECKPOINT_INTERVAL = 64
NORM_EPSILON = 1e-6
CONV_WIDTH = 4
MAX_RING_CAPACITY = 16


@dataclass(frozen=True, eq=False)
class Gate:
    """Marks `g` and `beta` as raw projections, and holds what activates them.

        x    = g + dt_bias
        g    = -exp(A_log) * softplus(x)                 without lower_bound
        g    = lower_bound * sigmoid(exp(A_log) * x)     with it
        beta = beta_scale * sigmoid(beta)

    `A_log` is `[HV]`. `dt_bias` is `[HV]` for GDN and `[HV, K]` for KDA.
    """

    A_log: Tensor
    dt_bias: Tensor
    lower_bound: float | None = None
    softplus_beta: float = 1.0
    softplus_threshold: float = 20.0
    beta_scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Checkpoints:
    """Asks for the state after `positions[n, c]` tokens of sequence n in row `slots[n, c]` of `pool`.

    An entry is used when its position is a positive multiple of 64 within the sequence and its slot is in the pool.
    """

    pool: Tensor
    positions: Tensor
    slots: Tensor


@dataclass(frozen=True, eq=False)
class Conv:
    """A causal convolution of width 4 over each of C channels, followed by SiLU.

        y     = silu(bias + weight[:, :3] . state + weight[:, 3] * x)
        state = (state[:, 1], state[:, 2], x)

    `weight` is `[C, 4]` and `bias` is `[C]`. `state` is a pool `[slots, C, 3]` of the last three raw inputs, oldest
    first, updated in place. One stored as `[slots, 3, C]` is passed as `state.transpose(-1, -2)`.
    """

    weight: Tensor
    state: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True, eq=False)
class GatedNorm:
    """The RMSNorm that ends a layer: `o * rsqrt(mean(o * o) + eps) * weight * activation(gate)`, for each head.

    `weight` is `[V]`, and `gate` is `[N, HV, V]`.
    """

    weight: Tensor
    gate: Tensor
    eps: float = 1e-6
    activation: Literal["silu", "sigmoid"] = "silu"


@dataclass(frozen=True, eq=False)
class UpdateRing:
    """Decode steps that are not yet in the pool. The true state of a row and head is the pool's after

        for j in range(fill):  S = S * decays[j] + outer(updates[j], keys[j])

    A step appends its entry, or, if all L are taken, writes the state to the pool and empties the ring.

    `keys` is `[slots, HV, L, K]` and `updates` is `[slots, HV, L, V]`. `decays` holds factors, not logarithms:
    `[slots, HV, L, K]` for KDA and `[slots, HV, L, 1]` otherwise. All three are fp32. `fill` is `[slots, HV]`, int32.
    """

    keys: Tensor
    updates: Tensor
    decays: Tensor
    fill: Tensor

    @classmethod
    def for_pool(cls, state: Tensor, rule: Literal["gdn", "kda", "lightning"], capacity: int = 7) -> "UpdateRing":
        """An empty ring, with which the pool is written once in `capacity + 1` steps."""
        check_tensor("state", state, ("slots", "HV", "V", "K"), FLOAT_DTYPES, None)
        if rule not in ("gdn", "kda", "lightning"):
            raise ValueError(f"rule: expected 'gdn', 'kda' or 'lightning', got {rule!r}")
        if isinstance(capacity, bool) or not isinstance(capacity, int):
            raise TypeError(f"capacity: expected an int, got {type(capacity).__name__}")
        if not 1 <= capacity <= MAX_RING_CAPACITY:
            raise ValueError(f"capacity: expected 1 to {MAX_RING_CAPACITY}, got {capacity}")
        slots, heads, value_dim, key_dim = state.shape
        dtype = torch.promote_types(state.dtype, torch.float32)
        keys, updates, decays = (
            state.new_zeros((slots, heads, capacity, width), dtype=dtype)
            for width in (key_dim, value_dim, key_dim if rule == "kda" else 1)
        )
        return cls(keys, updates, decays, state.new_zeros((slots, heads), dtype=torch.int32))
