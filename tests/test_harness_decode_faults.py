"""Decode, the layer step, the flush and the convolution with planted faults. The harness must say what is wrong."""

import dataclasses
import re

import pytest
import torch

import pla.reference
from pla.kernels import UnsupportedCallError
from pla.reference import Conv, causal_conv_prefill, flush_ring, gdn_decode
from validation.decode.requests import split_channels
from validation.harness.arguments import map_tensors
from validation.harness.definitions import Random, Size
from validation.harness.golden_store import GoldenStore
from validation.harness.runner import Runner
from validation.harness.targets import Target
from validation.registry import OPERATORS

CPU = torch.device("cpu")
BY_NAME = {operator.name: operator for operator in OPERATORS}


def run(name, target):
    kernel, _, case_name = name.partition(" ")
    (case,) = (case for case in BY_NAME[kernel].cases if case.name == case_name)
    (result,) = Runner([target], CPU, "quick", GoldenStore()).run(BY_NAME[kernel], case)
    return result


def assert_caught(name, fault, pattern):
    """`fault(right, **arguments)` runs in place of the reference, `right`."""
    operator = BY_NAME[name.partition(" ")[0]]

    def kernel(*tensors, **options):
        arguments = dict(zip(operator.positional, tensors, strict=True)) | options
        return fault(getattr(pla.reference, operator.name), **arguments)

    result = run(name, Target("planted", kernel))
    assert result.status == "failed"
    assert re.search(pattern, "\n".join(result.messages)), result.messages


def before(change):
    return lambda right, **arguments: right(**arguments | change(**arguments))


def after(spoil):
    def fault(right, **arguments):
        returned = right(**arguments)
        spoil(**arguments)
        return returned

    return fault


def truncated(name):
    def fault(right, **arguments):
        wide = map_tensors(arguments, lambda _, x: x.float() if x.is_floating_point() else x)
        right(**wide)
        for result in ("out", "state"):
            arguments[result].copy_(wide[result])
        arguments[name].view(torch.int16).copy_(wide[name].view(torch.int32) >> 16)
        return arguments["out"]

    return fault


def rounded_between_stages(right, x, conv, state, norm, **options):
    y = causal_conv_prefill(x, conv, cu_seqlens=torch.arange(len(x) + 1), slots=options["slots"])
    return gdn_decode(**split_channels(y, state), state=state, **options)


def history_shifted_too_early(right, x, conv, slots, **options):
    """As when one head of a group stores the shared state before another has read it."""
    early = dataclasses.replace(conv, state=conv.state.clone())
    causal_conv_prefill(x, conv, cu_seqlens=torch.arange(len(x) + 1), slots=slots)
    early.state[:, :128] = conv.state[:, :128]
    return right(x=x, conv=early, slots=slots, **options)


def unused_entries_times_zero(out, ring, slots, **_):
    out.add_(0 * ring.updates[slots].sum(2))


def counts_wrapped(ring, **_):
    ring.fill.remainder_(8)
    return {}


def one_count_for_a_row(ring, slots, **_):
    ring.fill[slots] = ring.fill[slots].amin(1, keepdim=True).expand(-1, 2)
    return {}


def sequences_merged(right, x, conv, out, **options):
    """The first tokens of a sequence see the last of the one before."""
    merged = right(x, Conv(conv.weight, conv.state[options["slots"][:1]], conv.bias))
    right(x, conv, **options)
    return out.copy_(merged)


def short_history_zeroed(conv, slots, **_):
    conv.state[slots[0], :, :2] = 0


def stale_row_multiplied(right, conv, has_initial_state, **options):
    conv.state[options["slots"][~has_initial_state]] *= 0
    return right(conv=conv, **options)


