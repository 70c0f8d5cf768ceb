"""How FLA is set up for timing."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch


def keep_calls() -> None:
    """Otherwise FLA hands a call to these libraries when they are installed."""
    os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0", FLA_TILELANG="0")


def narrow_search(kernel: Any, keep: Callable[[Any], bool]) -> None:
    """Leaves a kernel's autotuner only these configurations. It compiles each one anew for every count of channels."""
    tuner = kernel.fn  # behind the heuristics
    tuner.configs = list(filter(keep, tuner.configs))


@contextmanager
def without_search() -> Iterator[None]:
    """Every autotuner compiles one configuration, of those that it allows for the call. FLA may then run slower."""
    from triton.runtime.autotuner import Autotuner

    prune = Autotuner.prune_configs

    def only_one(tuner: Any, kwargs: dict[str, Any]) -> list[Any]:
        return [min(prune(tuner, kwargs), key=lambda config: (abs(config.num_warps - 4), abs(config.num_stages - 2)))]

    with patch.object(Autotuner, "prune_configs", only_one):
        yield


@contextmanager
def hidden() -> Iterator[None]:
    """A model of transformers that is first imported in this block keeps its PyTorch functions, and never calls FLA."""
    imported = sys.modules.get("fla")
    sys.modules["fla"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["fla"]
        if imported is not None:
            sys.modules["fla"] = imported
