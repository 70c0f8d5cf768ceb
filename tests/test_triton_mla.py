"""What the harness cannot see of the Triton MLA kernels: FP8 decoding, and how the work is shared out."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from pla import _signatures  # noqa: E402
from pla.kernels.triton import mla_launch  # noqa: E402
from pla.kernels.triton.launch import run_launches  # noqa: E402
from pla.kernels.triton.mla import decode_pairs  # noqa: E402
from validation.harness.definitions import Random  # noqa: E402
from validation.metrics import MLA_LIMIT, state_errors  # noqa: E402
from validation.mla.judge import solve_decode  # noqa: E402
from validation.mla.recipe import MlaRecipe  # noqa: E402

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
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
    *_, sums = (x for x in attention.arguments if torch.is_tensor(x))
    return (sums[..., 0] != 0).sum(0).tolist()


@pytest.mark.parametrize(
    ("lengths", "used"),
    [((512,), [8]), ((256, 256), [4, 4]), ((1, 440, 0, 60), [1, 7, 0, 1]), ((100,), [2])],
)
def test_partitions_follow_the_lengths_however_wide_the_page_table(monkeypatch, lengths, used):
    assert run_on(monkeypatch, 4, MlaRecipe(lengths=lengths, heads=1, table_width=2048)) == used


@both_decodings
def test_an_fp8_cache_with_either_decoding(monkeypatch, native):
    assert run_on(monkeypatch, 2, MlaRecipe(lengths=(100,), window=2, fp8=True, size_range=8), native) == [2]
