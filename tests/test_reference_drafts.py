"""Verify and commit in the reference equal plain decode along the accepted path, and keep to their own memory."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from draft_calls import HV, PATHS, ROWS, TREE, WIDTHS, WINDOW, H, K, V, decoded, drafts, randn, records_for, verify
from step_calls import tensors_of
from torch import tensor

from pla.reference import Records, SplitConv, UpdateRing, commit_drafts, flush_ring

RULES = ["gdn", "kda", "lightning"]
FORMS = [("gdn", False, False), ("gdn", True, True), ("kda", False, True), ("kda", True, False)]
every_form = pytest.mark.parametrize(("rule", "raw", "layer"), [*FORMS, ("lightning", False, False)])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-11, equal_nan=True)


def assert_same(call, other):
    torch.testing.assert_close(dict(tensors_of(call)), dict(tensors_of(other)), rtol=0, atol=0, equal_nan=True)


def commit(call, accepted, **options):
    if "conv" in call:
        options |= {"conv_state": call["conv"].state, "conv_windows": call["conv_windows"]}
        options["scratch_rows"] = call.get("scratch_rows")
    commit_drafts(call["state"], call["records"], tensor(accepted), slots=call["slots"], **options)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("count", "column"), [(2, 1), (0, 0), (-3, 0), (99, 5)])
def test_a_slot_table(rule, count, column):
    call = drafts(rule, slots=[[1, 2, 0, 3, ROWS, 4], [5] * 6, [6, 7, 8, 9, 9, 9]])
    before = deepcopy(call)
    out = verify(rule, call | {"accepted": tensor([count, 1, 3]), "slot_zero_is_padding": True})
    expected = before["state"].clone()
    for n, start, first, targets in (
        (0, int(call["slots"][0, column]), 0, [1, 2, None, 3, None]),
        (2, 8, 5, [6, 7, 8]),
    ):
        for t, target in enumerate(targets):
            o, state, _ = decoded(rule, before, n, range(t + 1), start)
            assert_close(out[first + t], o)
            if target:
                expected[target] = state
    assert_close(call["state"], expected)


def test_the_final_write_comes_after_a_slot_tables():
    call = drafts("gdn", [3], [[1, 2, 3, 4, 5]])
    final = decoded("gdn", call, 0, range(3), 1)[1]
    verify("gdn", call | {"update_state": True})
    assert_close(call["state"][[1, 3]], torch.stack([final, final]))


@pytest.mark.parametrize(("rule", "layer"), [("gdn", True), ("kda", True), ("kda", False), ("lightning", False)])
def test_snapshots_of_a_tree(rule, layer):
    call = drafts(rule, layer=layer) | {"parents": tensor([TREE] * 3), "scratch_rows": tensor([3, 1, -1])}
    call["snapshots"] = randn(4, 8, HV, V, K)[:, :6]
    expected = deepcopy(call)
    out = verify(rule, call)
    for t, path in enumerate(PATHS):
        o, expected["snapshots"][3, t], history = decoded(rule, call, 0, path)
        assert_close(out[t], o)
        if layer:
            expected["conv_windows"][3, t] = history
    assert_close(out[7], decoded(rule, call, 2, [0, 2])[0])
    assert_close(dict(tensors_of(call)), dict(tensors_of(expected)))


def test_a_jump_does_not_go_through_a_rounded_snapshot():
    call = drafts("gdn") | {"parents": tensor([TREE] * 3)}
    call["state"] = call["state"].bfloat16()
    assert torch.equal(verify("gdn", call | {"snapshots": randn(3, 5, HV, V, K).bfloat16()}), verify("gdn", call))


def test_a_bad_parent_is_the_token_before():
    call = drafts("gdn", layer=True)
    assert torch.equal(verify("gdn", call | {"parents": tensor([[3, 1, -1, 99, -7]] * 3)}), verify("gdn", call))


@every_form
def test_commit_of_a_path_with_a_tracked_step(rule, raw, layer):
    call = drafts(rule, layer=layer) | {"parents": tensor([TREE] * 3)}
    call["records"] = replace(records_for(call["state"], rule, raw), rows=tensor([0, 1, 9]))
    before = deepcopy(call)
    verify(rule, call)
    assert torch.equal(call["state"], before["state"])
    tracking = {"track_steps": tensor([2, 0, 1]), "track_slots": tensor([0, 1, 3])}
    commit(call, [3, 0, 2], path=tensor([[0, 2, 4], [0, 0, 0], [0, 2, -1]]), **tracking)

    expected = deepcopy(before)
    for slot, n, path in ((7, 0, [0, 2, 4]), (0, 0, [0, 2]), (2, 2, [0, 2])):
        _, expected["state"][slot], history = decoded(rule, before, n, path)
        if layer:
            expected["conv"].state[slot] = history
    assert_close(call["state"], expected["state"])
    if layer:
        assert_close(call["conv"].state, expected["conv"].state)


@pytest.mark.parametrize(
    ("count", "path", "entries"),
    [(0, None, []), (-2, None, []), (99, None, range(5)), (9, [0, 1], [0, 1]), (3, [0, 5, 1], [0]), (2, [-1, 0], [])],
)
def test_counts_and_paths_out_of_range(count, path, entries):
    call = drafts("gdn", [5], [7], layer=True)
    call["records"] = records_for(call["state"], "gdn")
    _, state, history = decoded("gdn", call, 0, entries)
    verify("gdn", call)
    commit(call, [count], path=path and tensor([path]))
    assert_close((call["state"][7], call["conv"].state[7]), (state, history))


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_folded_verify_is_a_commit_and_then_a_verify(rule, raw, layer, dtype):
    call = drafts(rule, (5, 2, 3), layer=layer) | {"parents": tensor([TREE] * 3)}
    call["state"] = call["state"].to(dtype)
    call["records"] = records_for(call["state"], rule, raw)
    if layer:
        call["scratch_rows"] = call["slots"]
    verify(rule, call)
    call["cu_seqlens"] = tensor([0, 4, 4, 9])
    apart, path = deepcopy(call), tensor([[0, 2, 4], [0, 1, -1], [0, 1, 2]])
    commit(apart, [3, 2, 0], path=path)
    assert not torch.equal(apart["state"][4], call["state"][4])
    assert torch.equal(verify(rule, call | {"accepted": tensor([3, 2, 0]), "path": path}), verify(rule, apart))
    assert_same(call, apart)


def test_one_commit_serves_all_layers():
    pools, conv_states, windows = (
        randn(2, ROWS, HV, V, K),
        randn(2, ROWS, sum(WIDTHS), 3),
        randn(2, 3, 5, sum(WIDTHS), 3),
    )
    records, expected = records_for(pools, "kda", raw=True, capacity=32), []
    for layer in range(2):
        call = drafts("kda", layer=True) | {"state": pools[layer], "records": records.layer(layer)}
        call |= {"conv": replace(call["conv"], state=conv_states[layer]), "conv_windows": windows[layer]}
        verify("kda", call)
        expected.append(decoded("kda", call, 2, range(2))[1:])
    commit_drafts(pools, records, tensor([1, 0, 2]), slots=call["slots"], conv_state=conv_states, conv_windows=windows)
    assert_close(list(zip(pools[:, 2], conv_states[:, 2], strict=True)), expected)


def test_window_steps_ignore_the_accepted_counts():
    conv_state, windows = randn(6, 8, 3), randn(3, 4, 8, 3)
    expected = conv_state.clone()
    expected[0], expected[3], expected[4] = windows[0, 2], windows[0, 3], windows[1, 1]
    commit_drafts(
        None, None, tensor([0, 1, 1]), conv_state=conv_state, conv_windows=windows, window_steps=tensor([2, -1, 4]),
        track_steps=tensor([3, 1, -1]), track_slots=tensor([3, 4, 5]),
    )  # fmt: skip
    assert torch.equal(conv_state, expected)


def test_a_split_convolution_with_sliding_windows():
    call = drafts("kda", (5, 5), (7, 2), layer=True)
    conv, windows = replace(call.pop("conv"), bias=None), call.pop("conv_windows")
    sliding = [randn(2, WINDOW + 2, width).unfold(1, 3, 1) for width in WIDTHS]
    split = SplitConv(*conv.weight.split(WIDTHS), *(x.clone() for x in conv.state.split(WIDTHS, 1)), *sliding)
    out = verify("kda", call | {"split_conv": split, "cu_seqlens": None})
    assert torch.equal(out, verify("kda", call | {"conv": conv, "conv_windows": windows}))
    assert torch.equal(torch.cat(sliding, 2), windows[:2])
    with pytest.raises(ValueError, match=r"^split_conv.windows_q: expected a view whose elements do not overlap"):
        verify("kda", call | {"split_conv": split, "parents": tensor([TREE] * 2)})


@pytest.mark.parametrize("key_heads", [None, H])
def test_a_rings_buffers_are_records(key_heads):
    call = drafts("kda")
    ring, expected = (
        UpdateRing.for_pool(call["state"], "kda", key_heads=key_heads),
        decoded("kda", call, 0, range(4))[1],
    )
    verify("kda", call | {"records": Records(ring.keys, ring.updates, ring.decays)})
    ring.fill[7] = 4
    flush_ring(call["state"], ring)
    assert_close(call["state"][7], expected)


@every_form
def test_shared_keys_change_no_result(rule, raw, layer):
    own = drafts(rule, (5, 2, 3), layer=layer) | {"parents": tensor([TREE] * 3)}
    own["records"] = records_for(own["state"], rule, raw)
    if layer:
        own["scratch_rows"] = own["slots"]
    shared = deepcopy(own)
    shared["records"] = replace(shared["records"], keys=shared["records"].keys[:, :H].clone())

    def two_steps(call):
        path = tensor([[0, 2, 4], [0, 1, -1], [0, 2, -1]])
        outputs = verify(rule, call), verify(rule, call | {"accepted": tensor([3, 2, 0]), "path": path})
        commit(call, [2, 1, 2], path=path)
        return outputs

    assert all(map(torch.equal, two_steps(shared), two_steps(own)))
    own["records"] = replace(own["records"], keys=own["records"].keys[:, :: HV // H])
    assert_same(shared, own)


def test_padding_long_requests_and_the_tail():
    call = drafts("gdn", (2, 2, 7, 3), (-1, ROWS, 3, 5)) | {"update_state": True}
    call |= {"cu_seqlens": tensor([0, 2, 4, 11, 11]), "out": torch.full((14, HV, V), torch.nan, dtype=torch.float64)}
    call["v"][:4] = call["v"][9:] = torch.nan
    expected = call["state"].clone()
    expected[3] = decoded("gdn", call, 2, range(WINDOW))[1]
    out = verify("gdn", call)
    assert out.flatten(1).any(1).tolist() == [4 <= token < 9 for token in range(14)]
    assert_close(call["state"], expected)


def test_a_padded_request_records_and_commits_nothing():
    call = drafts("gdn", (5, 3), (-1, ROWS), layer=True) | {"scratch_rows": tensor([1, 2])}
    call["records"] = replace(records_for(call["state"], "gdn"), rows=tensor([1, 2]))
    before = deepcopy(call)
    assert not verify("gdn", call | {"accepted": tensor([2, 2])}).any()
    commit(call, [2, 2], track_steps=tensor([0, 0]), track_slots=tensor([3, 4]))
    assert_same(call, before)
