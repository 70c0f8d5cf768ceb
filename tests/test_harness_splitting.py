"""Kernels that split a sequence wrongly, or whose bits depend on the batch. The harness must say so."""

import dataclasses

import pytest
import torch
from test_harness_faults import CASES, assert_caught, run

from pla.reference import gdn_prefill
from validation.harness.targets import Target


def warmed_up(q, k, v, g, beta, state, *, out, **options):
    """Recomputes the output from token 517 on from zero and 384 earlier tokens, which then weigh under 2 ** -24."""
    gdn_prefill(q, k, v, g, beta, state, out=out, **options)
    out[517:] = gdn_prefill(*(x[133:] for x in (q, k, v, g, beta)), None)[384:]
    return out


def test_a_warm_up_that_drops_a_huge_state_shows_only_chunk_by_chunk(monkeypatch):
    name = "split/short-memory-huge-state"
    assert_caught(name, warmed_up, r"out: sequence 1, head 0, tokens \d+ to \d+: RMS error")
    monkeypatch.setitem(CASES, name, dataclasses.replace(CASES[name], by_chunk=False))
    assert run(name, Target("planted", warmed_up)).status == "passed"


def flag_ignored(*tensors, batch_invariant, **options):
    return gdn_prefill(*tensors, **options)


def last_bit_depends_on(condition):
    """Of the first state entry of a sequence of 17 tokens."""

    def kernel(q, k, v, g, beta, state, **options):
        out = gdn_prefill(q, k, v, g, beta, state, **options)
        lengths = options["cu_seqlens"].diff().tolist()
        if 17 in lengths and condition(lengths):
            state.view(torch.int32)[options["slots"][lengths.index(17)], 0, 0, 0] ^= 1
        return out

    return kernel


def checkpoint_off_by_a_bit(*tensors, checkpoints, **options):
    out = gdn_prefill(*tensors, checkpoints=checkpoints, **options)
    checkpoints.pool.view(torch.int32)[0, 0, 0, 0] ^= 1
    return out


@pytest.mark.parametrize(
    ("kernel", "pattern"),
    [
        (flag_ignored, "^in three calls: .* differs from one call"),
        (last_bit_depends_on(lambda lengths: len(lengths) == 1), r"^alone: state\[1, 0, 0, 0\]"),
        (last_bit_depends_on(lambda lengths: lengths[-1] != 17), r"^in reverse order: state\[1, 0, 0, 0\]"),
        (checkpoint_off_by_a_bit, r"^in three calls: sequence 2 after 192 tokens: state\[0, 0, 0\]"),
    ],
    ids=["split into calls", "neighbours", "position", "checkpoint"],
)
def test_bits_that_depend_on_the_batch_are_caught(kernel, pattern):
    assert_caught("invariant/ragged", kernel, pattern)


def test_a_function_without_the_flag_declines():
    def kernel(q, k, v, g, beta, state, *, cu_seqlens, slots, checkpoints, out):
        raise AssertionError("not to be called")

    assert run("invariant/wide-range", Target("older", kernel)).status == "declined"
