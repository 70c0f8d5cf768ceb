"""How MLA decode splits its requests into partitions, on the device.

All partitions are numbered in one list, request by request. A partition's number is its place in the grid and in the
scratch, so a long request can have all the room that short ones leave. Each program works the list out from the
lengths, which saves a launch.
"""

import triton
import triton.language as tl

REQUEST_BLOCK = tl.constexpr(256)
LEAST_TOKENS = tl.constexpr(64)  # of a partition, whose result is as many bytes as some 30 tokens
WAVE_TOKENS = tl.constexpr(2048)  # with more than this for each program, there is work for another wave of them


@triton.jit
def read_lengths(lengths: tl.tensor, n: tl.tensor, requests: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + n, mask=n < requests, other=0), 0), capacity).to(tl.int32)


@triton.jit
def programs_per_token(
    lengths: tl.tensor, requests: tl.tensor, capacity: tl.tensor, wave: tl.tensor, most_waves: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A fraction: whole waves of programs over the batch's tokens. Without a wave it is 1, whatever the batch."""
    totals = tl.zeros((REQUEST_BLOCK,), tl.int64)
    first = 0
    while first < requests:
        totals += read_lengths(lengths, first + tl.arange(0, REQUEST_BLOCK), requests, capacity)
        first += REQUEST_BLOCK
    total = tl.maximum(tl.sum(totals), 1)
    waves = tl.minimum(tl.maximum(total // tl.maximum(wave * WAVE_TOKENS, 1), 1), most_waves)
    return tl.maximum(wave * waves, 1), tl.where(wave > 0, total, 1)


@triton.jit
def split(length: tl.tensor, rate: tl.tuple, most: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The size and the count of a request's partitions. The count rounds down, to fit the waves, but is at least 1."""
    wanted = tl.minimum(tl.maximum(length * rate[0] // rate[1], 1), most).to(tl.int32)
    size = (tl.maximum((length + wanted - 1) // wanted, LEAST_TOKENS) + TILE - 1) // TILE * TILE
    return size, tl.maximum(length - 1, 0) // size + 1


@triton.jit
def find_owner(
    number: tl.tensor,
    lengths: tl.tensor,
    requests: tl.tensor,
    capacity: tl.tensor,
    rate: tl.tuple,
    most: tl.tensor,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The request that has this partition, and the number of its first. Past the list's end, it is the last one."""
    owner, taken, first = 0, 0, 0
    while (owner == first) & (first < requests - 1):
        n = first + tl.arange(0, REQUEST_BLOCK)
        _, counts = split(read_lengths(lengths, n, requests, capacity), rate, most, TILE)
        earlier = (taken + tl.cumsum(counts, 0) <= number) & (n < requests - 1)
        owner += tl.sum(earlier.to(tl.int32))
        taken += tl.sum(tl.where(earlier, counts, 0))
        first += REQUEST_BLOCK
    return owner, taken
