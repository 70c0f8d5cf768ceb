"""PLA_SANITY_CHECK=1 names each mistake and its place before anything is written, and lets every legal call pass."""

import math
import re

import pytest
import torch
from serving_calls import OPERATORS, ROWS, assert_same_tensors, copy_of, invoke, serving_call, without

import pla.kernels
import pla.reference
from pla import _diagnostics, _environment

NAN = math.nan


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    with pla.kernels.use_backend("reference"):
        yield


def assert_refused(operator, flat, argument, *fragments, module=pla.kernels):
    before = copy_of(flat)
    with pytest.raises(ValueError, match=f"^{re.escape(argument)}: expected") as refusal:
        invoke(operator, flat, module)
    assert all(fragment in str(refusal.value) for fragment in fragments), refusal.value
    assert_same_tensors(flat, before)


def assert_passes(operator, flat):
    out = invoke(operator, flat)
    if operator == "commit_drafts":
        out = flat["state"][7]
    assert not flat["ring.fill"][7].any() if out is None else out.isfinite().all()


def decode_call(slots=(7, -1, 2), **changes):
    changes = {name: torch.tensor(x) if isinstance(x, list) else x for name, x in changes.items()}
    return without(serving_call("gdn_decode", slots), "ring") | changes


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_check_changes_no_result(operator, monkeypatch):
    checked, unchecked = serving_call(operator), serving_call(operator)
    checked["out"] = invoke(operator, checked)
    monkeypatch.setenv("PLA_SANITY_CHECK", "0")
    assert_same_tensors(checked, unchecked | {"out": invoke(operator, unchecked)})


@pytest.mark.parametrize("module", [pla.kernels, pla.reference], ids=["kernels", "reference"])
@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(
    ("slots", "fragment"),
    [
        ((7, ROWS, 2), f"got {ROWS} at slots[1]"),
        ((7, 1, -2), "got -2 at slots[2]"),
        ((7, 1, 7), "row 7 at slots[2], which slots[0] writes"),
        ((7, 0, 0), "slot_zero_is_padding=True"),
    ],
)
def test_bad_slots(operator, module, slots, fragment):
    assert_refused(operator, serving_call(operator, slots), "slots", fragment, module=module)


@pytest.mark.parametrize("operator", OPERATORS)
def test_nan_is_legal_wherever_it_is_not_read(operator):
    flat = serving_call(operator, (7, 0, 2, -1, 0)) | {"slot_zero_is_padding": True}
    is_prefill = "prefill" in operator
    for name in {"q", "k", "v", "x", "g", "beta", "norm.gate"} & flat.keys():
        if name != "g" or not operator.startswith("lightning"):
            flat[name][[70, 72, 78, 79] if is_prefill else [3, 9, 14] if "verify" in operator else [1, 3, 4]] = NAN
    for name in {"state", "conv.state", "ring.keys", "ring.updates", "ring.decays"} & flat.keys():
        flat[name][[0, 1, 9, 2] if is_prefill else [0, 1]] = NAN  # a prefill starts row 2 afresh
        if name.startswith("ring"):
            flat[name][:, 0, 1:] = NAN
    assert_passes(operator, flat)


@pytest.mark.parametrize("operator", ["gdn_decode", "gdn_layer_step", "flush_ring"])
def test_heads_that_share_their_keys_need_equal_counts(operator):
    flat = serving_call(operator)
    flat["ring.keys"] = flat["ring.keys"][:, :1]
    flat["ring.keys"][:, :, 2:] = NAN
    flat["ring.fill"][:] = 2
    flat["ring.fill"][0, 1] = 0  # not in use
    assert_passes(operator, copy_of(flat))
    flat["ring.fill"][2, 1] = 1
    assert_refused(operator, flat, "ring.fill", "share their keys", "got 1 at ring.fill[2, 1]")


def test_a_flush_does_not_mind_rows_with_nothing_pending():
    flat = serving_call("flush_ring") | {"slots": None}
    flat["state"][3, 1], flat["ring.fill"][3, 1] = NAN, 0
    assert_passes("flush_ring", flat)


