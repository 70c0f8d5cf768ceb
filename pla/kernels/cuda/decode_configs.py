"""The ways to launch the decode kernel. They differ in speed alone: every one gives the same bits."""

from functools import cache
from typing import NamedTuple

import torch

HEAD_TILES = 4  # of 32 state rows
MAX_CLUSTER = 8

# As in `csrc/decode/band.cuh`: by whether keys are last, and how many a multiprocessor holds.
_BANDS_PER_HEAD = {True: 16, False: 8}
_RESIDENT_BANDS = 4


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
    split_keys: bool = False  # the blocks of a v-last head share out its keys, instead of its rows
    bands: bool = False  # blocks take a few rows each, in the calls that allow it; others take the block shape above

    @property
    def blocks_per_head(self) -> int:
        return HEAD_TILES // (self.warpgroups * self.depth)


# The (warpgroups, depth) that `csrc/decode/kernel.cu` has.
BLOCK_SHAPES = ((1, 1), (1, 2), (1, 4), (2, 2))


@cache
def candidates(shape: DecodeShape) -> tuple[DecodeConfig, ...]:
    """Every configuration that can serve this shape. They do not depend on `shape.heads`."""
    blocks = [
        DecodeConfig(*block, serial_heads=serial_heads)
        for block in BLOCK_SHAPES
        for serial_heads in (False, True)[: min(shape.group, 2)]
    ]
    fitting = [config for config in blocks if config.blocks_per_head == 1 or _may_split_heads(shape, config)]
    if not shape.keys_last:
        fitting += [config._replace(split_keys=True) for config in fitting if config.blocks_per_head > 1]
    if _has_bands(shape):
        fitting.append(DecodeConfig(1, 1, bands=True))
    return tuple(config._replace(streaming=streaming) for config in fitting for streaming in (False, True))


def _has_bands(shape: DecodeShape) -> bool:
    return shape.state_dtype is torch.float32 and not shape.layer and not shape.ring


def _may_split_heads(shape: DecodeShape, config: DecodeConfig) -> bool:
    """A head's fill count has one owner, and the blocks that share a convolution state form one cluster."""
    return not shape.ring and not config.serial_heads and shape.group * config.blocks_per_head <= MAX_CLUSTER


def heuristic(shape: DecodeShape, multiprocessors: int) -> DecodeConfig:
    """For a device with no tuned table: small blocks while they help to occupy it."""
    if _has_bands(shape) and shape.heads * _BANDS_PER_HEAD[shape.keys_last] <= _RESIDENT_BANDS * multiprocessors:
        return DecodeConfig(1, 1, streaming=True, bands=True)
    if shape.heads <= multiprocessors:
        by_size = [DecodeConfig(*block, streaming=not shape.ring) for block in ((1, 1), (1, 2), (2, 2))]
    else:
        by_size = [DecodeConfig(1, 2, split_keys=not shape.keys_last), DecodeConfig(1, 4)]
    return next(config for config in by_size if config in candidates(shape))
