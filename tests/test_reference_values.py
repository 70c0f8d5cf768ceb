"""The rules, the gates and the norm's epsilon, against values worked out by hand. Each runs in both forms."""

import math
from contextlib import nullcontext

import pytest
import torch

from pla.reference import Gate, gdn_prefill, kda_prefill, lightning_prefill, token_by_token

LN2, LN3 = math.log(2), math.log(3)


@pytest.fixture(autouse=True, params=[nullcontext, token_by_token], ids=["chunked", "recurrence"])
def _form(request):
    with request.param():
        yield


def f64(values):
    return torch.tensor(values, dtype=torch.float64)


def vectors(*rows):
    """`[T, 1, 16]` from the leading entries of each token's vector."""
    return f64([[[*row, *[0] * (16 - len(row))]] for row in rows])


def per_token(*values):
    return f64(values)[:, None]


def zero_state(heads=1):
    return torch.zeros(1, heads, 16, 16, dtype=torch.float64)


def assert_exact(actual, expected):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=1e-12, atol=1e-14)


def test_gdn_decays_then_corrects_then_reads():
    # S[0] is (2, 0) after token 0, and (1, 0) once halved. It answers 0.6 to the key (0.6, 0.8), so
    # u = 0.5 * (2.6 - 0.6) = 1 and S[0] = (1.6, 0.8).
    state = zero_state()
    q, k, v = vectors([1], [1, 2]), vectors([1], [0.6, 0.8]), vectors([2], [2.6])
    out = gdn_prefill(q, k, v, per_token(0, -LN2), per_token(1, 0.5), state, scale=1)
    assert_exact(out, vectors([2], [3.2]))
    assert_exact(state[0, 0, 0], vectors([1.6, 0.8])[0, 0])


def test_kda_decays_each_key_channel_on_its_own():
    # S[0] = (8, 9) decays to (4, 3), which answers 4.8 to the key (0.6, 0.8). u = 9.8 - 4.8 = 5, so S[0] = (7, 7).
    state = zero_state()
    state[0, 0, 0, :2] = f64([8, 9])
    out = kda_prefill(
        vectors([1, 10]), vectors([0.6, 0.8]), vectors([9.8]), vectors([-LN2, -LN3]), per_token(1), state, scale=1
    )
    assert_exact(state[0, 0, 0, :2], [7, 7])
    assert_exact(out, vectors([77]))


def test_lightning_adds_values_without_correction():
    key = vectors([1], [1], [1])
    out = lightning_prefill(key, key, vectors([4], [4], [4]), f64([-LN2]), None, scale=1)
    assert_exact(out, vectors([4], [6], [7]))


def test_the_state_is_value_by_key():
    state = zero_state()
    gdn_prefill(vectors([1]), vectors([0, 0, 1]), vectors([0, 5]), per_token(0), per_token(1), state)
    assert state.nonzero().tolist() == [[0, 0, 1, 2]]


def test_the_default_scale_is_the_inverse_root_of_the_key_size():
    v = torch.ones(1, 1, 64, dtype=torch.float64)
    assert_exact(gdn_prefill(vectors([1]), vectors([1]), v, per_token(0), per_token(1), None), v / 4)


def test_neighbouring_value_heads_share_a_query_and_key_head():
    q, k = torch.cat([vectors([2]), vectors([3])], dim=1), torch.cat([vectors([1]), vectors([5])], dim=1)
    out = lightning_prefill(q, k, vectors([1]).repeat(1, 6, 1), f64([0] * 6), None, scale=1)
    assert_exact(out[0, :, 0], [2, 2, 2, 15, 15, 15])


def test_minus_infinity_clears_the_state():
    state = zero_state() + 1e30
    out = gdn_prefill(
        vectors([1, 1], [1, 1]), vectors([1], [0, 1]), vectors([3], [4]),
        per_token(-math.inf, 0), per_token(1, 1), state, scale=1,
    )  # fmt: skip
    assert_exact(out, vectors([3], [7]))
    assert state.count_nonzero() == 2


