"""MLA decode and the reduction with planted faults. The harness must say what is wrong."""

import math
from dataclasses import replace

import pytest
import torch
from test_harness_decode_faults import after, assert_caught, before, run

from pla.kernels import dispatch
from validation.harness.targets import Target


def seeing(name, change):
    return before(lambda **arguments: {name: change(arguments[name])})


def with_cache(**changes):
    return seeing("cache", lambda cache: replace(cache, **{x: f(getattr(cache, x)) for x, f in changes.items()}))


def without_causality(right, q, q_rotary, lengths, page_table, window, **others):
    lengths, page_table = (x.repeat_interleave(window, 0) for x in (lengths, page_table))
    return right(q, q_rotary, lengths=lengths, page_table=page_table, **others)


def by_batch_size(right, **arguments):
    return right(**arguments | {"scale": arguments["scale"] * (1 + 1e-5 * len(arguments["q"]))})


def multiplied_by_zero(right, partials, maxima, sums, out):
    weights = (maxima.nan_to_num(-math.inf) - maxima.nan_to_num(-math.inf).amax(0)).exp()
    return out.copy_((weights[..., None] * partials).sum(0) / (weights * sums).sum(0)[..., None])


def without_the_maximum(right, partials, maxima, sums, out):
    return out.copy_((maxima.exp()[..., None] * partials).sum(0) / (maxima.exp() * sums).sum(0)[..., None])


RMS, NOT_ZERO = "RMS error", "NaN, infinite, or not zero"
FAULTS = [
    ("mla_decode lengths/ragged", seeing("lengths", lambda x: x + 1), NOT_ZERO),
    ("mla_decode lengths/ragged", seeing("lengths", lambda x: x.clamp(max=256)), f"request 9: {RMS}"),
    ("mla_decode lengths/empty", after(lambda out, **_: out[2].fill_(1e-9)), f"request 2: {NOT_ZERO}"),
    ("mla_decode lengths/past-32-bits", seeing("lengths", lambda x: x.int()), "out: row [02]"),
    ("mla_decode golden/ordinary", seeing("q_rotary", torch.zeros_like), RMS),
    ("mla_decode golden/ordinary", seeing("scale", lambda x: 1.01 * x), RMS),
    ("mla_decode options/negative-scale", seeing("scale", abs), RMS),
    ("mla_decode drafts/uniform", without_causality, RMS),
    ("mla_decode drafts/rows-past-the-end", after(lambda out, **_: out[4].fill_(math.nan)), "row 4.*of no request"),
    ("mla_decode pages/outside-the-cache", seeing("page_table", lambda x: x.clamp(1, 7)), "out: row"),
    ("mla_decode pages/past-32-bits", seeing("page_table", lambda x: x.int()), "out: row [02]"),
    ("mla_decode lengths/ragged-fp8", with_cache(scales=lambda x: x[:, :1].expand_as(x)), RMS),
    ("mla_decode golden/fp8-drafts", with_cache(content=lambda x: x.float().abs().to(x.dtype)), RMS),
    ("mla_decode shapes/1-heads", after(lambda cache, **_: cache.rotary[0, 0].zero_()), "stray write: cache.rotary"),
    ("mla_decode batch/fixed-partitions", by_batch_size, "each request alone: unstable bits"),
    ("mla_splitk_reduce options/base-2", before(lambda **_: {"base2": False}), RMS),
    ("mla_splitk_reduce options/normalized", before(lambda **_: {"normalized": False}), RMS),
    ("mla_splitk_reduce partitions/9", seeing("partials", lambda x: x.half()), RMS),
    ("mla_splitk_reduce empty/by-sum", multiplied_by_zero, NOT_ZERO),
    ("mla_splitk_reduce range/maxima-1e4", without_the_maximum, NOT_ZERO),
    ("mla_splitk_reduce ragged/every-count", seeing("cu_seqlens", lambda x: x + 1), "out: row"),
]


@pytest.mark.parametrize(("name", "fault", "pattern"), FAULTS, ids=[name for name, *_ in FAULTS])
def test_a_fault_is_caught(name, fault, pattern):
    assert_caught(name, fault, pattern)


def test_cuda_is_listed_as_not_checked():
    result = run("mla_decode lengths/empty", Target("cuda"))
    assert result.status == "not_checked"
    assert "no kernel for this operator" in result.messages[0]


def test_triton_may_not_decline_a_16_bit_call(monkeypatch):
    monkeypatch.setattr(dispatch.BACKENDS["triton"], "require", lambda device: None)
    monkeypatch.setattr(dispatch.BACKENDS["triton"], "declines", lambda call: "no reason")
    assert run("mla_decode lengths/empty", Target("triton")).status == "failed"
