"""The contracts of MLA decode and of the split-K reduction."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, INDEX_DTYPES, check_count, check_flag, check_number, check_tensor, check_writable
from pla._contract.shared import check_out, check_sequences, count_requests
from pla._options import CONTENT_DIM, FP8, MAX_PARTITIONS, MAX_QUERY_WINDOW, ROTARY_DIM, LatentCache


@dataclass(slots=True)
class MlaCall:
    """An MLA decode that passed the contract."""

    q: Tensor  # [T, H, 512]
    q_rotary: Tensor  # [T, H, 64]
    cache: LatentCache
    page_table: Tensor  # [N, pages of a request]
    lengths: Tensor  # [N]
    out: Tensor  # [T, H, 512]
    scale: float
    window: int
    cu_seqlens: Tensor | None  # [N + 1]; without it, request n starts at token n * window
    partitions: int | None

    @property
    def device(self) -> torch.device:
        return self.q.device

    @property
    def sequences(self) -> int:
        return self.lengths.shape[0]

    @property
    def capacity(self) -> int:
        """The most tokens that a row of the page table can name."""
        return self.page_table.shape[1] * self.cache.content.shape[1]


@dataclass(slots=True)
class ReduceCall:
    """A reduction that passed the contract. Row `i * H + h` of a request is head h of its token i."""

    partials: Tensor  # [P, N, window * H, D]
    maxima: Tensor  # [P, N, window * H]
    sums: Tensor
    out: Tensor  # [T, H, D]
    window: int
    cu_seqlens: Tensor | None  # as in `MlaCall`
    base2: bool
    normalized: bool

    @property
    def device(self) -> torch.device:
        return self.partials.device

    @property
    def sequences(self) -> int:
        return self.partials.shape[1]


def check_mla_decode(
    q: Tensor,
    q_rotary: Tensor,
    cache: LatentCache,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    window: int,
    cu_seqlens: Tensor | None,
    partitions: int | None,
    out: Tensor | None,
) -> MlaCall:
    tokens, heads, _ = check_tensor("q", q, ("T", "H", CONTENT_DIM), FLOAT_DTYPES, None).shape
    if heads == 0:
        raise ValueError("q: expected at least one head, got H = 0")
    check_tensor("q_rotary", q_rotary, (tokens, heads, ROTARY_DIM), (q.dtype,), q.device)
    _check_cache(cache, q)
    check_count("window", window, MAX_QUERY_WINDOW)
    requests = count_requests(cu_seqlens, tokens, window, q.device)
    check_tensor("page_table", page_table, (requests, "pages of a request"), INDEX_DTYPES, q.device)
    check_tensor("lengths", lengths, (requests,), INDEX_DTYPES, q.device)
    scale = check_number("scale", scale, "a finite number")
    if partitions is not None:
        check_count("partitions", partitions, MAX_PARTITIONS)
    out = check_out(out, (tokens, heads, CONTENT_DIM), q)
    return MlaCall(q, q_rotary, cache, page_table, lengths, out, scale, window, cu_seqlens, partitions)


def _check_cache(cache: LatentCache, q: Tensor) -> None:
    if not isinstance(cache, LatentCache):
        raise TypeError(f"cache: expected a LatentCache, got {type(cache).__name__}")
    # Float64 queries ask for the exact answer on a cache of any type.
    dtypes = FLOAT_DTYPES if q.dtype is torch.float64 else (q.dtype,)
    shape = ("pages", "page size", CONTENT_DIM)
    content = check_tensor("cache.content", cache.content, shape, (*dtypes, FP8), q.device)
    pages, page_size, _ = content.shape
    if page_size == 0:
        raise ValueError("cache.content: expected pages of at least one token, got a page size of 0")
    check_tensor("cache.rotary", cache.rotary, (pages, page_size, ROTARY_DIM), dtypes, q.device)
    if content.dtype is FP8:
        check_tensor("cache.scales", cache.scales, (pages, page_size), (torch.float32,), q.device)
    elif cache.scales is not None:
        raise ValueError(f"cache.scales: expected None, since only FP8 content is scaled, got some for {content.dtype}")


def check_splitk_reduce(
    partials: Tensor,
    maxima: Tensor,
    sums: Tensor,
    *,
    base2: bool,
    normalized: bool,
    cu_seqlens: Tensor | None,
    out: Tensor | None,
) -> ReduceCall:
    shape = check_tensor("partials", partials, ("partitions", "batch", "rows", "depth"), FLOAT_DTYPES, None).shape
    _, requests, rows, depth = shape
    device = partials.device
    check_tensor("maxima", maxima, shape[:3], FLOAT_DTYPES, device)
    check_tensor("sums", sums, shape[:3], FLOAT_DTYPES, device)
    check_flag("base2", base2)
    check_flag("normalized", normalized)
    if cu_seqlens is None:
        out = partials.new_empty(shape[1:]) if out is None else out
        check_writable("out", check_tensor("out", out, shape[1:], FLOAT_DTYPES, device))
        return ReduceCall(partials, maxima, sums, out, 1, None, base2, normalized)

    if (given := check_sequences(cu_seqlens, None, device)) != requests:
        raise ValueError(f"cu_seqlens: expected {requests + 1} offsets for a batch of {requests}, got {given + 1}")
    if out is None:
        raise ValueError("out: expected a tensor [T, H, depth] with cu_seqlens, since it gives T and H, got None")
    check_writable("out", check_tensor("out", out, ("T", "H", depth), FLOAT_DTYPES, device))
    if (heads := out.shape[1]) == 0 or rows % heads:
        raise ValueError(f"out: expected a number of heads that divides the {rows} rows of partials, got H = {heads}")
    return ReduceCall(partials, maxima, sums, out, rows // heads, cu_seqlens, base2, normalized)
