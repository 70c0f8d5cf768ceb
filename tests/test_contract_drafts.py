"""Bad calls of verify and commit: what the contract refuses, and what the sanity check names."""

import re

import pytest
import torch
from serving_calls import ROWS, assert_same_tensors, copy_of, invoke, serving_call, without
from torch import tensor, zeros

import pla.kernels
from pla import _signatures
from pla._contract.verify import ConvPart
from pla.kernels import Conv
from pla.kernels.dtypes import without_float64_gates

TABLE = [[7, 8, 9], [-1, -1, -1], [2, 3, 4]]
NO_CONV = ("conv", "conv_windows", "scratch_rows")


@pytest.fixture(autouse=True)
def _on_the_reference():
    with pla.kernels.use_backend("reference"):
        yield


def call_of(form):
    if form == "commit":
        return "commit_drafts", serving_call("commit_drafts")
    flat = serving_call("gdn_verify")
    if form == "table":
        flat = without(flat, "records", "path", *NO_CONV) | {"slots": tensor(TABLE)}
    elif form == "snapshots":
        flat = without(flat, "records", "path", "accepted") | {"snapshots": zeros(ROWS, 3, 2, 16, 16)}
    return "gdn_verify", flat


def assert_refused(operator, flat, argument, fragment):
    before = copy_of(flat)
    with pytest.raises((ValueError, TypeError), match=f"^{re.escape(argument)}: expected.*{re.escape(fragment)}"):
        invoke(operator, flat)
    assert_same_tensors(flat, before)


@pytest.mark.parametrize(
    ("form", "changes", "argument", "fragment"),
    [
        ("folded", {"window": 33}, "window", "1 to 32"),
        ("folded", {"window": 3.0}, "window", "an int"),
        ("folded", {"window": 2, "cu_seqlens": None}, "q", "whole windows"),
        ("folded", {"parents": zeros(3, 2).int()}, "parents", "3 tokens, got 2"),
        ("folded", {"parents": None, "window": 4, "conv_windows": zeros(ROWS, 4, 64, 3)}, "records.keys", "got 3"),
        ("folded", {"snapshots": zeros(ROWS, 3, 2, 16, 16)}, "records", "without snapshots"),
        ("folded", {"update_state": True}, "update_state", "without records"),
        ("folded", {"records.normalize_keys": False}, "records.normalize_keys", "like normalize_qk"),
        ("folded", {"records.keys": zeros(ROWS, 4, 3, 16)}, "records.keys", "as k (1) or as v (2), got 4"),
        ("folded", {"records.betas": None}, "records.normalize_keys", "without betas"),
        ("folded", {"records.decays": zeros(ROWS, 2, 3, 16)}, "records.decays", "shape"),
        ("folded", {"records.values": zeros(16).expand(ROWS, 2, 3, 16)}, "records.values", "overlap"),
        ("folded", {"state": zeros(ROWS + 1, 2, 16, 16)}, "conv.state", "shape"),
        ("folded", {"conv.weight": zeros(3, 16, 4)}, "conv.weight", "only a layer step"),
        ("folded", {"accepted": None}, "path", "commits nothing"),
        ("folded", {"scratch_rows": None}, "scratch_rows", "step to step"),
        ("folded", {"scratch_rows": None, "conv_windows": None}, "conv_windows", "picks from"),
        ("snapshots", {"accepted": tensor([1, 1, 1])}, "accepted", "slot table or records"),
        ("snapshots", {"slots": tensor(TABLE)}, "snapshots", "without a slot table"),
        ("snapshots", {"snapshots": zeros(ROWS, 2, 2, 16, 16)}, "snapshots", "got 2"),
        ("snapshots", {"snapshots": zeros(ROWS, 3, 2, 16, 16).half()}, "snapshots", "dtype"),
        ("snapshots", {"snapshots": zeros(ROWS, 3, 2, 16, 16).mT}, "snapshots", "order"),
        ("snapshots", {"snapshots": zeros(2, 3, 2, 16, 16), "scratch_rows": None}, "snapshots", "got 2 rows"),
        ("table", {"slots": tensor(TABLE)[:, :2]}, "slots", "got 2"),
        ("table", {"scratch_rows": tensor([0, 1, 2])}, "scratch_rows", "got neither"),
        ("commit", {"state": None}, "state", "together with records"),
        ("commit", {"state": zeros(1, ROWS, 2, 16, 16)}, "records.keys", "shape [1, rows"),
        ("commit", {"records.keys": zeros(ROWS, 2, 33, 16)}, "records.keys", "1 to 32"),
        ("commit", {"records.keys": zeros(ROWS, 0, 3, 16)}, "records.keys", "divides HV = 2, got 0"),
        ("commit", {"records.keys": zeros(ROWS, 3, 3, 16)}, "records.keys", "divides HV = 2, got 3"),
        ("commit", {"track_slots": tensor([1, 1, 1])}, "track_steps", "together with track_slots"),
        ("commit", {"conv_state": zeros(ROWS - 1, 64, 3)}, "conv_state", "shape"),
        ("commit", {"conv_state": None, "conv_windows": None}, "scratch_rows", "conv_windows"),
        ("commit", {"path": zeros(3, 0).int()}, "path", "P = 0"),
    ],
)
def test_the_contract(form, changes, argument, fragment):
    operator, flat = call_of(form)
    assert_refused(operator, flat | changes, argument, fragment)


