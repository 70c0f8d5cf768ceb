"""The portable back end. Triton is imported on first use, so `pla` works without it."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from pla._contract import Call, MlaCall, PrefillCall, ReduceCall
from pla.kernels.dtypes import float64_refusal
from pla.kernels.errors import BackendUnavailableError, MissingCompilerError


def require(device: torch.device) -> None:
    interpreted = _is_interpreted()
    if device.type == "cuda":
        if interpreted is None:
            raise MissingCompilerError("the triton back end needs Triton, which is not installed (pip install triton)")
    elif device.type != "cpu" or not interpreted:
        raise BackendUnavailableError(
            f"the triton back end needs a GPU, or Triton installed and TRITON_INTERPRET=1 set before it is imported; "
            f"the tensors are on {device}"
        )


@cache
def _is_interpreted() -> bool | None:
    """None without Triton."""
    try:
        from pla.kernels.triton.interpreter import INTERPRETED
    except ImportError:
        return None
    return INTERPRETED


def declines(call: Call) -> str | None:
    if isinstance(call, MlaCall) and call.q.dtype is torch.float32:
        return "MLA's fp32 queries and caches are for the reference"
    return float64_refusal(call)


def load(call: Call) -> None:
    return None  # Triton compiles at launch


def run(call: Call) -> None:
    _launcher(isinstance(call, PrefillCall), isinstance(call, MlaCall | ReduceCall))(call)


@cache
def _launcher(is_prefill: bool, is_mla: bool) -> Callable[[Any], None]:
    from pla.kernels.triton import launch, mla_launch, step_launch

    if is_mla:
        return mla_launch.launch
    return launch.launch_prefill if is_prefill else step_launch.launch
