import math

import pytest
import torch

from validation import metrics
from validation.metrics import errors_beyond_rounding, first_bad_token, output_errors, prefill_errors, state_errors

OFFSETS = [0, 1, 1, 40, 100]


@pytest.fixture
def truth():
    generator = torch.Generator().manual_seed(0)
    shapes = ((103, 4, 16), (4, 4, 16, 32), (103, 2, 32))
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


def rms(x):
    return float(x.square().mean().sqrt())


def test_errors_match_the_definition_head_by_head(truth, monkeypatch):
    monkeypatch.setattr(metrics, "BLOCK_ELEMENTS", 3 * 4 * 16 * 32)
    out, final, q = truth
    out[:, 1] *= 1e-3  # the typical size is the divisor here, and the output's own RMS elsewhere
    errors = prefill_errors(out.bfloat16(), final.bfloat16(), out, final, q, OFFSETS, -0.05)
    for n in (0, 2, 3):
        rows = slice(OFFSETS[n], OFFSETS[n + 1])
        for head in range(4):
            wanted, state = out[rows, head], final[n, head]
            typical = 0.05 * rms(q[rows, head // 2].norm(dim=-1)) * rms(state)
            assert (typical > rms(wanted)) == (head == 1)
            assert errors.out.rms[n, head] == pytest.approx(rms(wanted.bfloat16() - wanted) / max(rms(wanted), typical))
            assert errors.state.rms[n, head] == pytest.approx(rms(state.bfloat16() - state) / rms(state))
    assert errors.out.rms[1].tolist() == [0, 0, 0, 0]
    assert errors.passes()
    assert not errors.passes(0.001)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("spoiled", [(0,), (1,), (2,), (3,), (0, 2), (1, 3)])
def test_nothing_that_is_not_finite_passes(truth, spoiled, value):
    out, final, q = truth
    tensors = [out.clone(), final.clone(), out, final]
    for index in spoiled:
        tensors[index][2, 3, 5] = value
    errors = prefill_errors(*tensors, q, OFFSETS, 0.1)
    assert not errors.passes(1e9)
    assert max(errors.out.worst, errors.state.worst) == math.inf


def test_one_wrong_element_fails_although_the_rms_is_small():
    expected = torch.ones(1, 1, 128, 128)
    actual = expected.clone()
    actual[0, 0, 3, 4] = 1.04
    assert state_errors(actual, expected).passes()
    actual[0, 0, 3, 4] = 1.06
    errors = state_errors(actual, expected)
    assert errors.worst < 0.001
    assert not errors.passes()


def test_a_large_head_does_not_hide_a_small_one(truth):
    out, final, q = truth
    out[40:, 2] *= 1e-9
    final[3, 2] *= 1e-9
    actual = out.clone()
    actual[40:, 2] *= 1.01
    assert output_errors(actual, out, final, q, OFFSETS, 0.01).failing(0.005).nonzero().tolist() == [[3, 2]]


def test_a_result_that_is_zero_must_be_exactly_zero():
    zero = torch.zeros(1, 1, 16, 16)
    assert state_errors(zero, zero).worst == 0
    assert not state_errors(zero + 1e-30, zero).passes()


def test_first_bad_token_skips_rows_within_the_limit():
    expected = torch.ones(10, 16)
    actual = expected * 1.004
    actual[6:] = 1.02
    assert first_bad_token(actual, expected, 1.0, 1.0, 0.005) == 6
    actual[3, 0] = math.nan
    assert first_bad_token(actual, expected, 1.0, 1.0, 0.005) == 3


def test_mismatched_shapes_are_refused_and_never_broadcast(truth):
    out, final, q = truth
    with pytest.raises(ValueError, match="state: expected shape"):
        prefill_errors(out, final[:1], out, final, q, OFFSETS, 0.1)
    with pytest.raises(ValueError, match="offsets: expected 5"):
        prefill_errors(out, final, out, final, q, OFFSETS[:2], 0.1)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_only_the_nearest_number_is_within_rounding(dtype):
    # From fp16's subnormals up, and at the powers of two, where the spacing changes.
    powers = 2.0 ** torch.arange(-24, 15, dtype=torch.float64)
    exact = torch.outer(powers, torch.tensor([1.0, -1.0001, 1.3, -1.7, 1.9999], dtype=torch.float64))[..., None]
    nearest = exact.to(dtype)
    assert errors_beyond_rounding(nearest, exact).worst == 0
    for direction in (-math.inf, math.inf):
        neighbour = nearest.nextafter(torch.full_like(nearest, direction))
        off_a_power = errors_beyond_rounding(neighbour, exact).rms[:, 2:4]
        assert (off_a_power > 0).all()


def test_beyond_rounding_nan_never_passes_and_the_floor_is_the_least_divisor():
    exact = torch.full((1, 1, 4), 1e-3, dtype=torch.float64)
    assert errors_beyond_rounding(torch.full((1, 1, 4), math.nan), exact, floor=1.0).worst == math.inf
    assert errors_beyond_rounding(2 * exact, exact).worst == pytest.approx(1.0)
    assert errors_beyond_rounding(2 * exact, exact, floor=1.0).worst == pytest.approx(1e-3)