RING = "gdn_decode ring/mixed-fills"
FAULTS = {
    "state slightly off": (
        "gdn_decode options/scale",
        after(lambda state, **_: state[1, 1].mul_(1 + 2e-5)),
        r"state: request 1, head 1, in row 1 of state: RMS error 0\.00(19|20)\d*%, limit 0\.001%",
    ),
    "output truncated": ("gdn_decode options/scale", truncated("out"), "^out: request .* RMS error"),
    "state truncated": ("kda_decode dtypes/all-bf16", truncated("state"), "^state: request .* RMS error"),
    "beta rounded": (
        "gdn_decode rounding/beta-logit",
        before(lambda beta, **_: {"beta": beta.double().sigmoid().bfloat16().double().logit()}),
        r"state: .* RMS error 0\.219%",
    ),
    "strides ignored": ("lightning_decode pools/v-last", before(lambda state, **_: {"state": state.mT}), "state: req"),
    "slots cut to 32 bits": (
        "gdn_decode padding/past-32-bits",
        before(lambda slots, **_: {"slots": slots.int()}),
        r"stray write: state\[1,",
    ),
    "padding unwritten": (
        "kda_layer_step padding/between",
        after(lambda out, **_: out[1].fill_(torch.nan)),
        "row 1, head 0 belongs to padding sequence 1",
    ),
    "contagion": (
        "gdn_decode padding/sick-neighbour",
        after(lambda out, **_: out[0].add_(0 * out[1])),
        "request 0.*NaN",
    ),
    "source row written": (
        "gdn_decode pools/shared-prefix",
        after(lambda state, **_: state[1].copy_(state[0])),
        r"stray write: state\[1,",
    ),
    "rounded between stages": ("gdn_layer_step groups/2", rounded_between_stages, "state: request .* RMS error"),
    "history shifted early": ("gdn_layer_step groups/4", history_shifted_too_early, "^out: request .* RMS error"),
    "history one bit off": (
        "gdn_layer_step conv/fp32",
        after(lambda conv, **_: conv.state.view(torch.int32)[2, 300, 1].bitwise_xor_(1)),
        r"conv.state\[2, 300, 1\] is .*expected exactly",
    ),
    "another row's history": (
        "gdn_layer_step groups/1",
        after(lambda conv, **_: conv.state[0, 5].zero_()),
        r"stray write: conv.state\[0, 5, 0\]",
    ),
    "entry in fp16": (
        RING,
        after(lambda ring, **_: ring.updates[3, 0, 0].copy_(ring.updates[3, 0, 0].half())),
        "ring: request 0, head 0, in row 3 of ring.updates: RMS error",
    ),
    "decay stored as a logarithm": (RING, after(lambda ring, **_: ring.decays[3, 0, 0].log_()), "of ring.decays: RMS"),
    "unused entries read": (RING, after(unused_entries_times_zero), "out: .*NaN"),
    "later entry written": (RING, after(lambda ring, **_: ring.keys[3, 0, 1].zero_()), r"write: ring.keys\[3, 0, 1,"),
    "key stored for another key head": (
        "gdn_decode ring/shared-keys",
        after(lambda ring, **_: ring.keys.copy_(ring.keys.flip(1))),
        "of ring.keys: ",
    ),
    "write not deferred": (RING, after(lambda state, **_: state[3, 0].mul_(0.9)), r"stray write: state\[3, 0,"),
    "full ring's state wrong": (RING, after(lambda state, **_: state[2, 1].mul_(0.9)), "state: request 1, head 1"),
    "count not reset": (
        RING,
        after(lambda ring, **_: ring.fill[2, 1].fill_(8)),
        r"fill\[2, 1\] is 8, expected exactly 0",
    ),
    "one count for a row": (RING, before(one_count_for_a_row), "out: request"),
    "counts wrapped": ("gdn_decode ring/counts-out-of-range", before(counts_wrapped), "out: request"),
    "flush does nothing": ("flush_ring ring/full", lambda right, **_: None, r"(?s)state: row .*fill\[3, 0\] is 7"),
    "flush of every row": (
        "flush_ring ring/padding",
        lambda right, state, ring, slots: flush_ring(state, ring),
        r"stray write: state\[1,",
    ),
    "flush touches an empty head": (
        "flush_ring ring/empty",
        after(lambda state, **_: state[1, 0].mul_(1 + 1e-6)),
        r"stray write: state\[1, 0,",
    ),
    "sequences merged": ("causal_conv_prefill options/no-bias", sequences_merged, r"out: row 7[012], sequence 1"),
    "short history lost": (
        "causal_conv_prefill lengths/shorter-than-the-filter",
        after(short_history_zeroed),
        r"conv.state\[5, 0, 0\] is 0.0",
    ),
    "stale row multiplied": ("causal_conv_prefill pools/recycled-slots", stale_row_multiplied, "out: row 0.*NaN"),
    "spare row written": (
        "causal_conv_prefill lengths/rows-past-the-end",
        after(lambda out, **_: out[99].fill_(1e-20)),
        "row 99.*no sequence",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_caught(fault):
    assert_caught(*FAULTS[fault])


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("lightning_decode options/scale", "scale"),
        ("gdn_layer_step options/scale", "scale"),
        ("gdn_layer_step norm/none", "scale"),
        ("kda_decode options/scale", "slots"),
        ("gdn_decode pools/final-state", "final_state"),
        ("kda_decode pools/shared-prefix", "final_slots"),
        ("kda_decode gates/raw", "gate"),
        ("kda_layer_step gates/raw", "gate"),
        ("gdn_decode norm/ordinary", "normalize_qk"),
        ("gdn_layer_step groups/2", "normalize_qk"),
        ("gdn_layer_step groups/2", "norm"),
        ("lightning_decode ring/empty", "ring"),
        ("kda_layer_step padding/slot-zero", "slot_zero_is_padding"),
        ("flush_ring options/all-rows-but-zero", "slot_zero_is_padding"),
        ("causal_conv_prefill padding/slot-zero", "slot_zero_is_padding"),
        ("causal_conv_prefill pools/recycled-slots", "has_initial_state"),
    ],
)
def test_ignored_option_is_caught(name, option):
    def fault(right, **arguments):
        del arguments[option]
        return right(**arguments)

    assert_caught(name, fault, "^(out: |state: |stray write: |ring.fill)")


