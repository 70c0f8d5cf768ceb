"""What the harness cannot see: stray reads, and the arrangement of blocks that its small cases do not get."""

import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from small_calls import planned, small_calls, whole_heads

import pla.kernels
from validation.harness.arguments import named_tensors
from validation.registry import OPERATORS

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "backend", [pytest.param("cuda", marks=pytest.mark.hopper), pytest.param("triton", marks=pytest.mark.gpu)]
)
def test_memcheck_is_clean(backend):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("needs compute-sanitizer")
    # Without the caching allocator, every tensor ends where its allocation does.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    options = ["--tool=memcheck", "--error-exitcode=9", "--report-api-errors=no", "--padding=256"]
    command = [sanitizer, *options, sys.executable, ROOT / "tests/small_calls.py", backend]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    assert "ERROR SUMMARY: 0 errors" in result.stdout


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["gdn_prefill", "kda_prefill", "lightning_prefill"])
@pytest.mark.parametrize("plan", [nullcontext, planned])
def test_whole_and_half_heads_give_the_same_bits_if_batch_invariant(name, plan):
    (operator,) = (operator for operator in OPERATORS if operator.name == name)
    compared = 0
    for (case, halves), (_, wholes) in zip(small_calls(operator), small_calls(operator), strict=True):
        if operator.cuda_may_decline(halves):
            continue
        with pla.kernels.use_backend("cuda"):
            halves["out"] = getattr(pla.kernels, name)(**halves | {"batch_invariant": True})
            with whole_heads(), plan():
                wholes["out"] = getattr(pla.kernels, name)(**wholes | {"batch_invariant": True})
        torch.testing.assert_close(
            named_tensors(wholes), named_tensors(halves), rtol=0, atol=0, equal_nan=True, msg=f"{case} differs"
        )
        compared += 1
    assert compared > 50


@pytest.mark.hopper
def test_a_long_sequence_may_write_its_output_over_its_values():
    q, k, v = torch.randn(3, 4096, 2, 128, dtype=torch.bfloat16, device="cuda")
    g, beta = torch.rand(2, 4096, 2, device="cuda")
    with pla.kernels.use_backend("cuda"):
        apart = pla.kernels.gdn_prefill(q, k, v, -g, beta, None, normalize_qk=True)
        pla.kernels.gdn_prefill(q, k, v, -g, beta, None, normalize_qk=True, out=v)
    assert (v - apart).float().norm() < 0.005 * apart.float().norm()