def test_beta_two_reflects():
    state = zero_state()
    state[0, 0, 0, 0] = 5
    gdn_prefill(vectors([1]), vectors([1]), vectors([0]), per_token(0), per_token(2), state)
    assert_exact(state[0, 0, 0, 0], -5)


@pytest.mark.parametrize(
    ("x", "rate", "options", "decay"),
    [
        (0, 1, {}, 1 / 2),  # exp(-softplus(x)) = 1 / (1 + e^x)
        (LN3, 2, {}, 1 / 16),
        (LN3, 1, {"softplus_beta": 2.0}, 10**-0.5),
        (LN3, 1, {"softplus_threshold": 1.0}, 1 / 3),  # above the threshold softplus is the identity
        (LN2, 1, {"softplus_threshold": 1.0}, 1 / 3),
        (LN2, 1, {"softplus_threshold": 1.0, "softplus_beta": 2.0}, 1 / 2),  # the threshold is on beta * x
        (1000, 1e-3, {}, math.exp(-1)),
        (0, 7, {"lower_bound": -5.0}, math.exp(-2.5)),  # a clamp would give 2 ** -7 or e ** -5
        (LN3, 2, {"lower_bound": -5.0}, math.exp(-4.5)),  # sigmoid(ln 9) = 0.9
    ],
)
@pytest.mark.parametrize(("operator", "channels"), [(gdn_prefill, ()), (kda_prefill, (16,))], ids=["gdn", "kda"])
def test_the_decay_gate(operator, channels, x, rate, options, decay):
    state, bias = zero_state() + 1, torch.full((1, *channels), 0.25, dtype=torch.float64)
    nothing, gate = vectors([0]), Gate(f64([math.log(rate)]), bias, **options)
    operator(nothing, nothing, nothing, x - bias[None], per_token(0), state, gate=gate)
    assert_exact(state, zero_state() + decay)


@pytest.mark.parametrize(("beta_scale", "beta"), [(1.0, 0.75), (2.0, 1.5)])
def test_the_beta_gate(beta_scale, beta):
    one, gate = vectors([1]), Gate(f64([0]), f64([0]), beta_scale=beta_scale)
    assert_exact(gdn_prefill(one, one, one, per_token(0), per_token(LN3), None, gate=gate, scale=1), one * beta)


def test_an_activated_beta_is_not_rounded_to_its_input_type():
    one, zero, state = vectors([1]).bfloat16(), torch.zeros(1, dtype=torch.bfloat16), zero_state().float()
    gdn_prefill(one, one, one, zero[None], zero[None] + 0.5, state, gate=Gate(zero, zero))
    assert state[0, 0, 0, 0].item() == pytest.approx(0.622459, abs=1e-6)  # 0.621094 in bf16


def test_the_state_is_rounded_only_when_it_is_stored():
    # In bf16, 256 + 1 is 256.
    ones, state = vectors(*[[1]] * 200).bfloat16(), zero_state().bfloat16()
    state[0, 0, 0, 0] = 256
    lightning_prefill(ones, ones, ones, f64([0]), state)
    assert state[0, 0, 0, 0] == 456


@pytest.mark.parametrize(
    ("entry", "normalized"),
    [(1e-4, 1e-4 / math.sqrt(1.16e-6)), (0.0, 0.0), (3.0, 3 / math.sqrt(144.000001))],
    ids=["tiny", "zero", "ordinary"],
)
def test_epsilon_is_added_to_the_sum_of_squares(entry, normalized):
    x, state = vectors([entry] * 16), zero_state()
    out = gdn_prefill(x, x, vectors([1]), per_token(0), per_token(1), state, normalize_qk=True, scale=1)
    assert_exact(state[0, 0, 0], [normalized] * 16)
    assert_exact(out, vectors([16 * normalized**2]))
