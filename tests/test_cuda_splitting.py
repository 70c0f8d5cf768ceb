"""What the harness cannot see of a cuda split. A rejected warm-up, for one, is slow but gives the right result."""

import statistics

import pytest
import torch

import pla.kernels
from pla.cli import graphs
from pla.kernels.cuda.prefill_launch import WORKSPACE_BYTES, _team
from validation.bench.prefill_problem import make_inputs
from validation.bench.shapes import Batch, Heads
from validation.harness import gpu
from validation.harness.watch import poisoned_allocations


@pytest.mark.parametrize(
    ("heads", "value_heads", "multiprocessors", "team"),
    [(2, 8, 132, 2), (12, 12, 132, 2), (1, 6, 132, 2), (16, 48, 132, 3), (16, 48, 16, 2), (3, 3, 132, 1)],
)
def test_a_team_divides_the_heads_and_the_multiprocessors(heads, value_heads, multiprocessors, team):
    assert _team(heads, value_heads, multiprocessors) == team


def inputs(rule, batch):
    return make_inputs(Heads(8, 8), Batch.parse(batch), torch.device("cuda"), rule, None)


def prefill(x, state, **options):
    with pla.kernels.use_backend("cuda"):
        return getattr(pla.kernels, f"{x.rule}_prefill")(
            x.q, x.k, x.v, x.g, x.beta, state, cu_seqlens=x.cu_seqlens, gate=x.gate, normalize_qk=True, **options
        )


@pytest.mark.hopper
@pytest.mark.parametrize("batch", ["1x32768", "1x32768+1x64"], ids=["even", "full-plan"])
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_no_earlier_call_makes_a_warm_up_look_wrong(rule, batch):
    x = inputs(rule, batch)

    def time_us(**options):
        def call():
            x.v.neg_()  # so that what the last replay left in the scratch disagrees
            prefill(x, x.state, **options)

        call()
        return statistics.median(graphs.replay_times_us(graphs.capture(call)[0], 9))

    # One rejected head would take longer than all of them with no split.
    assert time_us() < 0.75 * time_us(batch_invariant=True)


@pytest.mark.hopper
def test_a_final_state_may_be_another_slice_of_the_same_pool():
    x = inputs("gdn", "1x8192")
    # It outlasts the warm-ups, so it is read again once the final state has been written.
    huge = 1e20 * x.state
    apart = torch.empty_like(huge)
    expected = prefill(x, huge, final_state=apart)

    pool = torch.cat([torch.zeros_like(huge), huge, torch.zeros_like(huge)])
    second, first = (torch.tensor([row], device="cuda") for row in (1, 0))
    assert torch.equal(prefill(x, pool[:2], slots=second, final_state=pool[1:], final_slots=first), expected)
    assert torch.equal(pool[1:2], apart)


@pytest.mark.hopper
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_bare_scratch_serves_a_side_stream_and_a_graph_and_is_returned(rule):
    x = inputs(rule, "1x8192")

    def call():
        return prefill(x, x.state, final_state=torch.empty_like(x.state))

    with poisoned_allocations():  # which is all that the harness sees
        expected = call()
    in_use = torch.cuda.memory_allocated()
    call()
    assert torch.cuda.memory_allocated() == in_use
    with gpu.delayed_side_stream():
        assert all(torch.equal(out, expected) for out in [call() for _ in range(4)])

    replay, replayed = graphs.capture(call, calls=2)
    bystander = torch.ones(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
    replay()
    assert torch.equal(replayed, expected)
    assert bystander.eq(1).all()
