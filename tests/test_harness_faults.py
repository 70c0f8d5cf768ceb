"""Kernels with planted faults. Each is the reference with one thing wrong, and the harness must say what."""

import dataclasses
import itertools
import re

import pytest
import torch

from pla.kernels import BackendUnavailableError, UnsupportedCallError
from pla.reference import gdn_prefill
from validation.harness.golden_store import GoldenStore
from validation.harness.runner import Runner
from validation.harness.targets import Target
from validation.registry import OPERATORS

GDN = next(operator for operator in OPERATORS if operator.name == "gdn_prefill")
CASES = {case.name: case for case in GDN.cases}


def run(name, target, suite="quick"):
    (result,) = Runner([target], torch.device("cpu"), suite, GoldenStore()).run(GDN, CASES[name])
    return result


def assert_caught(name, kernel, pattern):
    result = run(name, Target("planted", kernel))
    assert result.status == "failed"
    assert re.search(pattern, "\n".join(result.messages)), result.messages


def after(spoil):
    """The reference, and then `spoil(out, state, q)`."""

    def kernel(q, k, v, g, beta, state, **options):
        out = gdn_prefill(q, k, v, g, beta, state, **options)
        spoil(out, state, q)
        return out

    return kernel


def outside(tensor, offset):
    """The element at this offset from the tensor's first one."""
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + offset)


def transposed_state(q, k, v, g, beta, state, **options):
    return gdn_prefill(q, k, v, g, beta, state.mT, **options)


def dropped_tail(q, k, v, g, beta, state, *, cu_seqlens, out, **options):
    whole = len(q) // 64 * 64
    gdn_prefill(*(x[:whole] for x in (q, k, v, g, beta)), state, out=out[:whole], **options)
    return out


def strides_ignored(q, k, v, g, beta, state, **options):
    return gdn_prefill(q, k, v, g, beta, state if state.is_contiguous() else state.mT, **options)


def wrong_head_group(q, k, v, g, beta, state, **options):
    group = v.shape[1] // q.shape[1]
    return gdn_prefill(q.repeat(1, group, 1), k.repeat(1, group, 1), v, g, beta, state, **options)


def beta_rounded(q, k, v, g, beta, state, **options):
    return gdn_prefill(q, k, v, g, beta.double().sigmoid().bfloat16().double().logit(), state, **options)


def fp16_values(q, k, v, g, beta, state, **options):
    return gdn_prefill(q, k, v.half().to(v.dtype), g, beta, state, **options)


def clamped_slots(*tensors, slots, **options):
    return gdn_prefill(*tensors, slots=slots.clamp(min=1), **options)


def zeroed_by_multiplying(q, k, v, g, beta, state, *, has_initial_state, **options):
    state[options["slots"][~has_initial_state].long()] *= 0
    return gdn_prefill(q, k, v, g, beta, state, **options)


def epsilon_as_a_clamp(q, k, v, g, beta, state, *, normalize_qk, **options):
    q, k = (torch.nn.functional.normalize(x, dim=-1, eps=1e-6) for x in (q, k))
    return gdn_prefill(q, k, v, g, beta, state, **options)


def out_replaced(*tensors, out, **options):
    return gdn_prefill(*tensors, **options)


def padding_unwritten(*tensors, out, **options):
    out[:12] = gdn_prefill(*tensors, **options)[:12]
    return out


def crash(*tensors, **options):
    raise IndexError("planted")


