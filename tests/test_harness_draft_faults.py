"""Verify and commit with planted faults, and stand-ins for a GPU. The harness must say what is wrong."""

import copy
import dataclasses
import re
from contextlib import nullcontext

import pytest
import torch

import pla.reference
from pla.kernels import UnsupportedCallError
from validation.harness import gpu
from validation.harness.arguments import named_tensors, with_tensors
from validation.harness.definitions import Random
from validation.harness.procedures import perform
from validation.harness.targets import Target
from validation.harness.trial import Problem, Trial
from validation.registry import OPERATORS

CPU = torch.device("cpu")
BY_NAME = {operator.name: operator for operator in OPERATORS}
DRAFTS = [operator for operator in OPERATORS if operator.name.endswith(("_verify", "_drafts"))]


def find(name):
    kernel, _, case_name = name.partition(" ")
    (case,) = (case for case in BY_NAME[kernel].cases if case.name == case_name)
    return BY_NAME[kernel], case


def failures(name, fault=None, *edits, **changes):
    """`fault(right, **arguments)` runs in place of the reference, `right`, on narrow heads."""
    operator, case = find(name)
    case = dataclasses.replace(case, inputs=[recipe.but(*edits, dims=(16, 16), **changes) for recipe in case.inputs])

    def kernel(*tensors, **options):
        arguments = dict(zip(operator.positional, tensors, strict=True)) | options
        return fault(getattr(pla.reference, operator.name), **arguments)

    problems = [Problem(operator, case, index, CPU, None) for index in range(len(case.inputs))]
    trial = Trial(operator, case, Target("planted", kernel) if fault else Target("reference"), problems)
    perform(trial)
    assert trial.verdict.errors or trial.verdict.failures
    return "\n".join(trial.verdict.failures)


def ignoring(*names):
    return lambda right, **arguments: right(**{name: x for name, x in arguments.items() if name not in names})


def seeing(name, change):
    """The kernel sees another value of one tensor."""
    return lambda right, **arguments: right(**with_tensors(arguments, {name: change(named_tensors(arguments)[name])}))


def after(name, spoil):
    def fault(right, **arguments):
        returned = right(**arguments)
        spoil(named_tensors(arguments)[name])
        return returned

    return fault


def without_writing(name):
    return seeing(name, torch.clone)


def cut_to_32_bits(name):
    return seeing(name, torch.Tensor.int)


def final_write_to_the_starting_row(right, **arguments):
    return right(**arguments, update_state=True)


def unrounded_fold(right, state, **options):
    wide = state.float()
    out = right(state=wide, **options)
    state.copy_(wide)
    return out


def fold_skipped_when_empty(right, accepted, cu_seqlens, **options):
    return right(accepted=accepted * (cu_seqlens.diff() > 0), cu_seqlens=cu_seqlens, **options)


def new_keys_before_the_fold(right, records, **options):
    """As when one head of a group records its keys before another has read the old ones."""
    ahead = copy.deepcopy({"records": records} | options)
    right(**ahead)
    records.keys.copy_(ahead["records"].keys)
    return right(records=records, **options)


def tracked_after_the_last_entry(right, state, slots, track_slots, **options):
    right(state=state, slots=slots, track_slots=track_slots, **options)
    state[:, track_slots] = state[:, slots]


def into_step_3(x):
    x.as_strided([1], [1], x.storage_offset() + 3 * x.stride(1)).zero_()


def through_bf16(x):
    x.copy_(x.bfloat16())


