"""What MLA decode and the reduction really read. Unused pages, their tails and empty partitions may hold anything."""

import torch
from torch import Tensor

from pla._contract import MlaCall, ReduceCall
from pla._sanity import values
from pla._sanity.indices import check_window, sequence_spans


def check_mla(call: MlaCall) -> None:
    spans = _query_spans(call)
    lengths = call.lengths.tolist()
    for n, (span, length) in enumerate(zip(spans, lengths, strict=True)):
        if length != 0 and not len(span) <= length <= call.capacity:
            raise ValueError(
                f"lengths: expected a count from the request's {len(span)} query tokens to the {call.capacity} that "
                f"the page table holds, or 0 for padding, got {length} at lengths[{n}]"
            )
    live = [length if span else 0 for span, length in zip(spans, lengths, strict=True)]
    tokens = [token for span, length in zip(spans, live, strict=True) if length for token in span]
    for name, tensor in (("q", call.q), ("q_rotary", call.q_rotary)):
        values.check_finite(name, tensor, torch.tensor(tokens, dtype=torch.int64, device=call.device))

    cache = call.cache
    cache_pages, page_size, _ = cache.content.shape
    for n, length in enumerate(live):
        pages = call.page_table[n, : -(-length // page_size)].long()
        if len(outside := ((pages < 0) | (pages >= cache_pages)).nonzero()):
            raise ValueError(
                f"page_table: expected a page from 0 to {cache_pages - 1} within the request's length, "
                f"got {int(pages[outside[0]])} at page_table[{n}, {int(outside[0])}]"
            )
        used = torch.arange(len(pages) * page_size, device=call.device).view(-1, page_size) < length
        values.check_finite("cache.content", cache.content, pages, used[..., None])
        values.check_finite("cache.rotary", cache.rotary, pages, used[..., None])
        values.check_finite("cache.scales", cache.scales, pages, used)


def check_reduce(call: ReduceCall) -> None:
    counts = [len(span) * call.out.shape[1] for span in _query_spans(call)]
    rows = torch.arange(call.sums.shape[2], device=call.device)
    used: Tensor = (rows < rows.new_tensor(counts)[:, None]) & (call.sums != 0) & ~call.maxima.isneginf()
    values.check_finite("maxima", call.maxima, used=used)
    values.check_exponent_sums(call.sums, used)
    values.check_finite("partials", call.partials, used=used[..., None])


def _query_spans(call: MlaCall | ReduceCall) -> list[range]:
    offsets = torch.arange(call.sequences + 1) * call.window if call.cu_seqlens is None else call.cu_seqlens
    spans = sequence_spans(offsets, len(call.out))
    for n, span in enumerate(spans):
        check_window(n, len(span), call.window)
    return spans