@pytest.mark.parametrize(
    ("name", "bundle", "field"),
    [
        *(
            (f"{kernel} gates/{field.replace('_', '-')}", "gate", field)
            for kernel in ("gdn_decode", "kda_layer_step")
            for field in ("lower_bound", "softplus_beta", "softplus_threshold", "beta_scale")
        ),
        ("gdn_layer_step norm/eps", "norm", "eps"),
        ("gdn_layer_step norm/sigmoid-gate", "norm", "activation"),
        ("gdn_layer_step groups/1", "conv", "bias"),
        ("causal_conv_prefill lengths/ragged", "conv", "bias"),
    ],
)
def test_ignored_field_is_caught(name, bundle, field):
    def default(**arguments):
        return {bundle: dataclasses.replace(arguments[bundle], **{field: getattr(type(arguments[bundle]), field)})}

    assert_caught(name, before(default), "RMS error")


NARROW = {"golden/narrow-ring", "shapes/k96-v192", "hand-over/k64-v128"}
GDN = NARROW | {"shapes/k256-v256", "dtypes/fp32", "pools/misaligned-and-spaced"}
MAY_DECLINE = {
    "gdn_decode": GDN | {"ring/k96-v192", "golden/narrow-shared-keys"},
    "kda_layer_step": NARROW,
    "flush_ring": {"golden/narrow-per-channel", "ring/k96-v192", "shapes/k256-v256", "views/misaligned-pool"},
    "causal_conv_prefill": {"shapes/100-channels", "dtypes/fp32", "views/misaligned-x", "views/tokens-last"},
}


@pytest.mark.parametrize("kernel", MAY_DECLINE)
def test_cuda_may_decline_only_what_the_contract_lists(kernel):
    operator = BY_NAME[kernel]
    small = (case for case in operator.cases if case.size < Size.LARGE)
    declined = {case.name for case in small if operator.cuda_may_decline(case.inputs[0](Random(case.name, CPU)))}
    assert declined == MAY_DECLINE[kernel]


@pytest.mark.parametrize(("name", "status"), [("k64-v128", "declined"), ("k128-v128", "failed")])
def test_the_prefill_of_a_hand_over_may_decline_what_its_decode_may(monkeypatch, name, status):
    def refuse(**arguments):
        raise UnsupportedCallError("no")

    monkeypatch.setattr("pla.kernels.gdn_prefill", refuse)
    assert run(f"gdn_decode hand-over/{name}", Target("cuda")).status == status
