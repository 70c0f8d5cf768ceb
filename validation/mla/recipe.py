"""Ordinary inputs for MLA decode and the reduction. Whatever must not be read is NaN."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from pla._options import CONTENT_DIM, FP8, ROTARY_DIM
from pla.reference import LatentCache
from validation.harness.arguments import Arguments, poisoned
from validation.harness.definitions import BaseRecipe, Random

SCALE = 192**-0.5  # that of Kimi's and DeepSeek's heads, before they are absorbed
_PARTS = (CONTENT_DIM, ROTARY_DIM)
# A packed FP8 token: the content, 16 bytes that begin with the scale, and the rotary part.
_FP8_PARTS = (CONTENT_DIM, 16, 2 * ROTARY_DIM)


def pack_cache(latent: Tensor, dtype: torch.dtype, fp8: bool) -> LatentCache:
    """Views of one buffer, made from `[pages, page size, 576]`."""
    if not fp8:
        return LatentCache(*latent.to(dtype).split_with_sizes(_PARTS, -1))
    content, rotary = latent.split_with_sizes(_PARTS, -1)
    scales = content.abs().amax(-1).float() / torch.finfo(FP8).max
    buffer = poisoned((*latent.shape[:2], sum(_FP8_PARTS)), torch.uint8, latent.device)
    stored = buffer.split_with_sizes(_FP8_PARTS, -1)
    return LatentCache(
        stored[0].view(FP8).copy_(content / scales.clamp(min=torch.finfo(torch.float32).tiny)[..., None]),
        stored[2].view(dtype).copy_(rotary),
        stored[1].view(torch.float32)[..., 0].copy_(scales),
    )


@dataclass(frozen=True)
class MlaRecipe(BaseRecipe):
    lengths: Sequence[int] = (150, 5)
    queries: Sequence[int] | None = None  # default: `window` for each request, and no offsets
    window: int = 1
    heads: int = 16
    page_size: int = 64
    fp8: bool = False
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    pages: int | None = None  # default: one more than are in use. Page 0 never is
    table_width: int | None = None  # default: one more than the longest request needs
    spare_tokens: int = 0  # past the last offset
    size_range: float = 0.0  # each token's content is smaller by a factor of up to 2 to this power

    def ordinary(self, random: Random) -> Arguments:
        def indices(values: object) -> Tensor:
            return torch.as_tensor(values).to(random.device, self.index_dtype)

        table, filled = self._pages()
        latent = random.normal(len(filled), self.page_size, sum(_PARTS))
        if self.size_range:
            latent[..., :CONTENT_DIM] *= random.uniform(-self.size_range, 0, *latent.shape[:2], 1).exp2()
        latent.masked_fill_((torch.arange(self.page_size) >= filled[:, None])[..., None].to(random.device), math.nan)
        queries = [self.window] * len(self.lengths) if self.queries is None else self.queries
        tokens = sum(queries) + self.spare_tokens
        q, q_rotary = (random.normal(tokens, self.heads, width).to(self.dtype) for width in _PARTS)
        arguments = {
            "q": q,
            "q_rotary": q_rotary,
            "cache": pack_cache(latent, self.dtype, self.fp8),
            "page_table": indices(table),
            "lengths": indices(list(self.lengths)),
            "scale": SCALE,
            "window": self.window,
            "out": poisoned(q.shape, self.dtype, random.device),
        }
        return arguments | ({} if self.queries is None else {"cu_seqlens": indices([0, *accumulate(queries)])})

    def _pages(self) -> tuple[Tensor, Tensor]:
        """The page table, which hands out pages in a shuffled order, and the tokens in each page."""
        lengths = torch.tensor(list(self.lengths), dtype=torch.int64)
        width = -(-max(self.lengths, default=0) // self.page_size) + 1 if self.table_width is None else self.table_width
        left = lengths[:, None] - self.page_size * torch.arange(width)
        used = int((left > 0).sum())
        pages = used + 1 if self.pages is None else self.pages
        table, filled = torch.zeros_like(left), torch.zeros(pages, dtype=torch.int64)
        table[left > 0] = 1 + torch.randperm(max(pages - 1, 0), generator=torch.Generator().manual_seed(0))[:used]
        filled[table[left > 0]] = left[left > 0]
        return table, filled


@dataclass(frozen=True)
class ReduceRecipe(BaseRecipe):
    partitions: int = 5
    queries: Sequence[int] = (1, 1)
    window: int | None = None  # default: the plain layout, in which each request has one token
    heads: int = 2
    depth: int = CONTENT_DIM
    dtype: torch.dtype = torch.bfloat16  # of out
    index_dtype: torch.dtype = torch.int32
    spare_tokens: int = 0

    def ordinary(self, random: Random) -> Arguments:
        shape = (self.partitions, len(self.queries), (self.window or 1) * self.heads)
        arguments = {
            "partials": random.normal(*shape, self.depth),
            "maxima": 2 * random.normal(*shape),
            "sums": random.uniform(1, 30, *shape),
        }
        if self.window is not None:
            for n, count in enumerate(self.queries):
                for tensor in arguments.values():
                    tensor[:, n, count * self.heads :] = math.nan
            offsets = [0, *accumulate(self.queries)]
            arguments["cu_seqlens"] = torch.tensor(offsets, dtype=self.index_dtype, device=random.device)
        tokens = sum(self.queries) + self.spare_tokens
        return arguments | {"out": poisoned((tokens, self.heads, self.depth), self.dtype, random.device)}
