"""The ways to launch the decode kernel. They differ in speed alone: every one gives the same bits."""

from functools import cache
from typing import NamedTuple

import torch

HEAD_TILES = 4  # of 32 state rows
MAX_CLUSTER = 8


class DecodeShape(NamedTuple):
    """All that the choice of a configuration depends on, besides the device."""

    layer: bool  # the fused layer step, rather than plain decode
    ring: bool
    state_dtype: torch.dtype
    keys_last: bool
    group: int  # HV / H for the layer step; 1 for plain decode, whose heads share nothing
    heads: int  # N * HV


class DecodeConfig(NamedTuple):
    warpgroups: int  # in a block
    depth: int  # tiles that each warpgroup takes in turn
    streaming: bool = False  # the state is first in line to leave L2
    serial_heads: bool = False  # a layer step's block takes a group's heads in turn, instead of joining a cluster
    split_keys: bool = False  # four blocks take a quarter of a v-last head's keys each, instead of its rows

    @property
    def blocks_per_head(self) -> int:
        return HEAD_TILES // (self.warpgroups * self.depth)


# The (warpgroups, depth) that `csrc/decode/kernel.cu` has.
BLOCK_SHAPES = ((1, 1), (1, 2), (1, 4), (2, 2))


@cache
def candidates(shape: DecodeShape) -> tuple[DecodeConfig, ...]:
    """Every configuration that can serve this shape. They do not depend on `shape.heads`."""
    configs = (
        DecodeConfig(warpgroups, depth, streaming, serial_heads)
        for warpgroups, depth in BLOCK_SHAPES
        for streaming in (False, True)
        for serial_heads in (False, True)[: min(shape.group, 2)]
    )
    fitting = tuple(config for config in configs if config.blocks_per_head == 1 or _may_split_heads(shape, config))
    if shape.keys_last or shape.layer or shape.ring:
        return fitting
    return (*fitting, *(DecodeConfig(1, 1, streaming, split_keys=True) for streaming in (False, True)))


def _may_split_heads(shape: DecodeShape, config: DecodeConfig) -> bool:
    """A head's fill count has one owner, and the blocks that share a convolution state form one cluster."""
    return not shape.ring and not config.serial_heads and shape.group * config.blocks_per_head <= MAX_CLUSTER


def heuristic(shape: DecodeShape, multiprocessors: int) -> DecodeConfig:
    """For a device with no tuned table: small blocks while they help to occupy it."""
    few_heads = shape.heads <= multiprocessors
    by_size = [DecodeConfig(1, 1), DecodeConfig(1, 2), DecodeConfig(2, 2) if few_heads else DecodeConfig(1, 4)]
    return next(config for config in by_size[0 if few_heads else 1 :] if config in candidates(shape))
