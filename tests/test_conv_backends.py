"""The paths through the two kernels of the packed convolution. The harness has the full list of cases."""

from dataclasses import replace

import pytest
import torch
from step_calls import assert_matches_reference, conv_call

from pla._contract import check_conv_prefill
from pla.kernels.cuda import conv_launch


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


def test_in_place(backend):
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
