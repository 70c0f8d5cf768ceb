"""The paths through the two kernels of the packed convolution. The harness has the full list of cases."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from step_calls import assert_matches_reference, conv_call

from pla._contract import check_conv_prefill
from pla.kernels.cuda import conv_launch
from pla.reference import causal_conv_prefill


@pytest.fixture(params=["triton", pytest.param("cuda", marks=pytest.mark.hopper)])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([1, 2, 0, 70, 0, 3, 67, 0, 33], {"margin": 35}),
        ([2, 17], {"channels": 264, "dtype": torch.float16, "state_dtype": torch.float32}),
        ([1, 4] * 17, {}),
        ([0], {}),
        ([], {"margin": 2}),
    ],
    ids=["ragged", "wide", "many", "no-tokens", "no-sequences"],
)
def test_packed_sequences(backend, lengths, options):
    assert_matches_reference("causal_conv_prefill", conv_call(lengths, **options), backend)


def test_one_sequence_with_other_layouts(backend):
    call = conv_call([66])
    conv = call["conv"]
    conv = replace(conv, weight=conv.weight.double().T.contiguous().T, state=conv.state.half().contiguous(), bias=None)
    call = {"x": call["x"], "conv": conv, "out": call["out"].T.contiguous().T}
    assert_matches_reference("causal_conv_prefill", call, backend)


@pytest.mark.parametrize("index", [(slice(1, None), slice(16)), (slice(-1), slice(8, 24))], ids=["tokens", "channels"])
def test_an_out_that_overlaps_x_in_part_is_refused(index):
    buffer = torch.ones(9, 32, dtype=torch.bfloat16)
    call = conv_call([8], channels=16, device="cpu") | {"x": buffer[:-1, :16]}
    with pytest.raises(ValueError, match=r"^out: expected x itself or memory apart from it"):
        causal_conv_prefill(**call | {"out": buffer[index]})
    assert (buffer == 1).all()
    beside = causal_conv_prefill(**deepcopy(call) | {"out": None})
    assert torch.equal(causal_conv_prefill(**call | {"out": buffer[1:, 16:]}), beside)


def test_in_place(backend, monkeypatch):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    call = conv_call([70, 5])
    assert_matches_reference("causal_conv_prefill", call | {"out": call["x"]}, backend)


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (torch.empty(4, 32, dtype=torch.float16)[:, 8:24], None),
        (torch.empty(1, 19, dtype=torch.float16)[:, :16], None),
        (torch.empty(4, 16), "bf16 or fp16"),
        (torch.empty(4, 16, dtype=torch.float16)[:, :12], "multiple of 8"),
        (torch.empty(4, 32, dtype=torch.float16)[:, 1:17], "2 past a multiple of 16"),
        (torch.empty(4, 19, dtype=torch.float16)[:, :16], "strides [19, 1]"),
        (torch.empty(16, 8, dtype=torch.float16).T, "strides [1, 8]"),
    ],
)
def test_what_cuda_declines(x, reason):
    call = conv_call([len(x)], channels=x.shape[1], device="cpu") | {"x": x, "out": None}
    refusal = conv_launch.declines(check_conv_prefill(**call, slot_zero_is_padding=False))
    assert refusal is None if reason is None else reason in refusal
