"""The harness's small cases as bare calls on the GPU, with no guard memory and no reference.

As a program, `small_calls.py BACKEND [OPERATOR...]` makes them all, for a memory checker to watch.
"""

import inspect
import sys
from contextlib import contextmanager, suppress
from unittest.mock import patch

import torch

import pla.kernels
from pla.kernels.cuda import prefill_launch
from validation.harness.arguments import map_tensors
from validation.harness.definitions import Size
from validation.harness.golden_store import GoldenStore
from validation.harness.trial import Problem
from validation.registry import OPERATORS


def on_gpu(arguments):
    """Views stay views. Building them on the GPU would have a memory checker watch PyTorch's kernels too."""
    storages = {}

    def move(_, x):
        host = x.untyped_storage()
        if host.data_ptr() not in storages:
            storages[host.data_ptr()] = host.cuda()
        moved = torch.empty(0, dtype=x.dtype, device="cuda")
        return moved.set_(storages[host.data_ptr()], x.storage_offset(), x.shape, x.stride())

    return map_tensors(arguments, move)


def small_calls(operator):
    """Each has tensors of its own, with the same contents every time."""
    for case in operator.cases:
        if case.size <= Size.SMALL:
            yield case.name, on_gpu(Problem(operator, case, 0, torch.device("cpu"), GoldenStore()).arguments)


@contextmanager
def changed_plans(change):
    """Bypasses the cache, which holds the usual ones."""
    with change, patch.object(prefill_launch, "_plan", inspect.unwrap(prefill_launch._plan)):
        yield


def whole_heads():
    """Small calls would otherwise all get the arrangement of `cuda` prefill that is for few heads."""
    return changed_plans(patch.dict(prefill_launch._HALF_HEADS_UP_TO, gdn=0, kda=0, lightning=0))


def planned():
    """Nor would they be long enough for a plan."""
    return changed_plans(patch.object(prefill_launch, "_PLANNED_FROM", 1))


def call_all(operator, backend):
    served = 0
    for _, arguments in small_calls(operator):
        with pla.kernels.use_backend(backend), suppress(pla.kernels.UnsupportedCallError):
            getattr(pla.kernels, operator.name)(**arguments)
            served += 1
    torch.cuda.synchronize()
    print(f"{operator.name}: {served} calls", flush=True)
    assert served


if __name__ == "__main__":
    backend, *names = sys.argv[1:]
    for operator in OPERATORS:
        if backend == "cuda" and not operator.has_cuda_kernel:
            continue
        if operator.name in names or (not names and hasattr(pla.kernels, operator.name)):
            call_all(operator, backend)
            if backend == "cuda" and operator.name.removesuffix("_prefill") in prefill_launch._HALF_HEADS_UP_TO:
                with whole_heads():
                    call_all(operator, backend)
                    with planned():
                        call_all(operator, backend)
