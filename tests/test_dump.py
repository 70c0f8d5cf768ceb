"""PLA_DUMP saves calls that replay to the same result."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from serving_calls import OPERATORS, ROWS, assert_same_tensors, copy_of, invoke, parameters, serving_call, without
from step_calls import step_call

import pla.kernels
import pla.reference
from pla import _diagnostics
from pla._dump import file, read_dump


@pytest.fixture(autouse=True)
def directory(monkeypatch, tmp_path):
    monkeypatch.setenv("PLA_DUMP", str(tmp_path / "dumps"))
    with pla.kernels.use_backend("reference"):
        yield tmp_path / "dumps"


def saved_call(directory, device="cpu"):
    (path,) = directory.iterdir()
    dump = read_dump(path, device)
    return dump, parameters(dump.operator).flatten((), dump.arguments)


@pytest.mark.parametrize("module", [pla.kernels, pla.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_saved_call_has_only_the_rows_in_use_and_replays(directory, operator, module):
    flat = serving_call(operator, (7, -1, 2, ROWS + 5), dtype=torch.bfloat16)
    out = invoke(operator, flat, module)
    dump, saved = saved_call(directory)
    assert (dump.operator, dump.failure) == (operator, None)
    replayed = invoke(operator, saved, module)
    rows = [2, 7, 9] if "checkpoints.pool" in flat else [2, 7]
    pools = [name for name in flat if name.endswith(("state", "pool", "windows")) or name.startswith(("ring", "rec"))]
    pools = [name for name in pools if name != "has_initial_state" and torch.is_tensor(flat[name])]
    assert_same_tensors(
        {name: saved[name] for name in pools} | {"out": replayed},
        {name: flat[name][rows] for name in pools} | {"out": out},
    )


def test_a_weight_in_three_parts_replays(directory):
    operator, call = step_call("kda", [3, 1], layer=True, key_dim=32, device="cpu")
    weight = torch.randn(3, 4, 32).mT
    out = pla.kernels.kda_layer_step(**call | {"conv": replace(call["conv"], weight=weight)})
    _, saved = saved_call(directory)
    assert saved["conv.weight"].stride() == weight.stride()
    assert torch.equal(invoke(operator, saved), out)


@pytest.mark.parametrize(
    ("slots", "changes", "state_rows", "final_rows"),
    [
        ((5, 0, 3), {"slot_zero_is_padding": True}, [0, 3, 5], None),
        ((5, 4, 3), {"slot_zero_is_padding": True}, [0, 3, 4, 5], None),
        ((-1, 99, -7), {}, [0], None),
        ((0, 0, 0), {"slots": None, "final_slots": [8, 99, 6]}, [0, 1, 2, 6, 8], None),
        ((5, 5, 3), {"final_slots": [8, -1, 6]}, [3, 5], [6, 8]),
        ((5, ROWS, 3), {}, [3, 5], [3, 5, ROWS]),
    ],
)
def test_renumbering_keeps_the_meaning_of_slots(directory, slots, changes, state_rows, final_rows):
    flat = without(serving_call("gdn_decode", slots), "ring")
    flat |= {name: torch.tensor(value) if isinstance(value, list) else value for name, value in changes.items()}
    if final_rows:
        flat["final_state"] = torch.randn(ROWS + 1, 2, 16, 16)
    out = invoke("gdn_decode", flat)
    _, saved = saved_call(directory)
    assert torch.equal(invoke("gdn_decode", saved), out)
    assert torch.equal(saved["state"], flat["state"][state_rows])
    assert final_rows is None or torch.equal(saved["final_state"], flat["final_state"][final_rows])


def test_a_commit_of_several_layers_keeps_its_tracked_slots_and_default_rows(directory):
    flat = serving_call("commit_drafts") | {"scratch_rows": None}
    flat |= {name: torch.stack([x, 2 * x]) for name, x in flat.items() if torch.is_tensor(x) and x.is_floating_point()}
    flat |= {"track_steps": torch.tensor([0, 0, -1]), "track_slots": torch.tensor([10, -1, -1])}
    invoke("commit_drafts", flat)
    _, saved = saved_call(directory)
    invoke("commit_drafts", saved)
    assert saved["conv_windows"].shape[:2] == (2, 3)
    for name in ("state", "conv_state"):
        assert torch.equal(saved[name], flat[name][:, [2, 7, 10]])


def test_layouts_and_settings_survive(directory):
    flat = serving_call("gdn_prefill", dtype=torch.float16)
    pool = torch.randn(ROWS, 600)[:, 4:516].view(ROWS, 2, 16, 16).mT
    flat |= {"state": pool, "checkpoints.pool": pool[:], "q": torch.randn(78, 1, 40).half()[..., 1:17]}
    flat |= {"beta": flat["beta"][:1].expand(78, 2), "scale": 0.3, "gate.softplus_threshold": float("inf")}
    invoke("gdn_prefill", flat)
    _, saved = saved_call(directory)
    assert saved["checkpoints.pool"] is saved["state"]
    assert torch.equal(saved["q"], flat["q"])
    assert torch.equal(saved["beta"], flat["beta"])

    def describe(x):
        return (x.dtype, x.stride(), x.data_ptr() % 16) if isinstance(x, torch.Tensor) else x

    assert {name: describe(x) for name, x in saved.items()} == {name: describe(x) for name, x in flat.items()}


def test_a_call_without_tokens_is_saved(directory):
    invoke("gdn_decode", serving_call("gdn_decode", ()))
    assert invoke("gdn_decode", saved_call(directory)[1]).shape == (0, 2, 16)


def test_the_limit_is_for_each_operator_and_spares_a_call_that_fails(directory, monkeypatch):
    monkeypatch.setenv("PLA_DUMP_LIMIT", "2")
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    for operator in ["gdn_decode"] * 4 + ["flush_ring"]:
        invoke(operator, serving_call(operator))
    assert sorted(path.name.split("-")[0] for path in directory.iterdir()) == ["flush_ring", "gdn_decode", "gdn_decode"]

    with pytest.raises(ValueError, match="one writer") as refusal:
        invoke("gdn_decode", serving_call("gdn_decode", (7, 7)))
    message, path = str(refusal.value).split("\nThe call is saved as ")
    dump = read_dump(path)
    assert dump.failure == message
    for _ in range(10):
        with pytest.raises(ValueError, match="one writer"):
            pla.kernels.gdn_decode(**dump.arguments)
    assert len(list(directory.glob("*failed*"))) == _diagnostics.FAILED_CALL_LIMIT


def test_a_bad_limit_is_refused(monkeypatch):
    monkeypatch.setenv("PLA_DUMP_LIMIT", "-1")
    with pytest.raises(ValueError, match=r"^PLA_DUMP_LIMIT: .* got '-1'"):
        invoke("gdn_decode", serving_call("gdn_decode"))


def test_processes_share_a_directory(directory):
    program = """
