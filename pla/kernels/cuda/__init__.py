"""The Hopper back end: CUDA C++ from `csrc/`, built on first use."""

from typing import Any

import torch

from pla._contract import Call, PrefillCall
from pla.kernels.cuda import prefill_launch
from pla.kernels.devices import describe
from pla.kernels.errors import BackendUnavailableError

# Each module has `declines`, `load` and `run` for its kind of call.
_FAMILIES: dict[type, Any] = {PrefillCall: prefill_launch}


def require(device: torch.device) -> None:
    if device.type != "cuda":
        raise BackendUnavailableError(f"the cuda back end needs a Hopper GPU; the tensors are on {device}")
    if not describe(device).is_hopper:
        raise BackendUnavailableError(f"the cuda back end needs a Hopper GPU; {device} is a {describe(device).name}")


def declines(call: Call) -> str | None:
    reason: str | None = _FAMILIES[type(call)].declines(call)
    return reason


def load(call: Call) -> None:
    _FAMILIES[type(call)].load(call)


def run(call: Call) -> None:
    _FAMILIES[type(call)].run(call)
