"""The Hopper back end: CUDA C++ from `csrc/`, built on first use."""

import torch

from pla.kernels.cuda.prefill_launch import declines, load, prefill
from pla.kernels.devices import describe
from pla.kernels.errors import BackendUnavailableError

__all__ = ["declines", "load", "prefill", "require"]


def require(device: torch.device) -> None:
    if device.type != "cuda":
        raise BackendUnavailableError(f"the cuda back end needs a Hopper GPU; the tensors are on {device}")
    if not describe(device).is_hopper:
        raise BackendUnavailableError(f"the cuda back end needs a Hopper GPU; {device} is a {describe(device).name}")