@pytest.mark.parametrize("operator", OPERATORS)
def test_nan_in_any_input_that_is_read(operator):
    good = serving_call(operator, (7, -1, 2))
    names = [name for name, x in good.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    assert len(names) >= 4
    # A convolution's state is not read if a window replaces it.
    for name in set(names) - {"checkpoints.pool", *(("conv.state", "conv_state") if "conv_windows" in good else ())}:
        flat = copy_of(good)
        is_pool = name.endswith("state") or name.startswith(("ring", "records"))
        place = [7, 2, 0, 0] if name == "conv_windows" else [7 if is_pool else 0] + [0] * (flat[name].ndim - 1)
        flat[name][tuple(place)] = NAN
        assert_refused(operator, flat, name, f"got nan at {name}{place}")


@pytest.mark.parametrize(
    ("operator", "name", "place", "value", "fragment"),
    [
        ("gdn_prefill", "cu_seqlens", [2], 69, "do not decrease"),
        ("gdn_prefill", "cu_seqlens", [3], 79, "T = 78"),
        ("causal_conv_prefill", "cu_seqlens", [0], -1, "T = 78"),
        ("gdn_prefill", "checkpoints.positions", [0, 0], 65, "multiple of 64"),
        ("gdn_prefill", "checkpoints.positions", [0, 0], 128, "70 tokens"),
        ("gdn_prefill", "checkpoints.positions", [0, 0], -64, "multiple of 64"),
        ("gdn_prefill", "checkpoints.slots", [0, 0], ROWS, "for padding"),
        ("gdn_prefill", "checkpoints.slots", [0, 0], 2, "slots[2] writes"),
        ("gdn_prefill", "g", [75, 1], 0.9, "multiplier"),
        ("kda_decode", "g", [2, 1, 5], 0.9, "multiplier"),
        ("lightning_decode", "g", [1], 0.9, "multiplier"),
        ("gdn_layer_step", "beta", [2, 0], 2.5, "gate=Gate"),
        ("gdn_decode", "beta", [0, 1], -0.5, "[0, 2]"),
        ("gdn_decode", "v", [2, 1, 3], math.inf, "finite"),
        ("gdn_decode", "ring.fill", [2, 1], 4, "L = 3"),
        ("flush_ring", "ring.fill", [7, 0], -1, "L = 3"),
    ],
)
def test_a_bad_element(operator, name, place, value, fragment):
    flat = without(serving_call(operator), "gate")
    flat[name][tuple(place)] = value
    assert_refused(operator, flat, name, f" {value} at {name}{place}", fragment)


def test_extreme_and_raw_gates_are_legal():
    flat = without(decode_call(), "gate")
    flat["g"][0], flat["beta"][0] = torch.tensor([-math.inf, 0]), torch.tensor([0, 2])
    assert_passes("gdn_decode", flat)
    assert_passes("gdn_decode", decode_call(g=[[3.0, 0.9]] * 3, beta=[[-4.0, 7.0]] * 3))


def test_an_unused_checkpoint_may_hold_anything():
    flat = serving_call("gdn_prefill")
    flat["checkpoints.positions"][:, 0] = torch.tensor([999, 999, 0])
    flat["checkpoints.slots"][:, 0] = torch.tensor([-1, 999, 999])
    assert_passes("gdn_prefill", flat)


def test_sequences_may_share_a_starting_row_that_nobody_writes():
    assert_passes("gdn_decode", decode_call((7, 7, 2), final_slots=[1, -1, 2]))
    flat = decode_call((7, 7, 2), final_slots=[2, 1, 7])
    assert_passes("gdn_decode", flat | {"final_state": flat["state"].clone()})


def test_a_writer_on_a_row_that_another_sequence_reads():
    flat = decode_call((7, 1, 2), final_slots=[3, 2, 4])
    assert_refused("gdn_decode", flat, "final_slots", "row 2 at final_slots[1], which slots[2] reads")
    flat |= {"final_state": flat["state"][4:]}
    assert_refused("gdn_decode", flat | {"final_slots": torch.tensor([0, 3, 1])}, "final_slots", "slots[0] reads")
    assert_passes("gdn_decode", flat | {"final_slots": torch.tensor([0, 2, 1])})


def test_aliasing():
    flat = decode_call()
    assert_refused("gdn_decode", flat | {"out": flat["v"]}, "out", "overlaps v")
    assert_refused("gdn_decode", flat | {"q": flat["state"][:3, :1, 0]}, "state", "overlaps q")
    assert_refused("gdn_decode", flat | {"final_state": flat["state"].mT}, "final_state", "overlaps state")
    assert_passes("gdn_decode", flat | {"k": flat["q"]})
    flat = serving_call("gdn_decode")
    assert_refused("gdn_decode", flat | {"ring.updates": flat["ring.keys"]}, "ring.updates", "overlaps ring.keys")


def test_views_of_one_page_may_interleave_but_not_overlap():
    pages = torch.zeros(ROWS, 96 + 512)
    flat = serving_call("gdn_layer_step") | {"conv.state": pages.view(torch.bfloat16)[:, :192].view(-1, 3, 64).mT}
    assert_passes("gdn_layer_step", flat | {"state": pages[:, 96:].view(-1, 2, 16, 16)})
    assert_refused(
        "gdn_layer_step", flat | {"state": pages[:, 95:-1].view(-1, 2, 16, 16)}, "conv.state", "overlaps state"
    )


def test_no_sequences_and_no_pool():
    assert invoke("gdn_decode", decode_call(())).shape == (0, 2, 16)
    assert_passes("gdn_prefill", without(serving_call("gdn_prefill", (99, 99, -1)), "state", "checkpoints"))


def test_during_capture_only_addresses_are_checked(monkeypatch):
    monkeypatch.setattr(_diagnostics, "_is_capturing", lambda device: True)
    flat = decode_call((1, 1, 99))
    assert_passes("gdn_decode", flat)
    assert_refused("gdn_decode", flat | {"out": flat["v"]}, "out")


@pytest.mark.parametrize(
    ("name", "is_on"), [("PLA_SANITY_CHECK", _environment.sanity_check_is_on), ("PLA_PDL", _environment.pdl_by_default)]
)
def test_a_switch_follows_the_environment_and_refuses_other_words(monkeypatch, name, is_on):
    for value in ("1", "0", "", "1"):
        monkeypatch.setenv(name, value)
        assert is_on() is (value == "1")
    monkeypatch.delenv(name)
    assert is_on() is False
    monkeypatch.setenv(name, "yes")
    with pytest.raises(ValueError, match=f"^{name}: expected 0 or 1, got 'yes'"):
        is_on()


@pytest.mark.gpu
@pytest.mark.parametrize("operator", OPERATORS)
def test_on_a_gpu_a_call_is_checked_and_dumped_unless_it_is_captured(operator, monkeypatch, tmp_path):
    monkeypatch.setenv("PLA_DUMP", str(tmp_path))
    flat = serving_call(operator, dim=128, dtype=torch.bfloat16, device="cuda")
    with pla.kernels.use_backend("triton"):
        assert_passes(operator, flat)
        flat["slots"][1] = 99
        assert_refused(operator, flat, "slots", "got 99")
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            invoke(operator, flat)
    assert len(list(tmp_path.iterdir())) == 2