FAULTS = [
    ("gdn_verify forms/table", ignoring("accepted"), "out: request 0, token"),
    ("gdn_verify forms/table", final_write_to_the_starting_row, "state: request 1, head ., in row 2 of state"),
    ("gdn_verify edges/accepted-table", seeing("accepted", lambda x: (x - 1) % 4 + 1), "out: request"),
    ("kda_verify forms/snapshots-tree", ignoring("parents"), "in row ., step . of snapshots"),
    ("kda_verify forms/snapshots-tree", final_write_to_the_starting_row, r"stray write: state\["),
    ("kda_verify forms/snapshots-tree", after("snapshots", lambda x: x[1, 2].zero_()), r"write: snapshots\[1, 2"),
    ("gdn_verify forms/snapshots-and-update-state", ignoring("scratch_rows"), "of snapshots"),
    ("gdn_verify edges/bad-parents", seeing("parents", lambda x: x.clamp(min=0)), "out: request [12], token 2"),
    ("lightning_verify forms/replay", after("records.values", lambda x: x[2, 1, 2].zero_()), r"values\[2, 1, 2, 0\]"),
    ("gdn_verify forms/replay", after("records.keys", lambda x: through_bf16(x[3])), "row 3, step . of records.keys"),
    ("kda_verify forms/replay", after("records.decays", lambda x: x[3].log_()), "of records.decays"),
    ("kda_verify records/bf16-inputs", without_writing("records.betas"), "of records.betas"),
    ("gdn_verify forms/folded", without_writing("state"), "state: request"),
    ("gdn_verify shared-keys/window-11", new_keys_before_the_fold, "state: request 0"),
    ("kda_verify shared-keys/replay-and-folded", without_writing("records.keys"), "of records.keys"),
    ("gdn_verify forms/folded-tree-conv", ignoring("norm"), "out: request"),
    ("gdn_verify edges/short-path", ignoring("path"), "state: request"),
    ("gdn_verify pools/folded-v-last-bf16", unrounded_fold, "records: request"),
    ("gdn_verify lengths/folded", fold_skipped_when_empty, "call 1: state: request 0"),
    ("gdn_verify lengths/replay", after("out", lambda x: x[6:8].fill_(1)), "out: row 6, head 0 is padding or in no"),
    ("gdn_verify padding/table", after("out", lambda x: x[4].fill_(torch.nan)), "out: row 4, head 0 is padding"),
    ("gdn_verify padding/slot-zero", ignoring("slot_zero_is_padding"), r"stray write: state\[0"),
    ("gdn_verify edges/rows-outside-their-buffers", seeing("scratch_rows", lambda x: x.clamp(0, 3)), "stray write"),
    ("gdn_verify edges/past-32-bits", cut_to_32_bits("slots"), r"stray write: state\[1"),
    ("gdn_verify edges/past-32-bits", cut_to_32_bits("accepted"), "call 1: state: request 2"),
    ("gdn_verify conv/sliding-folded", without_writing("conv.state"), r"conv.state\[.*expected exactly"),
    ("gdn_verify conv/sliding-folded", without_writing("conv_windows"), r"conv_windows\[3, 0, 0, 0\] is"),
    ("kda_verify conv/split", without_writing("split_conv.windows_k"), r"^split_conv.windows_k\[2, 0, 0, 0\] is"),
    ("kda_verify conv/split", after("split_conv.state_v", lambda x: x[3].zero_()), "stray write: split_conv.state_v"),
    ("gdn_verify windows/3-of-8-steps", after("conv_windows", into_step_3), "into a gap"),
    ("gdn_verify hand-over/k128-v128", seeing("state", lambda x: x.mT), "after accepting . and a plain step"),
    ("gdn_verify drift/draft-then-plain-step", without_writing("records.keys"), "state: request 0, head"),
    ("gdn_verify drift/6-steps-folded-tree", ignoring("path"), "state: row ., head ., against plain"),
    ("gdn_verify drift/6-steps-replay", after("out", lambda x: x.mul_(1.02)), "out: step ., head ., against plain"),
    ("kda_verify drift/6-steps-replay-tree", without_writing("conv_windows"), r"conv.state\[.*expected exactly"),
    ("commit_drafts forms/updates", seeing("accepted", lambda x: x + 1), "state: request 1, layer 0, head 0.*NaN"),
    ("commit_drafts shared-keys/updates-and-inputs", seeing("records.keys", lambda x: x[:, :, :1]), "head [345]"),
    ("commit_drafts forms/36-layers", after("state", lambda x: through_bf16(x[35, 1])), "request 1, layer 35, head 0"),
    ("commit_drafts forms/tracked-tree-conv", ignoring("path"), "state: request"),
    ("commit_drafts forms/tracked-tree-conv", tracked_after_the_last_entry, "in row [04] of state"),
    ("commit_drafts forms/tracked-tree-conv", ignoring("scratch_rows"), r"conv_state\[0, 6, 0, 0\] is"),
    ("commit_drafts forms/window-steps", ignoring("window_steps"), r"conv_state\["),
    ("commit_drafts forms/only-windows", without_writing("conv_state"), r"conv_state\["),
    ("commit_drafts edges/tracking", seeing("track_slots", lambda x: x.clamp(0, 6)), r"call 2: stray write: state"),
    ("commit_drafts edges/past-32-bits", cut_to_32_bits("path"), "call 3: state: request"),
    ("commit_drafts records/0-to-32-updates", seeing("accepted", lambda x: x.clamp(max=16)), "state: request"),
]


@pytest.mark.parametrize(("name", "fault", "pattern"), FAULTS, ids=[name for name, *_ in FAULTS])
def test_fault_is_caught(name, fault, pattern):
    assert re.search(pattern, found := failures(name, fault)), found


def test_a_folded_state_may_round_either_way_at_a_tie():
    def at_ties(arguments, random):
        records = arguments["records"]
        arguments["state"].fill_(1.0)
        records.decays.fill_(1.0)
        records.keys[:, :, 0], records.values[:, :, 0] = 1.0, 2**-8 + 2**-22

    def other_side(right, records, **options):
        records.values[1:, :, 0] -= 2**-21
        return right(records=records, **options)

    assert failures("gdn_verify pools/folded-v-last-bf16", other_side, at_ties, accepted=(1, 1, 1)) == ""


