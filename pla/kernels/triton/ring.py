"""The ring of deferred updates: its replay, which decode shares, and the kernel that flushes it.

    for j in range(fill):  S = S * decays[j] + outer(updates[j], keys[j])

One flush program takes a head's tiles of `[VALUE_BLOCK, KEY_BLOCK]` in turn, so that the fill count has one owner.
Programs do not wait for one another.
"""

import triton
import triton.language as tl

from pla.kernels.triton.interpreter import loop_bound, round_to
from pla.kernels.triton.plan import NO_ROW, find_row

ENTRIES_IN_FLIGHT = tl.constexpr(4)


@triton.jit
def head_tile(
    tensor: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, third: tl.tensor, fourth: tl.tensor
) -> tl.tensor:
    """Pointers into a pool or one of a ring's tensors. The indices are 64-bit."""
    return tensor + row * strides[0] + head * strides[1] + third * strides[2] + fourth * strides[3]


@triton.jit
def replay(
    state: tl.tensor,  # [VALUE_BLOCK, KEY_BLOCK]
    pending: tl.tensor,
    keys: tl.tensor,  # [1, KEY_BLOCK] pointers into entry 0
    updates: tl.tensor,  # [VALUE_BLOCK, 1]
    decays: tl.tensor,  # [1, KEY_BLOCK], or one
    keys_step: tl.tensor,
    updates_step: tl.tensor,
    decays_step: tl.tensor,
    in_keys: tl.tensor,
    in_values: tl.tensor,
    CHANNEL_DECAY: tl.constexpr,
) -> tl.tensor:
    """Rounds as the step that made each entry did, so an fp32 pool gets the bits of plain decode."""
    for _ in tl.range(loop_bound(pending), num_stages=ENTRIES_IN_FLIGHT):
        decay = tl.load(decays, mask=in_keys, other=0.0) if CHANNEL_DECAY else tl.load(decays)
        update, key = tl.load(updates, mask=in_values, other=0.0), tl.load(keys, mask=in_keys, other=0.0)
        state = tl.fma(update, key, state * decay)
        keys += keys_step
        updates += updates_step
        decays += decays_step
    return state


@triton.jit(
    do_not_specialize=["slots_stride", "first_row", "stop_row", "value_heads", "capacity", "key_sharers"],
    do_not_specialize_on_alignment=["slots", "ring_fill"],
)
def flush_kernel(
    pool: tl.tensor,  # [slots, HV, V, K]
    pool_strides: tl.tuple,
    slots: tl.tensor,  # [N] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    ring_keys: tl.tensor,  # [slots, H or HV, L, K]
    ring_updates: tl.tensor,  # [slots, HV, L, V]
    ring_decays: tl.tensor,  # [slots, HV, L, K or 1]
    ring_fill: tl.tensor,  # [slots, HV]
    keys_strides: tl.tuple,
    updates_strides: tl.tuple,
    decays_strides: tl.tuple,
    fill_strides: tl.tuple,
    capacity: tl.tensor,
    key_sharers: tl.tensor,  # the heads for each of `ring_keys`
    value_heads: tl.tensor,
    CHANNEL_DECAY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    n, head = (tl.program_id(0) // value_heads).to(tl.int64), (tl.program_id(0) % value_heads).to(tl.int64)
    row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)
    if row == NO_ROW:
        return
    fill = ring_fill + row * fill_strides[0] + head * fill_strides[1]
    pending = tl.minimum(tl.load(fill), capacity)
    if pending > 0:
        channel = tl.arange(0, KEY_BLOCK)[None, :].to(tl.int64)
        in_keys = channel < KEY_DIM
        keys = head_tile(ring_keys, keys_strides, row, head // key_sharers, 0, channel)
        decays = head_tile(ring_decays, decays_strides, row, head, 0, channel if CHANNEL_DECAY else 0)
        for first_value in range(0, VALUE_DIM, VALUE_BLOCK):
            value = (first_value + tl.arange(0, VALUE_BLOCK))[:, None].to(tl.int64)
            in_values = value < VALUE_DIM
            tile = head_tile(pool, pool_strides, row, head, value, channel)
            state = tl.load(tile, mask=in_values & in_keys, other=0.0).to(tl.float32)
            updates = head_tile(ring_updates, updates_strides, row, head, 0, value)
            state = replay(
                state, pending, keys, updates, decays, keys_strides[2], updates_strides[2], decays_strides[2],
                in_keys, in_values, CHANNEL_DECAY,
            )  # fmt: skip
            tl.store(tile, round_to(state, pool.dtype.element_ty), mask=in_values & in_keys)
    tl.debug_barrier()  # every warp has read the count
    tl.store(fill, 0)
