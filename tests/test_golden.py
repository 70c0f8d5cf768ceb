import json
import shutil
from contextlib import nullcontext

import pytest
import torch

import validation
from pla.reference import token_by_token
from validation import write_golden
from validation.harness.golden_store import MANIFEST, GoldenError, GoldenStore, default_directory, file_name
from validation.registry import OPERATORS

CPU = torch.device("cpu")
GOLDEN = {
    file_name(operator, case): (operator, case) for operator in OPERATORS for case in operator.cases if case.golden
}
SAMPLE = "gdn_prefill.packed.safetensors"


def assert_close(actual, expected):
    """To within the fp32 rounding of the files."""
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        assert wanted.any()
        torch.testing.assert_close(actual[name].double(), wanted.double(), rtol=2e-7, atol=1e-12)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(default_directory(), tmp_path / "golden")


@pytest.mark.parametrize("form", [nullcontext, token_by_token], ids=["chunked", "recurrence"])
@pytest.mark.parametrize("name", GOLDEN)
def test_reference_has_not_drifted(name, form):
    operator, case = GOLDEN[name]
    arguments, expected = GoldenStore().load(operator, case, CPU)
    with form():
        assert_close(operator.solve(arguments), expected)


@pytest.mark.parametrize("name", ["gdn_prefill.raw-gate.safetensors", "kda_prefill.raw-gate.safetensors"])
def test_a_small_drift_would_show(name, monkeypatch):
    monkeypatch.setattr("pla.reference.gates.NORM_EPSILON", 1e-3)
    operator, case = GOLDEN[name]
    arguments, expected = GoldenStore().load(operator, case, CPU)
    with pytest.raises(AssertionError, match="not close"):
        assert_close(operator.solve(arguments), expected)


def test_folder_holds_exactly_the_golden_cases_within_its_budget():
    files = list(default_directory().iterdir())
    assert {path.name for path in files} == {*GOLDEN, MANIFEST}
    assert sum(path.stat().st_size for path in files) < 10_000_000


def test_writer_gives_the_committed_cases(tmp_path):
    assert write_golden.main([str(tmp_path / "new")]) == 0
    for operator, case in GOLDEN.values():
        arguments, expected = GoldenStore(tmp_path / "new").load(operator, case, CPU)
        assert_close(operator.solve(arguments), expected)

    # Random draws differ in their last bits between machines, so the checksums may too.
    def arguments_in(folder):
        return {name: x["arguments"] for name, x in json.loads((folder / MANIFEST).read_text())["files"].items()}

    assert arguments_in(tmp_path / "new") == arguments_in(default_directory())


def flip_a_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def newer(content):
    return content.replace(b'"format_version": 1', b'"format_version": 2')


@pytest.mark.parametrize(
    ("name", "damage", "complaint"),
    [
        (SAMPLE, None, f"cannot read .*{SAMPLE}: No such file"),
        (SAMPLE, flip_a_bit, f"{SAMPLE} .* damaged"),
        (SAMPLE, lambda content: content[:100], f"{SAMPLE} .* damaged"),
        (MANIFEST, None, "cannot read .*manifest.json"),
        (MANIFEST, lambda content: content[:100], "manifest.json is damaged"),
        (MANIFEST, lambda content: b"\xff\xfe\xfd", "manifest.json is damaged"),
        (MANIFEST, lambda content: b"[]", "manifest.json is damaged"),
        (MANIFEST, newer, "format version 2, and this release reads version 1"),
        (MANIFEST, lambda content: content.replace(b'"scale": 0.5', b'"scale": 0.6'), "wrong checksum"),
        (MANIFEST, lambda content: content.replace(SAMPLE.encode(), b"other"), f"no valid entry for {SAMPLE}"),
    ],
)
def test_bad_file_gets_a_clear_error(copy, name, damage, complaint):
    if damage is None:
        (copy / name).unlink()
    else:
        (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(GoldenError, match=complaint):
        GoldenStore(copy).load(*GOLDEN[SAMPLE], CPU)


@pytest.mark.parametrize("change", [newer, lambda content: b'{"name": "of another program"}'])
def test_writer_leaves_a_manifest_that_it_cannot_read(copy, change, capsys):
    (copy / MANIFEST).write_bytes(change((copy / MANIFEST).read_bytes()))
    before = {path: path.read_bytes() for path in copy.iterdir()}
    assert write_golden.main([str(copy)]) == 2
    assert "delete it first" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


def test_folder_is_inside_an_installed_package_and_beside_a_checkout(tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "__file__", str(tmp_path / "validation" / "__init__.py"))
    assert default_directory() == tmp_path / "validation" / "golden"
    (tmp_path / "pyproject.toml").touch()
    assert default_directory() == tmp_path / "golden"