@pytest.mark.parametrize(
    ("form", "changes", "argument", "fragment"),
    [
        ("table", {"accepted": [0, 1, 1]}, "accepted", "got 0 at accepted[0]"),
        ("table", {"accepted": [1, 0, 4]}, "accepted", "got 4 at accepted[2]"),
        ("table", {"slots": [[7, 8, 9], [-1, -1, -1], [2, 3, 8]]}, "slots", "slots[2, 2], which slots[0, 1] writes"),
        ("table", {"slots": [[7, 8, ROWS], [-1, -1, -1], [2, 3, 4]]}, "slots", "at slots[0, 2]"),
        ("snapshots", {"scratch_rows": [1, 1, 1]}, "scratch_rows", "scratch_rows[2], which scratch_rows[0] writes"),
        ("snapshots", {"scratch_rows": [1, 1, -2]}, "scratch_rows", "got -2"),
        ("snapshots", {"parents": [[9, 0, 0], [9, 9, 9], [-1, 0, 2]]}, "parents", "got 2 at parents[2, 2]"),
        ("snapshots", {"cu_seqlens": [0, 4, 6, 9]}, "cu_seqlens", "got 4 in request 0"),
        ("folded", {"accepted": [0, 9, -1]}, "accepted", "got -1 at accepted[2]"),
        ("folded", {"records.rows": [3, 3, 3]}, "records.rows", "one writer"),
        ("commit", {"accepted": [1, 0, 0]}, "accepted", "got 0 at accepted[2]"),
        ("commit", {"accepted": [3, 1, 1]}, "accepted", "1 to 2, got 3"),
        ("commit", {"path": [[0, 3], [0, 0], [0, 1]]}, "path", "got 3 at path[0, 1]"),
        ("commit", {"track_steps": [1, 0, 0], "track_slots": [3, 4, 5]}, "track_steps", "got 1 at track_steps[0]"),
        ("commit", {"track_steps": [2, 0, -1], "track_slots": [2, 4, 5]}, "track_slots", "slots[2] writes"),
        ("commit", {"window_steps": [-1, 9, 3]}, "window_steps", "step 3 for request 2"),
    ],
)
def test_the_sanity_check(monkeypatch, form, changes, argument, fragment):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    operator, flat = call_of(form)
    invoke(operator, flat)
    assert_refused(operator, flat | {name: tensor(value) for name, value in changes.items()}, argument, fragment)


def test_the_sanity_check_reads_only_accepted_records_of_any_layer(monkeypatch):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    flat = serving_call("commit_drafts")
    flat |= {name: torch.stack([x, x]) for name, x in flat.items() if torch.is_tensor(x) and x.is_floating_point()}
    flat["records.values"][:, :, :, 1], flat["records.decays"][:] = torch.nan, -torch.inf
    invoke("commit_drafts", flat)
    flat["records.values"][1, 2, 0, 2, 5] = torch.nan
    assert_refused("commit_drafts", flat, "records.values", "at records.values[1, 2, 0, 2, 5]")


def test_float64_conv_weights_are_narrowed_for_the_kernels():
    flat = serving_call("gdn_verify")
    inputs = [flat[name] for name in ("q", "k", "v", "g", "beta", "state")]
    plain, wide = (
        _signatures.gdn_verify(*inputs, window=3, conv=Conv(flat["conv.weight"].to(dtype), flat["conv.state"]))
        for dtype in (torch.float32, torch.float64)
    )
    assert without_float64_gates(plain) is plain
    assert {(type(part), part.weight.dtype) for part in without_float64_gates(wide).conv} == {(ConvPart, torch.float32)}