import os, torch
from pla.reference import lightning_decode
torch.set_num_threads(1)
child = os.fork()
x = torch.ones(1, 1, 16)
for _ in range(10):
    lightning_decode(x, x, x, torch.zeros(1), torch.zeros(1, 1, 16, 16))
if child:
    os.waitpid(child, 0)
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True, timeout=100)
    assert [read_dump(path).operator for path in directory.iterdir()] == ["lightning_decode"] * 16


def test_nothing_is_saved_during_capture(directory, monkeypatch):
    monkeypatch.setattr(_diagnostics, "_is_capturing", lambda device: True)
    invoke("gdn_decode", serving_call("gdn_decode"))
    assert not directory.exists()


def test_a_failed_write_warns_and_leaves_no_file_and_the_call_runs(directory, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(file, "save_file", fill_the_disk)
    flat = serving_call("gdn_decode")
    expected = copy_of(flat)
    with pytest.warns(RuntimeWarning, match="PLA_DUMP: .* No space"):
        invoke("gdn_decode", flat)
    assert not list(directory.iterdir())
    monkeypatch.delenv("PLA_DUMP")
    invoke("gdn_decode", expected)
    assert_same_tensors(flat, expected)


def with_metadata(path, **changes):
    with safe_open(path, "pt") as opened:
        metadata = opened.metadata() | changes
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path, metadata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + b"bits"), "checksum"),
        (lambda path: with_metadata(path, call="{}"), "checksum"),
        (lambda path: with_metadata(path, version="2"), "got version 2. Upgrade"),
        (lambda path: save_file({"x": torch.zeros(1)}, path), "another safetensors file"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(directory, spoil, message):
    invoke("gdn_decode", serving_call("gdn_decode"))
    (path,) = directory.iterdir()
    spoil(path)
    with pytest.raises(ValueError, match=message):
        read_dump(path)


@pytest.mark.parametrize(("operator", "message"), [("later", "no operator later"), ("gdn_decode", "no argument novel")])
def test_what_a_later_release_added_is_refused_by_name(tmp_path, operator, message):
    file.write_dump(tmp_path / "call", operator, serving_call("gdn_decode") | {"novel": 1}, {}, None)
    with pytest.raises(ValueError, match=message):
        read_dump(tmp_path / "call")


@pytest.mark.gpu
def test_a_call_from_a_gpu_loads_on_either_device(directory):
    out = invoke("gdn_layer_step", serving_call("gdn_layer_step", device="cuda"))
    for saved in [saved_call(directory, device)[1] for device in ("cpu", "cuda")]:
        torch.testing.assert_close(invoke("gdn_layer_step", saved).cuda(), out)
