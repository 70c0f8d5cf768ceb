import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from validation import e2e
from validation.harness import golden_store
from validation.registry import OPERATORS

ROOT = Path(__file__).parent.parent

VENDOR = """
from pla.reference import gdn_prefill

def noisy(*tensors, **options):
    print("hello from the kernel")
    return gdn_prefill(*tensors, **options)

def unwritten(*tensors, out, **options):
    return out

def declining(*tensors, **options):
    raise NotImplementedError("not today")

def exiting(*tensors, **options):
    raise SystemExit(0)

def interrupted(q, *tensors, **options):
    if len(q) > 1:
        raise KeyboardInterrupt
    return gdn_prefill(q, *tensors, **options)
"""


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    (tmp_path / "vendor.py").write_text(VENDOR)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*argv, kernel="flashqla"):
        code = e2e.main(["--kernel", kernel, "--device", "cpu", *map(str, argv)])
        return code, *capsys.readouterr()

    return run


def test_without_a_gpu_it_checks_reference_and_interpreter_and_says_what_it_left_out():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    matches = [f"--match={text}" for text in ("golden/ordinary", "lengths/257", "serving/graph")]
    done = subprocess.run(
        [sys.executable, "-m", "validation.e2e", "--kernel", "gdn_prefill", "--json", *matches],
        cwd=ROOT,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert {(x["case"], x["target"]): x["status"] for x in json.loads(done.stdout)["results"]} == {
        ("golden/ordinary", "reference"): "passed",
        ("golden/ordinary", "triton"): "passed",
        ("lengths/257", "reference"): "passed",
        ("lengths/257", "triton"): "not_checked",
        ("serving/graph", "reference"): "not_checked",
        ("serving/graph", "triton"): "not_checked",
    }
    assert "Not checked: the cuda back end needs a Hopper GPU" in done.stderr
    assert "serving/graph: needs a GPU" in done.stderr


@pytest.mark.parametrize("kernel", [operator.name for operator in OPERATORS])
def test_reference_passes_the_quick_suite(cli, kernel):
    code, out, _ = cli("--backend", "reference", kernel=kernel)
    assert code == 0, out
    assert "PASSED" in out


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, the tests leave Triton's interpreter off")
@pytest.mark.parametrize("kernel", [operator.name for operator in OPERATORS])
def test_triton_passes_the_quick_suite_in_its_interpreter(cli, kernel):
    pytest.importorskip("triton")
    code, out, _ = cli("--backend", "triton", kernel=kernel)
    assert code == 0, out


def test_json_on_standard_output_is_alone_there(cli):
    code, out, err = cli("--impl", "vendor:noisy", "--match", "lengths/15", "--json")
    report = json.loads(out)
    assert (code, report["format_version"], report["verdict"], report["finished"]) == (0, 1, "passed", True)
    (result,) = report["results"]
    assert set(result) == {"kernel", "case", "target", "status", "messages", "errors", "limits", "seconds"}
    assert result["limits"] == {"out": 0.005, "state": 0.005}
    assert 0.001 < result["errors"]["out"] < 0.002  # rounding to bf16
    assert "hello from the kernel" in err


def test_failure_exits_with_1_and_says_where(cli, tmp_path):
    code, out, _ = cli("--impl", "vendor:unwritten", "--match", "lengths/15", "--json", tmp_path / "report.json")
    assert code == 1
    assert "FAILED gdn_prefill lengths/15 (vendor:unwritten)\n  out: sequence 0, head 0, first bad token 0 of 15" in out
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert (report["verdict"], report["results"][0]["errors"]["out"]) == ("failed", None)


def test_run_that_checks_nothing_is_not_a_pass(cli):
    code, out, _ = cli("--impl", "vendor:declining", "--match", "lengths/15")
    assert code == 2
    assert "lengths/15: not today" in out


def test_a_target_that_exits_is_not_a_pass(cli, tmp_path):
    code, out, _ = cli("--impl", "vendor:exiting", "--match", "lengths/15")
    assert (code, "raised SystemExit" in out) == (1, True)
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    code, _, err = cli("--impl", "script:f")
    assert (code, "cannot import script" in err) == (2, True)


def test_the_sanity_check_is_not_mistaken_for_a_failing_kernel(cli):
    os.environ["PLA_SANITY_CHECK"] = "1"  # the fixture's copy
    code, _, err = cli("--backend", "reference")
    assert (code, "unset PLA_SANITY_CHECK" in err) == (2, True)


def test_interrupted_run_keeps_its_results_and_is_not_a_pass(cli, tmp_path):
    code, _, _ = cli("--impl", "vendor:interrupted", "--match", "lengths/", "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (code, report["finished"], [x["status"] for x in report["results"]]) == (2, False, ["passed"])


def test_list_names_the_cases_of_the_suite(cli):
    quick, full = (set(cli("--list", "--suite", suite)[1].splitlines()) for suite in ("quick", "full"))
    assert "gdn_prefill golden/ordinary" in quick
    assert quick < full
    assert "gdn_prefill model/16-32-tp8" in full - quick


def test_shards_part_the_suite_and_keep_the_largest_cases_together(cli):
    whole = cli("--list", "--suite", "full")[1].splitlines()
    first, *others = parts = [cli("--list", "--suite", "full", "--shard", f"{i}/3")[1].splitlines() for i in (1, 2, 3)]
    assert sorted(name for part in parts for name in part) == sorted(whole)
    assert all(part == sorted(part, key=whole.index) and len(part) > len(whole) / 4 for part in parts)
    assert first[0] == "gdn_prefill serving/no-recompiles"
    assert not any("limits/" in name for part in others for name in part)


def test_a_shard_says_that_it_is_one(cli):
    code, out, _ = cli("--backend", "reference", "--match", "lengths/1", "--shard", "2/2")
    assert code == 0
    assert "Not checked: the cases of the other shards; this is 2 of 2" in out


@pytest.mark.parametrize("text", ["0/2", "3/2", "2", "1/x"])
def test_a_bad_shard_exits_with_2(cli, text):
    with pytest.raises(SystemExit, match="2"):
        cli("--shard", text)


def test_kernel_may_repeat(cli):
    assert {line.split()[0] for line in cli("--list", "--kernel", "flush_ring")[1].splitlines()} == {
        "gdn_prefill",
        "flush_ring",
    }


@pytest.mark.parametrize(
    ("argv", "complaint"),
    [
        (["--backend", "cuda"], "needs a Hopper GPU"),
        (["--device", "tpu"], "expected cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "there is no cuda:99"),
        (["--match", "golden", "--match", "nothing"], "has 'nothing' in its name"),
        (["--match", "32k"], "--suite full has some"),
        (["--impl", "vendor"], "expected module:function"),
        (["--impl", "no_such_module:f"], "cannot import no_such_module"),
        (["--impl", "vendor:missing"], "vendor has no function missing"),
        (["--backend", "reference", "--json", "."], "not a regular file"),
        (["--backend", "reference", "--json", "no/such/folder/report.json"], "cannot write"),
    ],
)
def test_run_that_cannot_be_made_exits_with_2(cli, argv, complaint):
    code, out, err = cli(*argv)
    assert (code, out) == (2, "")
    assert complaint in err


def test_damaged_golden_file_stops_the_run(cli, tmp_path, monkeypatch):
    copy = shutil.copytree(golden_store.default_directory(), tmp_path / "golden")
    (copy / "gdn_prefill.ordinary.safetensors").write_bytes(b"")
    monkeypatch.setattr(golden_store, "default_directory", lambda: copy)
    code, _, err = cli("--backend", "reference")
    assert code == 2
    assert "gdn_prefill.ordinary.safetensors or its manifest entry is damaged" in err


def test_fla_example_moves_the_data_correctly(cli, monkeypatch):
    """FLA's own naive recurrence stands in for its GPU kernel."""
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive").naive_recurrent_gated_delta_rule
    from validation.examples import fla_gdn

    def kernel(q, k, v, g, beta, *, scale, initial_state, cu_seqlens, state_v_first, **flags):
        assert state_v_first
        q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        pieces = zip(*(x.split(cu_seqlens.diff().tolist(), dim=1) for x in (q, k, v, beta, g)), strict=True)
        results = [
            naive(*piece, scale=scale, initial_state=state.mT[None], output_final_state=True)
            for piece, state in zip(pieces, initial_state, strict=True)
        ]
        outs, finals = zip(*results, strict=True)
        return torch.cat(outs, dim=1).to(v.dtype), torch.cat(finals).mT

    monkeypatch.setattr(fla_gdn, "chunk_gated_delta_rule", kernel)
    monkeypatch.setattr(fla_gdn, "_require_eager_gpu", lambda q: None)
    expected = {
        "options/none": "passed",
        "options/scale": "passed",
        "pools/v-last-k64": "passed",
        "pools/final-state": "declined",
        "padding/negative": "declined",
        "gates/lower-bound": "declined",
    }
    matches = (f"--match={name}" for name in expected)
    code, out, _ = cli("--impl", "validation.examples.fla_gdn:gdn_prefill", *matches, "--json")
    assert code == 0
    assert {result["case"]: result["status"] for result in json.loads(out)["results"]} == expected


@pytest.mark.gpu
def test_fla_example_passes_on_ordinary_inputs(monkeypatch):
    pytest.importorskip("fla")
    monkeypatch.setenv("FLA_FLASH_QLA", "0")  # or FLA hands the call to FlashQLA, which compiles for minutes
    impl = "validation.examples.fla_gdn:gdn_prefill"
    assert e2e.main(["--kernel", "gdn_prefill", "--impl", impl, "--match", "golden/ordinary"]) == 0
