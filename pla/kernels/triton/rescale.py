"""GDN's second prefill kernel: fp16 copies of q and k, each row divided by a power of two to a norm in [1/2, 1).

    queries, keys     [chunks, H, CHUNK, KEY_BLOCK], zero past the chunk's length and past K; queries as in `tiles`
    factors           [chunks, H, 2, CHUNK]: what to multiply a query and a key by, normalisation and scale included

The copies of 16-bit keys are exact, so a repeated key stays one direction. fp32 keys get a low part for that.
"""

import triton
import triton.language as tl

from pla.kernels.triton.numerics import NORM_EPSILON, exponent_of, power_of_two, split_fp16
from pla.kernels.triton.plan import read_chunk
from pla.kernels.triton.tiles import store_tile

FACTORS = tl.constexpr(2)
QUERY_FACTOR, KEY_FACTOR = (tl.constexpr(index) for index in range(2))


@triton.jit
def rescaled_rows(pointers: tl.tensor, mask: tl.tensor, normalize: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rows = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    squared_norm = tl.sum(rows * rows, 1)
    exponent = (exponent_of(squared_norm) >> 1) + 1
    factor = power_of_two(exponent) * tl.where(normalize != 0, tl.rsqrt(squared_norm + NORM_EPSILON), 1.0)
    return rows * power_of_two(-exponent)[:, None], factor


@triton.jit(do_not_specialize=["tokens", "heads", "normalize"])
def rescale_kernel(
    chunk_table: tl.tensor,
    q: tl.tensor,  # [T, H, K]
    k: tl.tensor,  # [T, H, K]
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    keys_low: tl.tensor,  # or None
    factors: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    scale: tl.tensor,
    normalize: tl.tensor,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    first_token, length = read_chunk(chunk_table, tl.program_id(0) // heads, tokens)
    if length <= 0:
        return
    head = (tl.program_id(0) % heads).to(tl.int64)
    index, channel = tl.arange(0, CHUNK), tl.arange(0, KEY_BLOCK)[None, :]
    token = first_token + index[:, None]
    inside = (index[:, None] < length) & (channel < KEY_DIM)
    tile = tl.program_id(0).to(tl.int64) * (CHUNK * KEY_BLOCK)
    factors += tl.program_id(0).to(tl.int64) * (FACTORS * CHUNK) + index

    q += token * q_strides[0] + head * q_strides[1] + channel.to(tl.int64) * q_strides[2]
    query_rows, query_factor = rescaled_rows(q, inside, normalize)
    store_tile(queries + tile, query_rows)
    tl.store(factors + QUERY_FACTOR * CHUNK, scale * query_factor)

    k += token * k_strides[0] + head * k_strides[1] + channel.to(tl.int64) * k_strides[2]
    key_rows, key_factor = rescaled_rows(k, inside, normalize)
    key_high, key_low = split_fp16(key_rows)
    copy = tile + index[:, None] * KEY_BLOCK + channel
    tl.store(keys + copy, key_high)
    if keys_low is not None:
        tl.store(keys_low + copy, key_low)
    tl.store(factors + KEY_FACTOR * CHUNK, key_factor)
