"""Commit, for all layers at once: the replay of the accepted records, and the copy of the accepted conv window.

    for j in the accepted entries:  S = S * decays[j] + outer(values[j], keys[j]),  or the delta rule with betas

A program of the replay owns one tile `[VALUE_BLOCK, KEY_BLOCK]` of one head of one layer, and one of the copy owns
BLOCK channels. Both only read the records and windows, so programs do not wait for one another.
"""

import triton
import triton.language as tl

from pla.kernels.triton.conv import HISTORY, WIDTH
from pla.kernels.triton.drafts import advance, load_fp32, normalize
from pla.kernels.triton.interpreter import round_to
from pla.kernels.triton.plan import NO_ROW, find_row
from pla.kernels.triton.ring import head_tile

NO_ENTRY = tl.constexpr(-1)

_SIZES = [
    "path_width", "limit", "track_slots_stride", "track_first_row", "track_stop_row", "slots_stride", "first_row",
    "stop_row", "source_slots_stride", "source_first_row", "source_stop_row", "requests",
]  # fmt: skip
_INDICES = ["counts", "path", "track_steps", "track_slots", "slots", "source_slots"]


@triton.jit
def _accepted_entry(
    j: tl.tensor, n: tl.tensor, count: tl.tensor, path: tl.tensor, path_width: tl.tensor, limit: tl.tensor
) -> tl.tensor:
    """The entry at place j of request n's path, or NO_ENTRY where the path ends."""
    entry, on_path = j, (j < count) & (j < limit)
    if path is not None:
        on_path &= j < path_width
        entry = tl.load(path + n * path_width + j, mask=on_path, other=0).to(tl.int64)
    return tl.where(on_path & (entry >= 0) & (entry < limit), entry, NO_ENTRY)


@triton.jit(
    do_not_specialize=[*_SIZES, "decays_layer_stride", "betas_layer_stride", "key_sharers", "value_heads"],
    do_not_specialize_on_alignment=[*_INDICES, "keys", "values", "decays", "betas"],
)
def commit_kernel(
    counts: tl.tensor,  # [N]
    path: tl.tensor,  # [N, path_width], dense, or None
    path_width: tl.int64,
    limit: tl.int64,
    track_steps: tl.tensor,  # [N] or None
    track_slots: tl.tensor,  # [N] or None
    track_slots_stride: tl.int64,
    track_first_row: tl.int64,
    track_stop_row: tl.int64,
    slots: tl.tensor,  # [N] or None
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    requests: tl.tensor,
    pool: tl.tensor,  # [layers, slots, HV, V, K]
    pool_strides: tl.tuple,  # of one layer, like the other tuples
    pool_layer_stride: tl.int64,
    keys: tl.tensor,  # [layers, rows, H or HV, L, K]
    values: tl.tensor,  # [layers, rows, HV, L, V]
    decays: tl.tensor,  # [layers, rows, HV, L, K or 1]
    betas: tl.tensor,  # [layers, rows, HV, L] or None
    keys_strides: tl.tuple,
    values_strides: tl.tuple,
    decays_strides: tl.tuple,
    betas_strides: tl.tuple,
    key_sharers: tl.tensor,  # the heads for each of `keys`
    keys_layer_stride: tl.int64,
    values_layer_stride: tl.int64,
    decays_layer_stride: tl.int64,
    betas_layer_stride: tl.int64,
    source_slots: tl.tensor,  # [N] or None: the rows of the records
    source_slots_stride: tl.int64,
    source_first_row: tl.int64,
    source_stop_row: tl.int64,
    value_heads: tl.tensor,
    NORMALIZE: tl.constexpr,
    CHANNEL_DECAY: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
) -> None:
    parts: tl.constexpr = (VALUE_DIM + VALUE_BLOCK - 1) // VALUE_BLOCK
    head, layer_request = tl.program_id(0) // parts % value_heads, tl.program_id(0) // parts // value_heads
    head, n, layer = (
        head.to(tl.int64),
        (layer_request % requests).to(tl.int64),
        (layer_request // requests).to(tl.int64),
    )
    flat_channel = tl.arange(0, KEY_BLOCK).to(tl.int64)
    channel = flat_channel[None, :]
    value = (tl.program_id(0) % parts * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK))[:, None].to(tl.int64)
    in_keys, in_values = channel < KEY_DIM, value < VALUE_DIM

    row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)
    source = find_row(source_slots, n * source_slots_stride, source_first_row, source_stop_row).to(tl.int64)
    count, j = tl.load(counts + n), tl.zeros((), tl.int64)
    entry = _accepted_entry(j, n, count, path, path_width, limit)
    if (row == NO_ROW) | (source == NO_ROW) | (entry == NO_ENTRY):
        return
    if track_steps is not None:
        track_row = find_row(track_slots, n * track_slots_stride, track_first_row, track_stop_row).to(tl.int64)
        track_step = tl.where(track_row == NO_ROW, NO_ENTRY, tl.load(track_steps + n))

    pool += layer * pool_layer_stride
    keys += layer * keys_layer_stride + head // key_sharers * keys_strides[1]
    values += layer * values_layer_stride
    decays += layer * decays_layer_stride
    tile = head_tile(pool, pool_strides, row, head, value, channel)
    state = load_fp32(tile, in_values & in_keys)
    tl.debug_barrier()  # other threads may hold copies of what one writes
    while entry != NO_ENTRY:
        key = load_fp32(head_tile(keys, keys_strides, source, 0, entry, flat_channel), flat_channel < KEY_DIM)
        update = load_fp32(head_tile(values, values_strides, source, head, entry, value), in_values)
        if CHANNEL_DECAY:
            decay = load_fp32(head_tile(decays, decays_strides, source, head, entry, channel), in_keys)
        else:
            decay = tl.load(head_tile(decays, decays_strides, source, head, entry, 0)).to(tl.float32)
        strength = None
        if betas is not None:
            beta = head_tile(betas + layer * betas_layer_stride, betas_strides, source, head, entry, 0)
            strength, decay = tl.load(beta).to(tl.float32), tl.exp(decay)
        if NORMALIZE:
            key = normalize(key)
        state, update = advance(state, key[None, :], update, decay, strength)
        if track_steps is not None:  # noqa: SIM102 - decided when it compiles
            if entry == track_step:
                tracked = head_tile(pool, pool_strides, track_row, head, value, channel)
                tl.store(tracked, round_to(state, pool.dtype.element_ty), mask=in_values & in_keys)
                tl.debug_barrier()  # the request's own slot comes last, should it be the same
        j += 1
        entry = _accepted_entry(j, n, count, path, path_width, limit)
    tl.store(tile, round_to(state, pool.dtype.element_ty), mask=in_values & in_keys)


