"""The part of `prepare` that is KDA's own: a decay for each key channel, which goes into the tiles.

Tokens j < i differ in a highest bit, their level. Between them lies a pivot, where the two blocks of 2^level tokens
meet, and the decay from j to i is the decay from j to the pivot times that from the pivot to i. Both are at most 1, so
nothing is divided and nothing overflows, and one product of decayed tiles serves all pairs of a level.

The sums of log decays are products with a matrix of zeros and ones. Each span is thus summed on its own.
"""

import triton
import triton.language as tl

from pla.kernels.triton.numerics import split_fp16
from pla.kernels.triton.tiles import store_tile

# Log decays are rounded to fp16 times this, which keeps slow ones above its least numbers and the floor within it.
LOG_DECAY_SCALE = tl.constexpr(256.0)


@triton.jit
def _decay_over(spans: tl.tensor, scaled_logs: tl.tensor) -> tl.tensor:
    """For each token, over the tokens in its row of `spans`."""
    return tl.exp2(tl.dot(tl.where(spans, 1.0, 0.0).to(tl.float16), scaled_logs) * (1 / LOG_DECAY_SCALE))


@triton.jit
def decay_by_channel(
    query_rows: tl.tensor,  # [CHUNK, KEY_BLOCK], like the next two
    key_rows: tl.tensor,
    log_decay: tl.tensor,  # in base 2
    tiles: tl.tuple,  # where to write Q' 2^G, K' 2^G and the two parts of K' 2^(G[last] - G)
    channel_decays: tl.tensor,  # where to write 2^G[last]
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the decayed K' K'^T, right below the diagonal, and Q' K'^T, right on it too."""
    chunk: tl.constexpr = key_rows.shape[0]
    channel = tl.arange(0, key_rows.shape[1])
    row, column = tl.arange(0, chunk)[:, None], tl.arange(0, chunk)[None, :]
    tl.store(channel_decays + channel, tl.exp2(tl.sum(log_decay, 0)))
    scaled_logs = (log_decay * LOG_DECAY_SCALE).to(tl.float16)

    readout_queries, readout_keys, update_high, update_low = tiles
    from_start = _decay_over(column <= row, scaled_logs).to(tl.float16)
    store_tile(readout_queries, query_rows * from_start)
    store_tile(readout_keys, key_rows * from_start)
    # With one part, near-collinear keys under slow decay lose 2%: nothing corrects what is written off a key.
    high, low = split_fp16(key_rows.to(tl.float32) * _decay_over(column > row, scaled_logs))
    tl.store(update_high + row * channel.shape[0] + channel[None, :], high)
    store_tile(update_low, tl.trans(low))

    scores = tl.dot(query_rows, tl.trans(key_rows)).to(tl.float16)
    key_products = tl.zeros((chunk, chunk), tl.float32)
    block = 1
    while block < chunk:
        pivot = (row | block) & -block
        decay = _decay_over((column <= row) != (column < pivot), scaled_logs).to(tl.float16)
        keys = key_rows * decay
        # The higher levels come later, and overwrite what is beyond this one.
        beyond_lower_levels = column < (row & -block)
        scores = tl.where(beyond_lower_levels, tl.dot(query_rows * decay, tl.trans(keys)).to(tl.float16), scores)
        key_products = tl.where(beyond_lower_levels, tl.dot(keys, tl.trans(keys)), key_products)
        block *= 2
    return key_products, scores
