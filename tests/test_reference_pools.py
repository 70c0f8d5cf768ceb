"""Packing, pools, padding and checkpoints in the reference.

Most tests count: with q = k = v = e0, no decay and no correction, each token adds 1 to S[0, 0] and outputs the sum.
Row r of a pool starts at 1000 * (r + 1), so every value shows which row it came from and how many tokens it saw.
"""

import math

import pytest
import torch
from random_calls import REFERENCES, random_call, run_reference

from pla.reference import Checkpoints, lightning_prefill

NAN = math.nan


def numbered_pool(rows, dtype=torch.float64):
    pool = torch.zeros(rows, 1, 16, 16, dtype=dtype)
    pool[:, 0, 0, 0] = 1000 * torch.arange(1, rows + 1)
    return pool


def counters(pool):
    return pool[:, 0, 0, 0].tolist()


def count(offsets, state, tokens=None, poisoned=(), **options):
    """Returns each token's output. Lists among the options become tensors."""
    x = torch.zeros(offsets[-1] if tokens is None else tokens, 1, 16, dtype=torch.float64)
    x[..., 0] = 1
    x[list(poisoned)] = NAN
    options = {name: torch.tensor(value) if isinstance(value, list) else value for name, value in options.items()}
    out = torch.full_like(x, NAN)
    returned = lightning_prefill(
        x, x, x, torch.zeros(1), state, cu_seqlens=torch.tensor(offsets), scale=1, out=out, **options
    )
    assert returned is out
    return out.sum((1, 2)).tolist()


def checkpoints(pool, positions, slots):
    return Checkpoints(pool, torch.tensor(positions), torch.tensor(slots))


def test_sequence_n_uses_row_n_by_default():
    pool = numbered_pool(3)
    assert count([0, 2, 3], pool) == [1001, 1002, 2001]
    assert counters(pool) == [1002, 2001, 3000]


def test_slots_choose_the_rows():
    pool = numbered_pool(3)
    assert count([0, 2, 3], pool, slots=[2, 0]) == [3001, 3002, 1001]
    assert counters(pool) == [1001, 2000, 3002]


@pytest.mark.parametrize("padding", [-1, -3, 3, 2**32])
def test_a_slot_outside_the_pool_is_padding(padding):
    pool = numbered_pool(3)
    assert count([0, 1, 3, 4], pool, slots=[1, padding, 0], poisoned=[1, 2]) == [2001, 0, 0, 1001]
    assert counters(pool) == [1001, 2001, 3000]


def test_slot_zero_is_padding_on_request():
    pool = numbered_pool(3)
    assert count([0, 1, 2, 3, 4], pool, slots=[1, 2, 0, 0], slot_zero_is_padding=True) == [2001, 3001, 0, 0]
    assert counters(pool) == [1000, 2001, 3001]


def test_without_a_pool_sequences_start_from_zero_and_negative_slots_still_pad():
    assert count([0, 2, 3, 4], None, slots=[7, -1, 0]) == [1, 2, 0, 1]


def test_a_fresh_sequence_ignores_what_its_row_holds():
    pool = numbered_pool(2)
    pool[0] = NAN
    assert count([0, 2, 3], pool, has_initial_state=[False, True]) == [1, 2, 2001]
    assert pool.sum((1, 2, 3)).tolist() == [2, 2001]


def test_an_empty_sequence_keeps_its_state():
    pool = numbered_pool(4)
    assert count([0, 0, 2, 2, 3], pool) == [2001, 2002, 4001]
    assert counters(pool) == [1000, 2002, 3000, 4001]


def test_an_empty_sequence_hands_on_its_starting_state():
    pool, final = numbered_pool(2), numbered_pool(2).fill_(NAN)
    assert count([0, 0, 0], pool, has_initial_state=[True, False], final_state=final) == []
    assert counters(final) == [1000, 0]


def test_a_call_may_have_no_sequences():
    pool = numbered_pool(1)
    assert count([0], pool, tokens=2) == [0, 0]
    assert counters(pool) == [1000]


def test_rows_outside_every_sequence_are_zero():
    assert count([1, 3], numbered_pool(1), tokens=5, poisoned=[0, 3, 4]) == [0, 1001, 1002, 0, 0]


def test_offsets_are_clamped_to_the_tokens():
    pool = numbered_pool(3)
    assert count([-4, 1, 9, 12], pool, tokens=3) == [1001, 2001, 2002]
    assert counters(pool) == [1001, 2002, 3000]


def test_final_state_receives_the_result_and_state_is_only_read():
    pool, final = numbered_pool(3), numbered_pool(3)
    count([0, 2, 3], pool, slots=[2, 0], final_state=final)
    assert (counters(pool), counters(final)) == ([1000, 2000, 3000], [1001, 2000, 3002])


def test_final_slots_fork_one_row_into_others():
    pool = numbered_pool(4)
    assert count([0, 1, 3], pool, slots=[0, 0], final_slots=[3, 1]) == [1001, 1001, 1002]
    assert counters(pool) == [1000, 1002, 3000, 1001]


