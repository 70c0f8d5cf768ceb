"""The chunked form equals the token recurrence."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from random_calls import REFERENCES, random_call, run_reference

from pla.reference import chunked, token_by_token

LENGTHS = st.one_of(st.integers(0, 200), st.sampled_from([1, 63, 64, 65, 128, 129]))
DIMS = st.sampled_from([16, 32, 48])


def sometimes(tensor, value, seed):
    chosen = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(seed)) < 0.2
    return tensor.masked_fill(chosen, value)


DECAYS = {
    "mild": lambda g, _: g,
    "none": lambda g, _: g * 0,
    "steep": lambda g, _: g * 0 - 100,
    "flat beside steep": lambda g, seed: sometimes(g * 0, -20, seed),
    "some -inf": lambda g, seed: sometimes(g, -math.inf, seed),
}


def assert_forms_agree(rule, call):
    by_chunks = run_reference(rule, call)
    with token_by_token():
        by_tokens = run_reference(rule, call)
    torch.testing.assert_close(by_chunks, by_tokens, rtol=0, atol=1e-10)


@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("rule", REFERENCES)
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(LENGTHS, min_size=1, max_size=3),
    heads=st.integers(1, 3),
    group=st.integers(1, 3),
    key_dim=DIMS,
    value_dim=DIMS,
    seed=st.integers(0, 2**31),
)
def test_the_forms_agree(rule, decay, lengths, heads, group, key_dim, value_dim, seed):
    call = random_call(
        rule, lengths, heads=heads, value_heads=heads * group, key_dim=key_dim, value_dim=value_dim, seed=seed
    )
    assert_forms_agree(rule, call | {"g": DECAYS[decay](call["g"], seed)})


@pytest.mark.parametrize("beta", [1.0, 1.99])
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_the_forms_agree_on_one_repeated_key_without_decay(rule, beta):
    call = random_call(rule, [300])
    call["k"][:] = call["k"][0].clone()
    call["g"].zero_()
    call["beta"].fill_(beta)
    assert_forms_agree(rule, call)


@pytest.mark.parametrize("rule", REFERENCES)
def test_the_forms_agree_at_the_largest_head_size(rule):
    assert_forms_agree(rule, random_call(rule, [70], heads=1, value_heads=1, key_dim=256, value_dim=256))


def test_token_by_token_switches_the_form_only_within_its_block():
    """Otherwise the tests above could be comparing a form with itself."""
    call = random_call("gdn", [3])
    with mock.patch.object(chunked, "_step", wraps=chunked._step) as chunk_step:
        with token_by_token():
            run_reference("gdn", call)
        assert chunk_step.call_count == 0
        run_reference("gdn", call)
        assert chunk_step.call_count == 1
