"""`python -m validation.e2e --case FILE`, on files that `PLA_DUMP` wrote."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from validation import e2e
from validation.registry import OPERATORS

WRITER = """
import torch
from validation.harness.arguments import widened
from validation.harness.definitions import Random
from validation.harness.targets import Target
from validation.registry import OPERATORS

def call(kernel, name, change=lambda arguments: arguments):
    (operator,) = (operator for operator in OPERATORS if operator.name == kernel)
    (case,) = (case for case in operator.cases if case.name == name)
    arguments = change(case.inputs[0](Random(name, torch.device("cpu"))))
    Target("reference").call(operator, arguments)
    return arguments

call("gdn_prefill", "checkpoints/in-the-pool")
call("kda_prefill", "lengths/15")
call("lightning_prefill", "lengths/15")
earlier = call("gdn_decode", "padding/slot-zero")
call("kda_decode", "pools/unlike-final-state")
call("lightning_decode", "options/none")
call("gdn_layer_step", "conv/strided")
call("kda_layer_step", "ring/v-last-bf16")
call("flush_ring", "ring/padding")
call("causal_conv_prefill", "pools/recycled-slots")
call("gdn_verify", "forms/folded-tree-conv")
call("kda_verify", "conv/split")
call("lightning_verify", "forms/table")
call("commit_drafts", "forms/tracked-tree-conv")
call("mla_decode", "pages/outside-the-cache-fp8")
call("mla_splitk_reduce", "ragged/every-count")
call("gdn_decode", "padding/slot-zero", lambda arguments: arguments | {"out": earlier["out"]})
call("gdn_decode", "options/scale", widened)
"""

VENDOR = """
from pla.reference import gdn_decode

def unwritten(*tensors, out, **options):
    gdn_decode(*tensors, **options)
    return out
"""


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    environment = os.environ | {"PLA_DUMP": str(folder)}
    subprocess.run([sys.executable, "-c", WRITER], cwd=Path(__file__).parents[1], env=environment, check=True)
    return sorted(folder.rglob("*.safetensors"), key=lambda path: (path.stat().st_mtime_ns, path.name))


@pytest.fixture
def cli(capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda *argv: (e2e.main(["--device", "cpu", "--json", "-", *map(str, argv)]), *capsys.readouterr())


def outcomes(out):
    return {(x["kernel"], x["target"]): x["status"] for x in json.loads(out)["results"]}


@pytest.mark.parametrize("index", range(len(OPERATORS)), ids=[operator.name for operator in OPERATORS])
def test_a_dump_of_each_operator_replays(cli, dumps, index):
    code, out, err = cli("--case", dumps[index], "--backend", "reference")
    assert (code, outcomes(out)) == (0, {(OPERATORS[index].name, "reference"): "passed"}), err


def test_a_right_output_left_in_the_dump_hides_nothing(cli, dumps, tmp_path, monkeypatch):
    (tmp_path / "dump_vendor.py").write_text(VENDOR)
    monkeypatch.syspath_prepend(tmp_path)
    code, _, err = cli("--case", dumps[-2], "--impl", "dump_vendor:unwritten")
    assert code == 1
    assert "out: request 0, head 0: NaN" in err


@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
@pytest.mark.parametrize(("index", "status"), [(3, "passed"), (-1, "declined")], ids=["bf16", "float64"])
def test_the_interpreter_replays_a_dump_and_declines_float64(cli, dumps, index, status):
    code, out, _ = cli("--case", dumps[index])
    assert (code, outcomes(out)) == (0, {("gdn_decode", "reference"): "passed", ("gdn_decode", "triton"): status})


def test_a_replay_that_cannot_be_made_exits_with_2(cli, dumps, tmp_path):
    damaged = tmp_path / "damaged.safetensors"
    damaged.write_bytes(dumps[1].read_bytes()[:-9])
    for argv, complaint in (
        ((damaged,), "damaged"),
        ((tmp_path / "missing",), "cannot read"),
        ((tmp_path,), "cannot read"),
        ((dumps[3], "--kernel", "kda_decode"), "holds a call of gdn_decode"),
        ((dumps[1], "--match", "ring/"), "already says which call"),
    ):
        code, out, err = cli("--case", *argv)
        assert (code, out) == (2, "")
        assert complaint in err
