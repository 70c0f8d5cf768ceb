"""What the harness cannot see of the Triton MLA kernels: FP8 decoding, and how the work is shared out."""

from itertools import accumulate

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from pla import _signatures  # noqa: E402
from pla.kernels.triton import mla_launch  # noqa: E402
from pla.kernels.triton.launch import run_launches  # noqa: E402
from pla.kernels.triton.mla import decode_pairs  # noqa: E402
from pla.kernels.triton.mla_split import find_owner, programs_per_token, split  # noqa: E402
from validation.harness.definitions import Random  # noqa: E402
from validation.metrics import MLA_LIMIT, state_errors  # noqa: E402
from validation.mla.judge import solve_decode  # noqa: E402
from validation.mla.recipe import MlaRecipe  # noqa: E402

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
both_decodings = pytest.mark.parametrize("native", [False, pytest.param(True, marks=pytest.mark.hopper)])


@triton.jit
def decode_kernel(pairs, out, NATIVE: tl.constexpr):
    index = tl.arange(0, 256)
    even, odd = decode_pairs(tl.load(pairs + index), NATIVE)
    tl.store(out + 2 * index, even)
    tl.store(out + 2 * index + 1, odd)


@both_decodings
def test_every_finite_fp8_value_is_decoded_exactly_in_both_halves_of_a_pair(native):
    codes = torch.stack([torch.arange(256), torch.arange(256).flip(0)], 1).flatten().to(torch.uint8)
    expected, out = codes.view(torch.float8_e4m3fn).float(), torch.empty(512, dtype=torch.float16, device=DEVICE)
    decode_kernel[(1,)](codes.view(torch.int16).to(DEVICE), out, native)
    finite = expected.isfinite()
    assert torch.equal(out.cpu().float()[finite] * (1 if native else 256), expected[finite])


def run_on(monkeypatch, multiprocessors, recipe, native=False):
    """Checks the result, and returns how many partitions each request used."""
    monkeypatch.setattr(mla_launch, "_chip", lambda device: (multiprocessors, native))
    arguments = recipe(Random("shares", DEVICE))
    attention, reduction = mla_launch.mla_launches(_signatures.mla_decode(**arguments))
    run_launches(DEVICE, (attention, reduction))
    assert state_errors(arguments["out"], solve_decode(arguments)["out"]).passes(MLA_LIMIT)
    *_, extents = (x for x in attention.arguments if torch.is_tensor(x))
    firsts, counts = extents.T.tolist()
    assert firsts == [0, *accumulate(counts[:-1])]
    return counts


@pytest.mark.parametrize(
    ("lengths", "used"),
    [
        ((512,), [8]),
        ((256, 256), [4, 4]),
        ((1, 440, 0, 60), [1, 7, 1, 1]),
        ((100,), [2]),
    ],
)
def test_partitions_follow_the_lengths_however_wide_the_page_table(monkeypatch, lengths, used):
    assert run_on(monkeypatch, 4, MlaRecipe(lengths=lengths, heads=1, table_width=2048)) == used


def test_one_long_request_takes_the_programs_that_many_short_ones_leave(monkeypatch):
    assert run_on(monkeypatch, 6, MlaRecipe(lengths=(1,) * 11 + (704,), heads=1)) == [1] * 11 + [11]


@triton.jit(do_not_specialize=["requests"])
def list_kernel(lengths, out, requests, wave, most_waves):
    rate = programs_per_token(lengths, requests, 2**30, wave, most_waves)
    n, first = find_owner(tl.load(out), lengths, requests, 2**30, rate, wave, 32)
    size, count = split(tl.load(lengths + n), rate, wave, 32)
    tl.store(out, n)
    tl.store(out + 1, first)
    tl.store(out + 2, count)
    tl.store(out + 3, size)


@pytest.mark.parametrize(
    ("lengths", "number", "expected"),
    [
        ([8192] * 64, 255, [63, 252, 4, 2048]),
        ([131072], 255, [0, 0, 256, 512]),
        ([4001] * 132, 263, [131, 262, 2, 2016]),
        ([2048] * 63 + [131072], 126, [63, 126, 133, 992]),
        ([1] * 600 + [131072, 1], 855, [600, 600, 256, 512]),
        ([1] * 600 + [131072, 1], 856, [601, 856, 1, 64]),
        ([2**30] * 8, 1055, [7, 924, 132, 8134432]),
    ],
)
def test_the_owner_of_a_partition_at_full_size(lengths, number, expected):
    """The request, its first partition, their count and their size, with an H100's wave."""
    lengths, out = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in (lengths, [number] * 4))
    list_kernel[(1,)](lengths, out, len(lengths), 264, mla_launch.MOST_WAVES)
    assert out.tolist() == expected


@pytest.mark.parametrize(("requests", "heads"), [(1, 16), (64, 16), (1024, 16), (64, 128)])
def test_the_scratch_is_one_partition_for_each_request_and_a_fixed_amount(monkeypatch, requests, heads):
    monkeypatch.setattr(mla_launch, "_chip", lambda device: (132, False))
    arguments = MlaRecipe(lengths=(0,) * requests, heads=heads, table_width=2048)(Random("scratch", DEVICE))
    _, reduction = mla_launch.mla_launches(_signatures.mla_decode(**arguments))
    assert reduction.arguments[0].nbytes <= 66 * 2**20 + requests * heads * 2048


@both_decodings
def test_an_fp8_cache_with_either_decoding(monkeypatch, native):
    assert run_on(monkeypatch, 2, MlaRecipe(lengths=(100,), window=2, fp8=True, size_range=8), native) == [2]
