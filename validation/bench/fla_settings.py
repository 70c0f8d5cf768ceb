"""How FLA is set up for timing."""

import os
from collections.abc import Callable
from typing import Any


def keep_calls() -> None:
    """Otherwise FLA hands a call to these libraries when they are installed."""
    os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0", FLA_TILELANG="0")


def narrow_search(kernel: Any, keep: Callable[[Any], bool]) -> None:
    """Leaves a kernel's autotuner only these configurations. It compiles each one anew for every count of channels."""
    tuner = kernel.fn  # behind the heuristics
    tuner.configs = list(filter(keep, tuner.configs))
