"""What is under test: one of our back ends, or somebody else's function."""

import importlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

import pla.kernels
import pla.reference
from pla.kernels import BackendUnavailableError, UnsupportedCallError
from pla.kernels.dispatch import BACKENDS
from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import CannotRunError, Operator

_ACTIVATIONS_AND_POOLS = (
    *("q", "x", "state", "final_state", "checkpoints.pool", "conv.state", "conv_state", "conv_windows"),
    *("records.keys", "records.values", "records.decays", "records.betas"),
    *("split_conv.state_q", "split_conv.windows_q"),
    *("partials", "out"),
)


@dataclass(frozen=True)
class Target:
    name: str
    function: Callable[..., Any] | None = None  # None for a back end
    interpreted: bool = False

    @property
    def is_reference(self) -> bool:
        return self.function is None and self.name == "reference"

    def call(self, operator: Operator, arguments: Arguments) -> object:
        keywords = dict(arguments)
        positional = [keywords.pop(name) for name in operator.positional]
        if self.function is not None:
            if "batch_invariant" in keywords and not _takes(self.function, "batch_invariant"):
                raise NotImplementedError("the function has no argument batch_invariant")
            return self.function(*positional, **keywords)
        with pla.kernels.use_backend(self.name):
            return (operator.function or getattr(pla.kernels, operator.name))(*positional, **keywords)

    def call_other(self, name: str, arguments: Arguments) -> object:
        """The reference stands in for an operator that this target does not have."""
        if self.function is not None or not hasattr(pla.kernels, name):
            return getattr(pla.reference, name)(**arguments)
        with pla.kernels.use_backend(self.name):
            return getattr(pla.kernels, name)(**arguments)

    def may_decline(self, operator: Operator, arguments: Arguments, refusal: BaseException) -> bool:
        if self.function is not None:
            return isinstance(refusal, NotImplementedError)
        if self.is_reference or not isinstance(refusal, UnsupportedCallError):
            return False
        tensors = named_tensors(arguments)
        if any(tensors[name].dtype is torch.float64 for name in _ACTIVATIONS_AND_POOLS if name in tensors):
            return True
        return (operator.cuda_may_decline if self.name == "cuda" else operator.triton_may_decline)(arguments)


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    try:
        inspect.signature(function).bind_partial(**{keyword: None})
    except TypeError:
        return False
    except ValueError:
        pass  # a compiled function may have no signature
    return True


def backend_target(name: str, device: torch.device) -> Target:
    try:
        BACKENDS[name].require(device)
    except BackendUnavailableError as error:
        raise CannotRunError(str(error)) from error
    return Target(name, interpreted=name == "triton" and os.environ.get("TRITON_INTERPRET") == "1")


def default_targets(device: torch.device) -> tuple[list[Target], list[str]]:
    """The back ends worth checking on this device, and why each of the others is left out."""
    targets, left_out = [], []
    for name in ("cuda", "triton") if device.type == "cuda" else ("reference", "triton", "cuda"):
        try:
            targets.append(backend_target(name, device))
        except CannotRunError as error:
            left_out.append(str(error))
    if not targets:
        raise CannotRunError("no kernel back end runs here: " + "; ".join(left_out))
    return targets, left_out


def imported_target(path: str) -> Target:
    module_name, _, function_name = path.partition(":")
    if not module_name or not function_name:
        raise CannotRunError(f"--impl: expected module:function, got {path!r}")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise CannotRunError(f"--impl: cannot import {module_name}: {type(error).__name__}: {error}") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise CannotRunError(f"--impl: {module_name} has no function {function_name}")
    return Target(path, function)