@pytest.mark.parametrize(
    ("name", "kernel", "pattern"),
    [
        ("golden/ordinary", transposed_state, r"state: sequence 0, head \d, in row 0 of state: RMS error"),
        ("lengths/65", dropped_tail, "out: sequence 0, head 0, first bad token 64 of 65: NaN"),
        ("pools/v-last", strides_ignored, "state: sequence"),
        ("shapes/heads-2-6", wrong_head_group, "out: sequence [01], head [14], first bad token 0"),
        ("rounding/beta-logit", beta_rounded, r"state: .* RMS error 0\.219%, limit 0\.1%"),
        ("range/values-1e6", fp16_values, "NaN"),
        ("range/both-1e-7", fp16_values, "RMS error"),
        ("padding/negative", clamped_slots, r"stray write: state\[1, 0, 0, 0\]"),
        ("padding/negative", padding_unwritten, "row 12, head 0 belongs to padding sequence 2"),
        ("pools/recycled-slots", zeroed_by_multiplying, "sequence 0, head 0.*NaN"),
        ("norm/epsilon", epsilon_as_a_clamp, "RMS error"),
        ("lengths/1", out_replaced, "returned another tensor"),
        ("lengths/1", lambda *tensors, **options: (gdn_prefill(*tensors, **options), None), "returned tuple"),
        ("options/none", lambda *tensors: gdn_prefill(*tensors).float(), "returned torch.float32"),
        ("lengths/1", crash, "raised IndexError: planted"),
    ],
)
def test_wrong_kernel_is_caught(name, kernel, pattern):
    assert run(name, Target("right", gdn_prefill)).status == "passed"
    assert_caught(name, kernel, pattern)


SPOILERS = {
    "slightly off": ("lengths/65", lambda out, state, q: state[1].mul_(1.006), r"RMS error 0\.600%"),
    "late tokens": ("pools/v-last", lambda out, state, q: out[72:, 1].neg_(), "sequence 1, head 1, first bad token 2 "),
    "one element": ("lengths/65", lambda out, state, q: state[1, 1, 2, 3].add_(0.06), "an element is off"),
    "past out": ("lengths/1", lambda out, state, q: outside(out, out.numel()).zero_(), "0 bytes past the end of out"),
    "before the pool": ("lengths/1", lambda out, state, q: outside(state, -2).zero_(), "8 bytes before state"),
    "other slot": ("lengths/1", lambda out, state, q: state[0, 1, 2, 3].zero_(), r"stray write: state\[0, 1, 2, 3\]"),
    "pitch": ("pools/slot-pitch", lambda out, state, q: outside(state, state[0].numel()).zero_(), "gap .* state"),
    "input": ("lengths/1", lambda out, state, q: q[0, 0, 5].neg_(), r"stray write: q\[0, 0, 5\]"),
    "empty sequence": ("lengths/empty-first", lambda out, state, q: state[2].mul_(1.0001), r"stray write: state\[2,"),
    "spare row": ("lengths/rows-past-the-end", lambda out, state, q: out[99].add_(1e-20), "row 99.*no sequence"),
    "read past q": ("lengths/1", lambda out, state, q: out.add_(0 * outside(q, q.numel())), "NaN"),
    "read scratch": ("lengths/1", lambda out, state, q: out.add_(0 * torch.empty_like(out)), "NaN"),
    "contagion": ("padding/sick-neighbour", lambda out, state, q: out[6].add_(0 * out[7]), "sequence 0.*token 6"),
    "checkpoint": ("checkpoints/in-the-pool", lambda out, state, q: state[0].copy_(state[1]), "after 128 tokens"),
}


@pytest.mark.parametrize("fault", SPOILERS)
def test_spoiled_memory_is_caught(fault):
    name, spoil, pattern = SPOILERS[fault]
    assert_caught(name, after(spoil), pattern)


