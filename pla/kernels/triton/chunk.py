"""What the prepare kernels of GDN and KDA share: a program's chunk, its gates, and what it writes for `scan`.

triangles       [chunks, HV, 3, CHUNK^2]: the two parts of T = (I + A)^-1, and P, each as in `tiles`
coefficients    [chunks, HV, 5, CHUNK]
"""

import triton
import triton.language as tl

from pla.kernels.triton.numerics import ACTIVATED, LOG2_E, LOG_DECAY_FLOOR, activate_decay, sigmoid, split_fp16
from pla.kernels.triton.plan import clear_rows, read_chunk
from pla.kernels.triton.tiles import store_tile

TRIANGLES = tl.constexpr(3)
INVERSE_HIGH, INVERSE_LOW, SCORES = (tl.constexpr(index) for index in range(3))
COEFFICIENTS = tl.constexpr(5)
VALUE, PREDICTION, FROM_START, TO_END, OUTPUT = (tl.constexpr(index) for index in range(5))


@triton.jit
def open_chunk(
    chunk_table: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    tokens: tl.tensor,
    value_heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Whether there is work, the value head, the tokens and which are present. Clears a chunk of no sequence."""
    head = (tl.program_id(0) % value_heads).to(tl.int64)
    first_token, length = read_chunk(chunk_table, tl.program_id(0) // value_heads, tokens)
    token, present = first_token + tl.arange(0, CHUNK), tl.arange(0, CHUNK) < tl.abs(length)
    if length < 0:
        clear_rows(out + head * out_strides[1], out_strides, token, present, VALUE_DIM)
    return length > 0, head, token, present


@triton.jit
def load_log_decay(
    g: tl.tensor,  # pointers
    present: tl.tensor,
    a_log: tl.tensor,  # [HV] or None
    head: tl.tensor,
    dt_bias: tl.tensor,  # or None
    bias_index: tl.tensor,
    gate: tl.tuple,  # lower_bound, softplus_beta, softplus_threshold, beta_scale
    GATE: tl.constexpr,
) -> tl.tensor:
    """In base 2, and zero where not present."""
    log_decay = tl.load(g, mask=present, other=0.0).to(tl.float32)
    if GATE != ACTIVATED:
        x = log_decay + tl.load(dt_bias + bias_index).to(tl.float32)
        rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        log_decay = tl.where(present, activate_decay(x, rate, gate[0], gate[1], gate[2], GATE), 0.0)
    log_decay *= LOG2_E
    return tl.where(log_decay < LOG_DECAY_FLOOR, LOG_DECAY_FLOOR, log_decay)


@triton.jit
def load_beta(beta: tl.tensor, present: tl.tensor, gate: tl.tuple, GATE: tl.constexpr) -> tl.tensor:
    strength = tl.load(beta, mask=present, other=0.0).to(tl.float32)
    if GATE != ACTIVATED:
        strength = tl.where(present, gate[3] * sigmoid(strength), 0.0)
    return strength


@triton.jit
def _invert(couplings: tl.tensor, CHUNK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """(I + couplings)^-1 as two fp16 parts.

    The high part comes from block substitution, doubling the diagonal blocks. One Newton step gives the low part,
    without which near-collinear keys and beta near 2 lose several percent.
    """
    distance = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    identity = tl.where(distance == 0, 1.0, 0.0)
    high, low = split_fp16(-couplings)
    unrounded = identity - tl.where(distance == 1, couplings, 0.0)
    for level in tl.static_range(1, 6):
        if (1 << level) < CHUNK:
            inverse = unrounded.to(tl.float16)
            # A product, since a selection would be made after rounding, an element at a time.
            joining = tl.dot(inverse, high) * tl.where((distance >> level) == 1, 1.0, 0.0)
            unrounded = tl.dot(joining.to(tl.float16), inverse, unrounded)
    inverse = unrounded.to(tl.float16)
    residual = tl.dot(low, inverse, tl.dot(high, inverse, identity - inverse.to(tl.float32)))
    return inverse, tl.dot(inverse, residual.to(tl.float16)).to(tl.float16)


@triton.jit
def store_triangles(triangles: tl.tensor, couplings: tl.tensor, scores: tl.tensor) -> None:
    """Takes A from below the diagonal, and P from there and the diagonal."""
    size: tl.constexpr = scores.shape[0]
    row, column = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    triangles += tl.program_id(0).to(tl.int64) * (TRIANGLES * size * size)
    store_tile(triangles + SCORES * size * size, tl.where(row >= column, scores, 0.0))
    inverse_high, inverse_low = _invert(tl.where(row > column, couplings, 0.0), size)
    store_tile(triangles + INVERSE_HIGH * size * size, inverse_high)
    store_tile(triangles + INVERSE_LOW * size * size, inverse_low)
