"""Who may import whom, and what importing needs."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported_names(path):
    """Every module that the file could mean, lazy imports included. Ruff rules out relative ones."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("pla/**/*.py", ["validation", "tests"]),
        ("pla/_[!_]*.py", ["pla.kernels", "pla.reference"]),
        ("pla/_contract/*.py", ["pla.kernels", "pla.reference"]),
        ("pla/reference/**/*.py", ["pla.kernels", "triton", "fla"]),
        ("pla/kernels/**/*.py", ["fla", "flash_qla", "flashinfer", "pla.compat", "pla.integrations"]),
        ("pla/compat/**/*.py", ["fla", "transformers", "pla.integrations"]),
        ("pla/kernels/cuda/**/*.py", ["triton", "pla.kernels.triton"]),
        ("pla/kernels/triton/**/*.py", ["pla.kernels.cuda"]),
    ],
)
def test_the_layers(files, forbidden):
    paths = list(ROOT.glob(files))
    prefixes = tuple(f"{name}." for name in forbidden)
    assert paths
    assert not [(path, name) for path in paths for name in imported_names(path) if f"{name}.".startswith(prefixes)]


def run_without_gpu(program):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PLA_", "TRITON_"))}
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=ROOT,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def test_importing_loads_no_more_than_it_needs():
    assert run_without_gpu("""
import sys, torch
before = set(sys.modules)
import pla.reference
print("pla.kernels" in sys.modules)
import pla.kernels
print("triton" in set(sys.modules) - before, torch.cuda.is_initialized())
import pla.compat.fla, pla.integrations.fla, pla.integrations.transformers
print("fla" in sys.modules, "transformers" in sys.modules)
""") == ["False", "False False", "False False"]


def test_it_works_with_no_gpu_and_no_triton():
    output, refusal = run_without_gpu("""
import sys, warnings
sys.modules["triton"] = None
import torch
from pla.kernels import BackendUnavailableError, gdn_prefill, use_backend
warnings.simplefilter("error")
x = torch.ones(1, 1, 16)
arguments = x, x, x, torch.zeros(1, 1), torch.ones(1, 1), None
print(gdn_prefill(*arguments).unique().item())
try:
    with use_backend("triton"):
        gdn_prefill(*arguments)
except BackendUnavailableError as error:
    print(error)
""")
    assert output == "4.0"  # q . k = 16, scaled by 1 / 4
    assert "Triton" in refusal