@triton.jit
def _copy_window(
    targets: tl.tensor, sources: tl.tensor, step: tl.tensor, steps: tl.tensor, step_stride: tl.tensor, mask: tl.tensor
) -> None:
    if (step >= 0) & (step < steps):
        tl.store(targets, round_to(load_fp32(sources + step * step_stride, mask), targets.dtype.element_ty), mask=mask)


@triton.jit(
    do_not_specialize=[*_SIZES, "pool_layer_stride", "windows_layer_stride", "steps"],
    do_not_specialize_on_alignment=[*_INDICES, "pool", "windows", "window_steps"],
)
def restore_kernel(
    counts: tl.tensor,  # up to `requests`, as in `commit_kernel`
    path: tl.tensor,
    path_width: tl.int64,
    limit: tl.int64,
    track_steps: tl.tensor,
    track_slots: tl.tensor,
    track_slots_stride: tl.int64,
    track_first_row: tl.int64,
    track_stop_row: tl.int64,
    slots: tl.tensor,
    slots_stride: tl.int64,
    first_row: tl.int64,
    stop_row: tl.int64,
    requests: tl.tensor,
    pool: tl.tensor,  # [layers, slots, C, 3]
    pool_strides: tl.tuple,  # of one layer
    pool_layer_stride: tl.int64,
    windows: tl.tensor,  # [layers, rows, steps, C, 3]
    windows_strides: tl.tuple,
    windows_layer_stride: tl.int64,
    source_slots: tl.tensor,  # [N] or None: the rows of the windows
    source_slots_stride: tl.int64,
    source_first_row: tl.int64,
    source_stop_row: tl.int64,
    window_steps: tl.tensor,  # [N] or None
    steps: tl.int64,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = (channels + BLOCK - 1) // BLOCK
    layer_request = tl.program_id(0) // blocks
    n, layer = (layer_request % requests).to(tl.int64), (layer_request // requests).to(tl.int64)
    channel = (tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK))[:, None].to(tl.int64)
    tap = tl.arange(0, WIDTH)[None, :].to(tl.int64)
    in_tile = (channel < channels) & (tap < HISTORY)
    row = find_row(slots, n * slots_stride, first_row, stop_row).to(tl.int64)
    source = find_row(source_slots, n * source_slots_stride, source_first_row, source_stop_row).to(tl.int64)
    if (row == NO_ROW) | (source == NO_ROW):
        return

    track_step = tl.full((), NO_ENTRY, tl.int64)
    if track_steps is not None:
        track_step = tl.load(track_steps + n).to(tl.int64)
    if window_steps is not None:
        last, tracked = tl.load(window_steps + n).to(tl.int64), track_step
    else:
        last = tl.full((), NO_ENTRY, tl.int64)
        tracked, count, j = last, tl.load(counts + n), tl.zeros((), tl.int64)
        entry = _accepted_entry(j, n, count, path, path_width, limit)
        while entry != NO_ENTRY:
            last, tracked = entry, tl.where(entry == track_step, entry, tracked)
            j += 1
            entry = _accepted_entry(j, n, count, path, path_width, limit)

    targets = pool + layer * pool_layer_stride + channel * pool_strides[1] + tap * pool_strides[2]
    sources = head_tile(windows + layer * windows_layer_stride, windows_strides, source, 0, channel, tap)
    if track_steps is not None:
        track_row = find_row(track_slots, n * track_slots_stride, track_first_row, track_stop_row).to(tl.int64)
        if track_row != NO_ROW:
            _copy_window(targets + track_row * pool_strides[0], sources, tracked, steps, windows_strides[1], in_tile)
        tl.debug_barrier()  # the request's own slot comes last, should it be the same
    _copy_window(targets + row * pool_strides[0], sources, last, steps, windows_strides[1], in_tile)
