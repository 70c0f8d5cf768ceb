"""Watches what a kernel does besides computing: the memory it allocates, and what it compiles."""

import importlib.util
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from pla.kernels.cuda import scratch


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """`torch.empty` and its kin give NaN, so that reading scratch before writing it cannot go unnoticed.

    PyTorch fills new tensors in its deterministic mode, whichever allocator block they come from. So the cuda back
    end's bare scratch is made a tensor too.
    """
    held: dict[int, torch.Tensor] = {}

    def allocate(size: int, device: int) -> int:
        tensor = torch.empty(size, dtype=torch.uint8, device=device)
        held[tensor.data_ptr()] = tensor
        return tensor.data_ptr()

    previous = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        with warnings.catch_warnings(), patch.multiple(scratch, allocate=allocate, release=held.pop):
            warnings.filterwarnings("ignore", ".*[Dd]eterministic")
            warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")  # on NaN
            yield
    finally:
        torch.set_deterministic_debug_mode(previous)


@contextmanager
def compilations() -> Iterator[list[str]]:
    """Collects the Triton kernels compiled, the programs started and the libraries loaded in this block."""
    seen: list[str] = []
    watching = True

    def on_audit(event: str, details: tuple[Any, ...]) -> None:
        if watching and event in ("subprocess.Popen", "ctypes.dlopen"):
            seen.append(str(details[0]))

    def on_triton(**details: Any) -> None:
        seen.append(details["fn"].name)

    runtime = importlib.import_module("triton.knobs").runtime if importlib.util.find_spec("triton") else None
    if runtime is not None:
        previous, runtime.jit_post_compile_hook = runtime.jit_post_compile_hook, on_triton
    sys.addaudithook(on_audit)
    try:
        yield seen
    finally:
        watching = False  # an audit hook cannot be removed
        if runtime is not None:
            runtime.jit_post_compile_hook = previous
