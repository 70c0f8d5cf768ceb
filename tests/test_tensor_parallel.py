"""More than one device: heads can be split across processes, and a kernel is launched where its tensors are."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import sharded_layer
import torch
from batched_calls import batched_call, relative_error

from pla.compat.fla import chunk_gated_delta_rule
from pla.kernels import use_backend
from pla.kernels.cuda.launcher import Launcher

RANKS = 2


def test_two_processes_with_half_the_heads_each_give_the_result_of_one(tmp_path):
    environment = {"PYTHONPATH": str(Path(__file__).parents[1]), "PLA_BACKEND": "reference", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, sharded_layer.__file__, tmp_path]
    ranks = [subprocess.Popen([*command, str(n), str(RANKS)], env=os.environ | environment) for n in range(RANKS)]
    try:
        assert [rank.wait(timeout=180) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    for rule in sharded_layer.RULES:
        with use_backend("reference"):
            expected = sharded_layer.run_layer(rule, rank=0, ranks=1)
        for n in range(RANKS):
            assert max(map(relative_error, torch.load(tmp_path / f"rank-{n}.pt")[rule], expected)) < 1e-6


@pytest.fixture
def gpus(monkeypatch):
    """Two make-believe devices, of which the first is current."""
    gpus = SimpleNamespace(current=0, launched_on=[])

    @contextmanager
    def select(device):
        previous, gpus.current = gpus.current, getattr(device, "index", device)
        yield
        gpus.current = previous

    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpus.current)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: gpus.current, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: f"stream of {index}", raising=False)
    return gpus


@pytest.mark.parametrize("index", [0, 1])
def test_the_cuda_launcher_selects_the_device_and_its_stream(index, gpus, monkeypatch):
    library = SimpleNamespace(pla_launch=lambda arguments, stream: gpus.launched_on.append((gpus.current, stream)))
    monkeypatch.setattr(Launcher, "load", lambda self: library)
    Launcher(None)(b"", index)
    assert (gpus.launched_on, gpus.current) == ([(index, f"stream of {index}")], 0)


@pytest.mark.parametrize("index", [0, 1])
def test_the_triton_launchers_select_the_device(index, gpus, monkeypatch):
    pytest.importorskip("triton")
    from pla.kernels.triton import launch, step_launch

    kernel = {(1,): lambda **options: gpus.launched_on.append(gpus.current)}
    launches = [launch.Launch(kernel, programs=1, arguments=(), warps=4)]
    monkeypatch.setattr(launch, "prefill_launches", lambda call: launches)
    monkeypatch.setitem(step_launch.LAUNCHES, SimpleNamespace, lambda call: launches)
    device = torch.device("cuda", index)
    call = SimpleNamespace(device=device, q=SimpleNamespace(device=device, is_cuda=True))
    launch.launch_prefill(call)
    step_launch.launch(call)
    assert (gpus.launched_on, gpus.current) == ([index, index], 0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("backend", ["triton", pytest.param("cuda", marks=pytest.mark.hopper)])
@pytest.mark.parametrize("length", [1, 70])
def test_tensors_on_a_gpu_that_is_not_the_current_one(length, backend):
    results = []
    with use_backend(backend), torch.cuda.device(0):
        for device in ("cuda:0", "cuda:1"):
            call = batched_call("gdn", 2, length, dims=(128, 128), dtype=torch.bfloat16, device=device)
            results.append([tensor.cpu() for tensor in chunk_gated_delta_rule(**call)])
            assert torch.cuda.current_device() == 0
    assert max(map(relative_error, *results)) < 1e-3