def test_one_unstable_bit_is_caught():
    calls = itertools.count()
    flip = after(lambda out, state, q: state.view(torch.int32)[1, 0, 7, 9].bitwise_xor_(next(calls) // 2))
    assert_caught("lengths/1", flip, r"repeat 2: unstable bits: state\[1, 0, 7, 9\]")


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("options/scale", "scale"),
        ("lengths/1", "slots"),
        ("lengths/empty-between", "cu_seqlens"),
        ("pools/recycled-slots", "has_initial_state"),
        ("pools/final-state", "final_state"),
        ("pools/final-slots", "final_slots"),
        ("checkpoints/in-the-pool", "checkpoints"),
        ("checkpoints/side-buffer", "checkpoints"),
        ("gates/raw", "gate"),
        ("norm/ordinary", "normalize_qk"),
        ("padding/slot-zero", "slot_zero_is_padding"),
    ],
)
def test_ignored_option_is_caught(name, option):
    def kernel(*tensors, **options):
        del options[option]
        if option == "cu_seqlens":
            options["slots"] = options["slots"][:1]
        return gdn_prefill(*tensors, **options)

    assert_caught(name, kernel, "^(out|state|checkpoint|stray write): ")


@pytest.mark.parametrize("option", ["lower_bound", "softplus_beta", "softplus_threshold", "beta_scale"])
def test_ignored_gate_option_is_caught(option):
    def kernel(*tensors, gate, **options):
        return gdn_prefill(*tensors, gate=dataclasses.replace(gate, **{option: getattr(type(gate), option)}), **options)

    assert_caught(f"gates/{option.replace('_', '-')}", kernel, "RMS error")


def test_offsets_cached_by_identity_are_caught():
    cache = {}

    def kernel(*tensors, cu_seqlens, **options):
        return gdn_prefill(*tensors, cu_seqlens=cache.setdefault(id(cu_seqlens), cu_seqlens.clone()), **options)

    assert_caught("serving/rewritten-metadata", kernel, "^call 2: out")


def test_reused_output_buffer_is_caught():
    buffers = {}

    def kernel(q, k, v, *tensors, **options):
        return gdn_prefill(q, k, v, *tensors, out=buffers.setdefault(v.dtype, torch.empty_like(v)), **options)

    assert_caught("serving/alternating-dtypes", kernel, r"a later call changed out\[.*\] of call 1")


def raising(error):
    def kernel(*tensors, **options):
        raise error

    return kernel


MAY_DECLINE = {
    "golden/packed",
    "golden/bounded-gate",
    "shapes/k64-v128",
    "shapes/k96-v192",
    "shapes/k256-v256",
    "dtypes/fp32",
    "pools/v-last-k64",
    "views/misaligned-qkv",
    "views/misaligned-pool",
    "views/spaced-qkv-and-pool",
}


def test_cuda_may_decline_only_what_the_contract_lists(monkeypatch):
    monkeypatch.setattr("pla.kernels.gdn_prefill", raising(UnsupportedCallError("no")))
    statuses = {name: run(name, Target("cuda")).status for name in CASES}
    assert {name for name, status in statuses.items() if status == "declined"} == MAY_DECLINE
    assert set(statuses.values()) == {"declined", "failed", "not_checked"}


@pytest.mark.parametrize(
    ("backend", "error"),
    [("triton", UnsupportedCallError("no")), ("cuda", ValueError("no")), ("cuda", NotImplementedError("no"))],
)
def test_any_other_refusal_fails(monkeypatch, backend, error):
    monkeypatch.setattr("pla.kernels.gdn_prefill", raising(error))
    assert run("dtypes/fp32", Target(backend)).status == "failed"


def test_somebody_elses_kernel_declines_with_not_implemented():
    result = run("lengths/1", Target("vendor", raising(NotImplementedError("only whole chunks"))))
    assert (result.status, result.messages) == ("declined", ["only whole chunks"])


def test_back_end_that_cannot_build_is_not_tried_again(monkeypatch):
    monkeypatch.setattr("pla.kernels.gdn_prefill", raising(BackendUnavailableError("nvcc failed")))
    runner = Runner([Target("cuda")], torch.device("cpu"), "quick", GoldenStore())
    statuses = [result.status for name in ("lengths/1", "lengths/15") for result in runner.run(GDN, CASES[name])]
    assert statuses == ["error", "not_checked"]
