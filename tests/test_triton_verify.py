"""The paths through the Triton verify and commit kernels. The harness has the full list of cases."""

from dataclasses import replace

import pytest
import torch
from step_calls import assert_matches_reference
from verify_calls import WINDOW, commit_call, indices, verify_call

import pla.kernels

pytest.importorskip("triton")

# Three tiles, the last one partial.
RAGGED = {"key_dim": 144, "value_dim": 80}
HUGE = 2**32 + 1  # it would pass for 1 in 32 bits


@pytest.mark.parametrize(
    ("rule", "form", "options"),
    [
        ("gdn", "snapshots", {"tree": True, "state_dtype": torch.bfloat16}),
        ("gdn", "folded", {"raw": True, "layer": True, "tree": True}),
        ("kda", "folded", RAGGED | {"dtype": torch.float32}),
        ("kda", "replay", {"raw": True, "raw_gate": False, "values_last": True}),
        ("lightning", "folded", {"tree": True}),
        ("lightning", None, {}),
    ],
)
def test_ragged_requests_with_padding_and_margins(rule, form, options):
    assert_matches_reference(*verify_call(rule, form, [WINDOW + 1, 0, 2], [3, 1, -1], margin=1, **options))


def test_a_slot_table_clamps_its_count_and_the_last_write_wins():
    table = [[0, 0, HUGE, 1, -1, 1], [2, 3, 3, -1, -1, 9]]
    operator, call = verify_call("kda", "table", [5, 3], table, tree=True)
    assert_matches_reference(operator, call | {"accepted": indices([HUGE, -7]), "update_state": True})


def test_bad_parents_in_whole_windows():
    operator, call = verify_call("gdn", None, [WINDOW], [0])
    call |= {"parents": indices([[3, 1, 0, HUGE, 1, 7]]), "cu_seqlens": None, "slots": None}
    assert_matches_reference(operator, call | {"update_state": True})


@pytest.mark.filterwarnings("ignore:invalid value")  # the interpreter's numpy, at 0 * inf
def test_sliding_windows_and_a_norm_whose_gate_is_undefined_for_padding():
    operator, call = verify_call("kda", "replay", [4, 1], [2, -1], layer=True)
    run = call["conv_windows"].new_zeros(4, call["conv_windows"].shape[2], WINDOW + 2)
    call["norm"].gate[4:] = torch.inf
    call |= {"conv_windows": run.unfold(2, 3, 1).transpose(1, 2), "norm": replace(call["norm"], activation="silu")}
    assert_matches_reference(operator, call)


def test_no_request():
    assert_matches_reference(*verify_call("gdn", "folded", [], [], margin=1))
    assert_matches_reference("commit_drafts", commit_call("gdn", [], []))


@pytest.mark.parametrize(("rule", "raw"), [("gdn", True), ("kda", False)])
def test_commit_clamps_counts_and_tracks_accepted_steps(rule, raw):
    call = commit_call(rule, [3, HUGE, 0, 2], [0, 1, 2, 3], raw=raw)
    tracks = {"track_steps": indices([1, 2, 0, 2]), "track_slots": indices([4, 1, 5, 5])}
    assert_matches_reference("commit_drafts", call | tracks)


def test_commit_of_paths_that_end_early():
    call = commit_call("kda", [9, 3, 1], [0, 1, 2], **RAGGED)
    assert_matches_reference("commit_drafts", call | {"path": indices([[0, 2, 3], [0, HUGE, 2], [-1, 0, 0]])})


def test_commit_of_named_windows_alone():
    call = commit_call("gdn", [0, 0, 0], [0, 1, -1]) | {"state": None, "records": None}
    steps = {"window_steps": indices([3, 4, 0]), "track_steps": indices([HUGE, 2, 1])}
    assert_matches_reference("commit_drafts", call | steps | {"track_slots": indices([3, 4, 5])})


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_verify_and_commit_follow_plain_decode(rule):
    operator, call = verify_call(rule, "replay", [3], [1], dtype=torch.float32)
    plain, options = call["state"].clone(), {name: call[name] for name in ("slots", "gate", "normalize_qk")}
    decode = getattr(pla.kernels, f"{rule}_decode")
    with pla.kernels.use_backend("triton"):
        steps = [decode(*(call[x][t, None] for x in ("q", "k", "v", "g", "beta")), plain, **options) for t in range(2)]
        out = getattr(pla.kernels, operator)(**call)
        pla.kernels.commit_drafts(call["state"], call["records"], indices([2]), slots=call["slots"])
    torch.testing.assert_close((out[:2], call["state"]), (torch.cat(steps), plain), rtol=1e-6, atol=1e-6)
