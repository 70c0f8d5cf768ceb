"""Chooses the decode kernel's configuration."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from pla.kernels.cuda.decode_configs import DecodeConfig, DecodeShape, heuristic
from pla.kernels.devices import describe

_forced: ContextVar[DecodeConfig | None] = ContextVar("forced_config", default=None)


@contextmanager
def use_config(config: DecodeConfig) -> Iterator[None]:
    """Forces one of the `candidates` of the calls within the block."""
    previous = _forced.set(config)
    try:
        yield
    finally:
        _forced.reset(previous)


def choose_config(device: torch.device, shape: DecodeShape) -> DecodeConfig:
    return _forced.get() or heuristic(shape, describe(device).multiprocessors)
