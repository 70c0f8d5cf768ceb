"""The manual matches the product."""

import re
from pathlib import Path

import pytest

import pla.compat.fla
import pla.integrations.fla
import pla.integrations.transformers
import pla.kernels
import pla.reference

ROOT = Path(__file__).parents[1]
API = (ROOT / "docs/api.md").read_text()


def test_the_example_in_the_readme_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["out"].isfinite().all()
    assert names["pool"].flatten(1).any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())


PUBLIC = [pla.kernels, pla.reference, pla.compat.fla, pla.integrations.fla, pla.integrations.transformers]


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_the_public_names_are_those_listed(module):
    (listed,) = re.findall(rf"^\| `{module.__name__}` \|(.*)\|$", API, re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", listed)) == set(module.__all__)


def test_the_environment_variables_are_those_listed():
    source = "".join(path.read_text() for path in ROOT.glob("pla/**/*.py"))
    read = set(re.findall(r'(?:environ\.get\(|environ\[|getenv\(|_encode\(|_is_on\()"(PLA_\w+)"', source))
    assert read == set(re.findall(r"^\| `(PLA_\w+)`", API, re.MULTILINE))


def test_the_examples_of_decode_and_compile_run():
    names = {}
    with pla.kernels.use_backend("reference"):
        for page in ("decode", "compile"):
            for example in re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL):
                exec(example, names)
                assert names["out"].isfinite().all()
    assert names["pages"].any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())


def test_the_example_of_speculative_decoding_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/speculative.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    for pool in names["pools"]:
        assert pool.flatten(1).any(1).nonzero().flatten().tolist() == sorted(names["slots"].tolist())


def test_the_example_of_mla_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/mla.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["out"].shape == (2, 16, 512)
    assert names["out"].isfinite().all()


def test_the_examples_of_fla_run():
    pytest.importorskip("triton", reason="flash-linear-attention imports Triton")
    names = {}
    try:
        with pla.kernels.use_backend("reference"):
            for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/fla.md").read_text(), re.DOTALL):
                exec(example, names)
    finally:
        pla.integrations.fla.disable()
    assert names["out"].isfinite().all()