@pytest.fixture
def replays(monkeypatch):
    """A stand-in for graphs, which like a real one runs nothing at capture. Lists the replays."""
    made = []
    monkeypatch.setattr(gpu, "capture", lambda function: (lambda: made.append(function()), None))
    monkeypatch.setattr(gpu, "delayed_side_stream", nullcontext)
    return made


@pytest.mark.parametrize("form", ["replay", "folded-tree"])
def test_one_graph_serves_every_step_but_the_first(replays, form):
    assert failures(f"gdn_verify drift/4000-steps-{form}", steps=5) == ""
    assert len(replays) == 4


def test_a_bias_too_small_for_one_step_shows_as_drift():
    slightly_fast = after("records.decays", lambda x: x.mul_(1 - 1e-6))
    assert failures("lightning_verify drift/4000-steps-folded", slightly_fast, steps=1) == ""
    assert "state: row" in failures("lightning_verify drift/4000-steps-folded", slightly_fast, steps=20)


def test_a_timeline_accepts_every_count_and_paths_that_skip():
    (recipe,) = find("gdn_verify drift/4000-steps-folded-tree")[1].inputs
    assert recipe.steps == 4000
    arguments = recipe.but(steps=40, dims=(16, 16))(Random("timeline", CPU))
    assert set(arguments["accepted"].tolist()) == {1, 2, 3, 4}
    assert [0, 3, -1, -1] in arguments["path"].tolist()


@pytest.mark.parametrize("kernel", ["gdn_verify", "commit_drafts"])
def test_one_bit_that_depends_on_the_batch_is_caught(kernel):
    def fault(right, state, slots, **options):
        returned = right(state=state, slots=slots, **options)
        if slots.tolist() == [3]:
            state.view(torch.int32)[..., 3, 1, 2, 4] ^= 1
        return returned

    assert re.match(
        r"in batches of 1: unstable bits: state\[.*3, 1, 2, 4\]", failures(f"{kernel} batch/1-against-3", fault)
    )


@pytest.mark.parametrize("early", [None, "accepted", "records.values"])
def test_a_load_before_the_wait_is_caught(replays, monkeypatch, early):
    monkeypatch.setattr("validation.decode.invariance.REPLAYS", 1)
    earlier = {}

    def fault(right, pdl, **arguments):
        if early:
            operand = named_tensors(arguments)[early]
            stale, earlier[operand.data_ptr()] = earlier.get(operand.data_ptr()), operand.clone()
            if pdl and stale is not None:
                operand.copy_(stale)
        return right(**arguments)

    found = failures("gdn_verify pdl/batch-2-folded-tree-conv", fault, heads=(1, 1))
    assert found.startswith("eager, with pdl=True: ") if early else found == ""


@pytest.mark.parametrize(
    "name",
    [f"{x.name} {case.name}" for x in DRAFTS for case in x.cases if case.procedure == "graph"],
)
def test_the_calls_of_a_graph_case_fit_one_stage(monkeypatch, name):
    monkeypatch.setattr(gpu, "capture", lambda function: (function, function()))
    buffers = {}

    def into_one_buffer(right, **arguments):
        out = right(**arguments)
        return None if out is None else buffers.setdefault(out.shape, out).copy_(out)

    assert failures(name, into_one_buffer) == ""


def test_limit_cases_reach_past_32_bits_and_past_a_grid():
    (table,) = find("gdn_verify limits/slot-4096")[1].inputs
    assert table.table[0][0] * table.heads[1] * 128 * 128 >= 2**31
    (verify,), (commit,) = (
        find(x)[1].inputs for x in ("gdn_verify limits/1024-requests", "commit_drafts limits/36-layers-of-57")
    )
    assert min(len(verify.lengths) * verify.heads[1], len(commit.lengths) * commit.layers * commit.heads[1]) > 65_535


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("gdn_verify views/awkward-qkv-and-pools", True),
        ("kda_verify shapes/k96-v192", True),
        ("kda_verify forms/folded-tree-conv", False),
        ("gdn_verify views/spaced", False),
        ("commit_drafts views/misaligned-pool", True),
        ("commit_drafts views/spaced", False),
        ("commit_drafts forms/only-windows", False),
    ],
)
def test_what_cuda_may_decline(name, allowed):
    operator, case = find(name)
    arguments, refusal = case.inputs[0](Random(name, CPU)), UnsupportedCallError("no")
    assert Target("cuda").may_decline(operator, arguments, refusal) == allowed
    assert not Target("triton").may_decline(operator, arguments, refusal)
