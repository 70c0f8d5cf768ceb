"""Cases for what the layer step adds to decode: head groups, the convolution and the output norm."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from validation.decode.recipe import Step, case
from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Random, Size
from validation.harness.layouts import cast, misaligned, side_by_side, spaced, transposed
from validation.prefill.options import changed, given, without
from validation.prefill.values import filled, scaled

# Value heads for each key head. They share its convolution state, which all must read before one writes it.
GROUPS = (1, 2, 3, 4, 6, 8, 11, 16)

CHANNELS_LAST = transposed(-1, -2, "conv.state")

_PARAMETERS = ("conv.weight", "conv.bias", "norm.weight")


def layer_cases(base: Step) -> Iterator[Case]:
    for group in GROUPS if base.leads else (1, 4):
        yield case(f"groups/{group}", base.but(heads=(2, 2 * group)))
    yield from _convolution(base)
    yield from _norms(base)


def _convolution(base: Step) -> Iterator[Case]:
    yield case("conv/channels-last", base.but(CHANNELS_LAST), size=Size.TINY)
    yield case("conv/large-inputs", base.but(scaled(x=1e3)))
    # The step from one part to the next is that of a plain weight, longer, or shorter.
    parts = base.but(_weight_in_parts, heads=(3, 3))
    yield case("conv/weight-parts/contiguous", parts)
    yield case("conv/weight-parts/channels-last", parts.but(transposed(1, 2, "conv.weight")))
    yield case("conv/weight-parts/interleaved", parts.but(transposed(0, 1, "conv.weight")))
    if not base.leads:
        return
    yield case("conv/fp32", base.but(cast(torch.float32, "conv.state", *_PARAMETERS, "norm.gate")))
    unlike = (cast(torch.float16, "conv.state", "conv.bias"), cast(torch.float64, "conv.weight", "norm.weight"))
    yield case("conv/unlike-dtypes", base.but(*unlike, CHANNELS_LAST))
    narrower = base.but(cast(torch.bfloat16, "conv.state"), dtype=torch.float16)
    yield case("conv/state-narrower-than-x", narrower)
    awkward = (side_by_side("conv.state", gap=3), transposed(0, 1, "conv.weight"), spaced("conv.bias", "norm.gate"))
    yield case("conv/strided", base.but(*awkward, spaced("norm.weight")))
    yield case("conv/misaligned", base.but(misaligned("conv.state", *_PARAMETERS, "norm.gate")))


def _weight_in_parts(arguments: Arguments, random: Random) -> None:
    conv = arguments["conv"]
    arguments["conv"] = replace(conv, weight=conv.weight.unflatten(0, (3, -1)))


def _norms(base: Step) -> Iterator[Case]:
    sigmoid = base.but(changed("norm", activation="sigmoid"))
    extreme = (filled((..., 0), **{"norm.gate": 200.0}), filled((..., 1), **{"norm.gate": -200.0}))
    yield case("norm/sigmoid-gate", sigmoid)
    yield case("norm/extreme-gates", base.but(*extreme), sigmoid.but(*extreme), procedure="alternate")
    yield case("norm/eps", base.but(changed("norm", eps=1e-2)))
    yield case("norm/none", base.but(without("norm"), given(normalize_qk=False, scale=0.3)))

    unbiased = base.but(changed("conv", bias=None))
    yield case("conv/no-bias", unbiased)
    yield case("norm/epsilon", unbiased.but(scaled(x=1e-4, state=1e-4, **{"conv.state": 1e-4})))
    yield case("norm/zero", unbiased.but(filled(x=0.0, **{"conv.state": 0.0})))
