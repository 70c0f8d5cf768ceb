"""The argument bundles that `pla.kernels` and `pla.reference` both export."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, check_count, check_tensor

CHECKPOINT_INTERVAL = 64
NORM_EPSILON = 1e-6
CONV_WIDTH = 4
MAX_RING_CAPACITY = 16
MAX_WINDOW = 32
MAX_RECORDS = 32
CONTENT_DIM, ROTARY_DIM = 512, 64
MAX_QUERY_WINDOW = 8
MAX_PARTITIONS = 1024
FP8 = torch.float8_e4m3fn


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

    A layer step whose q, k and v are equally wide also takes a `weight` of `[3, C / 3, 4]`, with any strides.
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

    `keys` may have the steps' H key heads instead. The value heads that share one must then have equal fill counts,
    which every operator keeps so.
    """

    keys: Tensor
    updates: Tensor
    decays: Tensor
    fill: Tensor

    @classmethod
    def for_pool(
        cls, state: Tensor, rule: Literal["gdn", "kda", "lightning"], capacity: int = 7, *, key_heads: int | None = None
    ) -> "UpdateRing":
        """An empty ring, with which the pool is written once in `capacity + 1` steps.

        Given the steps' `key_heads`, it keeps each key once, and not for each value head, and its L axis lies
        outside the heads in memory.
        """
        value_heads = check_tensor("state", state, ("slots", "HV", "V", "K"), FLOAT_DTYPES, None).shape[1]
        check_count("capacity", capacity, MAX_RING_CAPACITY)
        if key_heads is not None:
            check_count("key_heads", key_heads, value_heads)
            if value_heads % key_heads:
                raise ValueError(f"key_heads: expected a divisor of the state's {value_heads} heads, got {key_heads}")
        fill = state.new_zeros(state.shape[:2], dtype=torch.int32)
        return cls(*_empty_updates(state, rule, capacity, key_heads), fill)


@dataclass(frozen=True, eq=False)
class Records:
    """What verify keeps of each token, so that the accepted ones can be replayed. Entry t is token t of the window.

    Without `betas` an entry is an update, as in an `UpdateRing`: the key as it was used, u, and the decay's factor.

        S = S * decays[t] + outer(values[t], keys[t])

    With `betas` it is the token's input, and replay redoes the delta rule: k before its norm, v, the activated log
    decay and the activated beta. `normalize_keys` then says whether to normalise k, like verify's `normalize_qk`.

    `keys` is `[rows, HV, L, K]`, `values` is `[rows, HV, L, V]`, `decays` is `[rows, HV, L, K]` for KDA and
    `[rows, HV, L, 1]` otherwise, and `betas` is `[rows, HV, L]`. Each has any float type. Request n has row `rows[n]`,
    which defaults to its slot.

    `keys` may have verify's H key heads instead, and then holds each key once for its group of value heads.
    """

    keys: Tensor
    values: Tensor
    decays: Tensor
    betas: Tensor | None = None
    rows: Tensor | None = None
    normalize_keys: bool = False

    @classmethod
    def for_pool(cls, state: Tensor, rule: Literal["gdn", "kda", "lightning"], window: int) -> "Records":
        """Updates in fp32, which lose nothing, for each slot. If `state` has a layer axis, so do they."""
        layers = ("layers",) if isinstance(state, Tensor) and state.ndim == 5 else ()
        check_tensor("state", state, (*layers, "slots", "HV", "V", "K"), FLOAT_DTYPES, None)
        check_count("window", window, MAX_RECORDS)
        return cls(*_empty_updates(state, rule, window))

    def layer(self, index: int) -> "Records":
        """A view of one layer, for verify, of records that have a layer axis."""
        betas = None if self.betas is None else self.betas[index]
        return replace(self, keys=self.keys[index], values=self.values[index], decays=self.decays[index], betas=betas)


@dataclass(frozen=True, eq=False)
class SplitConv:
    """Verify's `conv` and `conv_windows`, for a layer that keeps q, k and v in tensors of their own. It has no bias."""

    weight_q: Tensor
    weight_k: Tensor
    weight_v: Tensor
    state_q: Tensor
    state_k: Tensor
    state_v: Tensor
    windows_q: Tensor
    windows_k: Tensor
    windows_v: Tensor


def _empty_updates(
    state: Tensor, rule: str, capacity: int, key_heads: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    if rule not in ("gdn", "kda", "lightning"):
        raise ValueError(f"rule: expected 'gdn', 'kda' or 'lightning', got {rule!r}")
    *leading, heads, value_dim, key_dim = state.shape
    dtype = torch.promote_types(state.dtype, torch.float32)

    def zeros(count: int, width: int) -> Tensor:
        if key_heads is None:
            return state.new_zeros((*leading, count, capacity, width), dtype=dtype)
        # What a step appends to a row is then in one piece, which memory takes a little faster.
        return state.new_zeros((*leading, capacity, count, width), dtype=dtype).transpose(-2, -3)

    return zeros(key_heads or heads, key_dim), zeros(heads, value_dim), zeros(heads, key_dim if rule == "kda" else 1)


@dataclass(frozen=True, eq=False)
class LatentCache:
    """MLA's paged cache. A token's key is its content and its rotary part, and its value is its content.

    `content` is `[pages, page size, 512]` and `rotary` is `[pages, page size, 64]`, often views of one buffer. Both
    have the type of the queries, or `content` is `torch.float8_e4m3fn` and stands for itself times the fp32 `scales`,
    `[pages, page size]`.
    """

    content: Tensor
    rotary: Tensor
    scales: Tensor | None = None
