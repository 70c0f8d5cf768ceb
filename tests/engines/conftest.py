"""These tests run an engine's own Triton kernels in the interpreter, as the oracle for the plug-in on the reference."""

import inspect
import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch

from pla.kernels import use_backend

if torch.cuda.is_available():
    raise pytest.UsageError("tests/engines runs on the CPU: set CUDA_VISIBLE_DEVICES to the empty string")
# vLLM turns Triton off if it finds no driver, unless the devices are hidden on purpose.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


class LoopIndex(int):
    """In a compiled kernel the index of a loop is a tensor, and has this method."""

    def to(self, dtype):
        return self


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """Mends what keeps the engines' kernels from running in the interpreter."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.language.semantic import TritonSemantic
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction

    def late_bound(builtin):
        return lambda *args, **kwargs: getattr(tl, builtin)(*args, **kwargs)  # noqa: PLW0108 - it must be late

    def launcher(kernel, grid):
        # vLLM's convolution edits the arguments in its grid function, where a compiled launch has a copy of them.
        return original_launcher(kernel, (lambda arguments: grid(dict(arguments))) if callable(grid) else grid)

    def cast(semantic, x, dtype, *args, **kwargs):
        # SGLang's KDA prefill multiplies in bf16 whatever its inputs are, and the interpreter gets that wrong.
        return original_cast(semantic, x, tl.float32 if dtype == tl.bfloat16 else dtype, *args, **kwargs)

    original_launcher, original_cast = InterpretedFunction.__getitem__, TritonSemantic.cast
    monkeypatch.setattr(TritonSemantic, "cast", cast)
    monkeypatch.setattr(InterpretedFunction, "__getitem__", launcher)
    for name, module in list(sys.modules.items()):
        if not (name.startswith(("vllm.", "sglang.")) and "tl" in vars(module)):
            continue
        if name.endswith(".chunk_delta_h"):
            monkeypatch.setattr(module, "range", lambda *bounds: map(LoopIndex, range(*bounds)), raising=False)
        for alias, value in list(vars(module).items()):
            # The interpreter replaces `tl.exp`, but not a module's `exp = tl.exp`.
            if inspect.isfunction(value) and tl.core.is_builtin(value):
                monkeypatch.setattr(module, alias, late_bound(value.__name__))
    for name in ("exp", "log"):
        monkeypatch.setattr(libdevice, name, late_bound(name))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    monkeypatch.setattr(torch.cpu, "device", nullcontext, raising=False)
    monkeypatch.setattr(Autotuner, "_bench", lambda *args, **kwargs: [1.0, 1.0, 1.0])  # there is nothing to time
    monkeypatch.setattr(Autotuner, "check_disk_cache", lambda self, key, configs, bench: bench())
    torch.manual_seed(0)
    with use_backend("reference"), torch.no_grad():
        yield


@pytest.fixture
def fresh_process():
    """Runs a program with only the given PLA variables, and returns all that it printed."""

    def run(program, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("PLA_")} | variables
        result = subprocess.run(
            [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def assert_same():
    """Within the limit of prefill for each row along the first axis, so that one wrong slot or token cannot hide."""

    def check(actual, expected):
        assert actual.shape == expected.shape
        assert expected.isfinite().all()
        actual, expected = actual.double().flatten(1), expected.double().flatten(1)
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
        assert errors.max() < 0.005, errors

    return check
