"""What the kernels of speculative decoding share: a request's tokens, its tree, and one step of the recurrence.

Every index is compared in its own type before it is narrowed, so no value of it reaches other memory.
"""

import triton
import triton.language as tl

from pla.kernels.triton.numerics import NORM_EPSILON


@triton.jit
def load_fp32(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def first_token(cu_seqlens: tl.tensor, n: tl.tensor, window: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    offset = n * window
    if cu_seqlens is not None:
        offset = tl.minimum(tl.maximum(tl.load(cu_seqlens + n).to(tl.int64), 0), tokens)
    return offset


@triton.jit
def parent_of(t: tl.tensor, parents: tl.tensor, first: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The request's entries start at `parents[first]`. Outside the request this is `t - 1`, as in a chain."""
    parent = t - 1
    if parents is not None:
        given = tl.load(parents + first + t, mask=(t > 0) & (t < length), other=-1).to(tl.int64)
        parent = tl.where((given >= 0) & (given < t), given, parent)
    return parent


@triton.jit
def normalize(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, 0) + NORM_EPSILON)


@triton.jit
def advance(
    state: tl.tensor,  # [VALUE_BLOCK, KEY_BLOCK]
    key: tl.tensor,  # [1, KEY_BLOCK]
    value: tl.tensor,  # [VALUE_BLOCK, 1]
    decay: tl.tensor,  # [1, KEY_BLOCK], or one
    strength: tl.tensor,  # beta, or None if `value` is the update already
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the new state and the update. It rounds as decode does."""
    state *= decay
    if strength is not None:
        value = strength * (value - tl.sum(state * key, 1, keep_dims=True))
    return tl.fma(value, key, state), value
