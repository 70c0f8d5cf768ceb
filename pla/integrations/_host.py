"""What every integration needs to know about the library that hosts it."""

import re
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor


def import_host(package: str, extra: str, oldest: tuple[int, ...], before: tuple[int, ...]) -> ModuleType:
    """Imports a release in `[oldest, before)`, or raises an `ImportError` that says what to install."""
    first, stop = (".".join(map(str, release)) for release in (oldest, before))
    need = f"this integration needs {package}>={first},<{stop}, which is the extra pla-kernels[{extra}]"
    try:
        host = import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise ImportError(f"{need}; it is not installed") from error
    version = getattr(host, "__version__", "a release without a version")
    if not oldest <= tuple(map(int, re.findall(r"\d+", version)[:3])) < before:
        raise ImportError(f"{need}; found {version}")
    return host


def reason_to_stand_aside(tensor: Tensor) -> str | None:
    """Why a call on this tensor is better left to the host, though the contract would let it pass."""
    if not (tensor.is_cuda or tensor.is_cpu):
        return f"PLA has no kernels for {tensor.device.type} tensors"
    # Not `torch.compiler.is_exporting()`, which PyTorch 2.11 takes for True under `torch.compile` too.
    is_exporting = getattr(torch.compiler, "_is_exporting_flag", False)
    if is_exporting or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return "an exported program must run without PLA"
    return None
