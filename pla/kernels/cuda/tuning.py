"""Chooses the decode kernel's configuration: from the user's table, else a shipped one, else the heuristic."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import torch

from pla.kernels.cuda.build import cache_dir
from pla.kernels.cuda.decode_configs import DecodeConfig, DecodeShape, heuristic
from pla.kernels.cuda.tuning_table import Table, file_name, read_table, table_key
from pla.kernels.devices import Chip, describe

SHIPPED_TABLES = Path(__file__).parent / "tables"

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
    return _forced.get() or _look_up(device, shape)


def table_paths(chip: Chip) -> dict[str, Path]:
    """Where a device's tables may be. An entry of a later one overrides that of an earlier one."""
    return {"shipped": SHIPPED_TABLES / file_name(chip), "tuned": cache_dir() / file_name(chip)}


@cache
def _look_up(device: torch.device, shape: DecodeShape) -> DecodeConfig:
    chip = describe(device)
    return _entries(chip).get(table_key(shape)) or heuristic(shape, chip.multiprocessors)


@cache
def _entries(chip: Chip) -> Table:
    entries: Table = {}
    for path in table_paths(chip).values():
        try:
            entries |= read_table(path, chip)
        except ValueError as error:
            warnings.warn(
                f"ignoring a tuning table: {error}. To replace it, delete it and run `python -m pla tune`",
                RuntimeWarning,
                stacklevel=1,
            )
    return entries
