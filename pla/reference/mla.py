"""Latent attention over a paged cache, and the merge of attention over partitions."""

import math
from itertools import pairwise

import torch
from torch import Tensor

from pla._contract import MlaCall, ReduceCall


def token_spans(call: MlaCall | ReduceCall) -> list[range]:
    """Each request's rows of the output. Only the first `window` are computed."""
    if call.cu_seqlens is None:
        return [range(n * call.window, (n + 1) * call.window) for n in range(call.sequences)]
    return [range(begin, end) for begin, end in pairwise(call.cu_seqlens.clamp(0, len(call.out)).tolist())]


def attend(call: MlaCall) -> None:
    cache, out = call.cache, torch.zeros_like(call.out)
    cache_pages, page_size, _ = cache.content.shape
    lengths = call.lengths.clamp(0, call.capacity).tolist()
    for span, length, table in zip(token_spans(call), lengths, call.page_table, strict=True):
        positions = torch.arange(length, device=call.device)
        pages = table[positions // page_size].long()
        present = (pages >= 0) & (pages < cache_pages)
        positions = positions[present]
        place = (pages[present], positions % page_size)
        content, rotary = cache.content[place].double(), cache.rotary[place].double()
        if cache.scales is not None:
            content = content * cache.scales[place][:, None]
        for token in span[: call.window]:
            seen = int((positions <= length - (span.stop - token)).sum())
            scores = call.q[token].double() @ content[:seen].T + call.q_rotary[token].double() @ rotary[:seen].T
            out[token] = (call.scale * scores).softmax(-1) @ content[:seen]
    call.out.copy_(out)


def merge_partitions(call: ReduceCall) -> None:
    out = torch.zeros_like(call.out)
    if len(call.partials):
        merged = _merge(call).unflatten(1, (call.window, out.shape[1]))
        for span, rows in zip(token_spans(call), merged, strict=True):
            out[span.start : span.start + len(span[: call.window])] = rows[: len(span)]
    call.out.copy_(out)


def _merge(call: ReduceCall) -> Tensor:
    empty = (call.sums == 0) | call.maxima.isneginf()
    maxima, sums = call.maxima.double().masked_fill(empty, -math.inf), call.sums.double().masked_fill(empty, 0)
    weights = (torch.exp2 if call.base2 else torch.exp)(maxima - maxima.amax(0)).masked_fill(empty, 0)
    total = (weights * sums).sum(0).masked_fill(empty.all(0), 1)
    if call.normalized:
        weights = weights * sums
    return (weights[..., None] * call.partials.masked_fill(empty[..., None], 0)).sum(0) / total[..., None]