def test_a_final_slot_outside_the_pool_only_skips_the_write():
    pool = numbered_pool(2)
    assert count([0, 1, 2], pool, final_slots=[-1, 2]) == [1001, 2001]
    assert counters(pool) == [1000, 2000]


def test_a_padded_sequence_writes_neither_a_final_state_nor_a_checkpoint():
    pool = numbered_pool(2)
    count([0, 64], pool, slots=[-1], final_slots=[0], checkpoints=checkpoints(pool, [[64]], [[1]]))
    assert counters(pool) == [1000, 2000]


def test_without_state_the_slots_index_final_state():
    final = numbered_pool(2)
    assert count([0, 2, 3], None, slots=[1, 2], final_state=final) == [1, 2, 0]
    assert counters(final) == [1000, 2]


def test_row_zero_is_reserved_in_the_state_pool_but_not_in_a_side_buffer():
    pool, side_final, side_saves = numbered_pool(2), numbered_pool(1), numbered_pool(1)
    options = {"slots": [1], "final_slots": [0], "slot_zero_is_padding": True}
    count([0, 65], pool, checkpoints=checkpoints(pool, [[64]], [[0]]), **options)
    count([0, 65], pool, checkpoints=checkpoints(side_saves, [[64]], [[0]]), final_state=side_final, **options)
    assert (counters(pool), counters(side_final), counters(side_saves)) == ([1000, 2000], [2065], [2064])


def test_checkpoints_count_from_the_start_of_their_sequence():
    pool, saves = numbered_pool(2), numbered_pool(5)
    wanted = checkpoints(saves, [[0, 0, 0, 0], [128, 64, 192, 64]], [[4, 4, 4, 4], [0, 1, 2, 3]])
    count([0, 5, 197], pool, checkpoints=wanted)
    assert counters(saves) == [2128, 2064, 2192, 2064, 5000]
    assert counters(pool) == [1005, 2192]


@pytest.mark.parametrize(("position", "slot"), [(0, 0), (-64, 0), (32, 0), (130, 0), (192, 0), (64, -1), (64, 1)])
def test_an_unusable_checkpoint_entry_writes_nothing(position, slot):
    pool, saves = numbered_pool(1), numbered_pool(1)
    count([0, 130], pool, checkpoints=checkpoints(saves, [[position]], [[slot]]))
    assert (counters(pool), counters(saves)) == ([1130], [1000])


def test_a_checkpoint_is_rounded_to_its_pool_without_disturbing_the_scan():
    pool, saves = numbered_pool(1), numbered_pool(1, torch.bfloat16)
    pool[0, 0, 0, 0] = 1001
    count([0, 130], pool, checkpoints=checkpoints(saves, [[128]], [[0]]))
    assert (counters(pool), counters(saves)) == ([1131], [1128])  # bf16 steps by 8 here


@pytest.mark.parametrize("rule", REFERENCES)
class TestEveryRule:
    @staticmethod
    def tokens(rule, call, span):
        names = ("q", "k", "v") if rule == "lightning" else ("q", "k", "v", "g", "beta")
        return call | {name: call[name][span] for name in names} | {"cu_seqlens": None}

    def test_a_checkpoint_is_the_final_state_of_the_shorter_call(self, rule):
        call = random_call(rule, [130])
        saves = torch.zeros_like(call["state"])
        run_reference(rule, call | {"checkpoints": checkpoints(saves, [[128]], [[0]])})
        torch.testing.assert_close(saves, run_reference(rule, self.tokens(rule, call, slice(128)))[1])

    def test_two_calls_on_one_pool_make_one_long_call(self, rule):
        call = random_call(rule, [100])
        whole = run_reference(rule, call)
        parts = [REFERENCES[rule](**self.tokens(rule, call, span)) for span in (slice(37), slice(37, 100))]
        torch.testing.assert_close((torch.cat(parts), call["state"]), whole)

    def test_a_sick_neighbour_changes_nothing(self, rule):
        call = random_call(rule, [5, 70, 9])
        healthy_out, healthy_state = run_reference(rule, call)
        call["k"][5:75] = NAN
        out, state = run_reference(rule, call)
        assert out[5:75].isnan().all()
        assert torch.equal(out[:5], healthy_out[:5])
        assert torch.equal(out[75:], healthy_out[75:])
        assert torch.equal(state[::2], healthy_state[::2])

    def test_a_v_last_pool_inside_larger_pages_is_updated_in_place(self, rule):
        call = random_call(rule, [3, 70])
        expected = run_reference(rule, call)
        pages = torch.full((2, 4 * 16 * 32 + 7), -7.0, dtype=torch.float64)
        pool = pages[:, 3:-4].unflatten(1, (4, 16, 32)).mT.copy_(call["state"])
        out = REFERENCES[rule](**call | {"state": pool})
        torch.testing.assert_close((out, pool), expected)
        assert pages[:, :3].eq(-7).all()
        assert pages[:, -4:].eq(-7).all()
