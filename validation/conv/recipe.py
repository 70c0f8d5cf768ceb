"""Ordinary inputs for the packed convolution."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from pla._options import CONV_WIDTH
from pla.reference import Conv
from validation.harness.arguments import Arguments, poisoned
from validation.harness.definitions import BaseRecipe, Random


def random_conv(random: Random, rows: int, channels: int, dtype: torch.dtype) -> Conv:
    """Its sums are about as large as its inputs."""
    weight, bias = 0.5 * random.normal(channels, CONV_WIDTH), 0.25 * random.normal(channels)
    return Conv(weight.to(dtype), random.normal(rows, channels, CONV_WIDTH - 1).to(dtype), bias.to(dtype))


@dataclass(frozen=True)
class ConvRecipe(BaseRecipe):
    lengths: Sequence[int] = (70, 5)
    channels: int = 384
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    slots: Sequence[int] | None = None  # default: rows N down to 1
    rows: int | None = None  # default: N + 1
    spare_tokens: int = 0  # past the last offset

    def ordinary(self, random: Random) -> Arguments:
        sequences, tokens = len(self.lengths), sum(self.lengths) + self.spare_tokens
        slots = range(sequences, 0, -1) if self.slots is None else self.slots
        return {
            "x": random.normal(tokens, self.channels).to(self.dtype),
            "conv": random_conv(random, sequences + 1 if self.rows is None else self.rows, self.channels, self.dtype),
            "cu_seqlens": torch.tensor([0, *accumulate(self.lengths)], dtype=self.index_dtype, device=random.device),
            "slots": torch.tensor(list(slots), dtype=self.index_dtype, device=random.device),
            "out": poisoned((tokens, self.channels), self.dtype, random.device),
        }
