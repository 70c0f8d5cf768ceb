"""Steps whose values are hard: extreme decay, extreme magnitudes, keys that the state already holds."""

import math
from collections.abc import Iterator

import torch

from validation.decode.recipe import Step, case
from validation.harness.arguments import Arguments
from validation.harness.definitions import Case, Random
from validation.prefill.options import raw_gates
from validation.prefill.recipe import STATE_SIZE
from validation.prefill.values import filled, one_hot_keys, scaled, uniform


def numerical_cases(base: Step) -> Iterator[Case]:
    yield from _decay(base)
    yield from _range(base)
    if base.rule != "lightning" and not base.layer:
        yield from _write_strength(base)


def _decay(base: Step) -> Iterator[Case]:
    for g in (-6, -20, -100):
        yield case(f"decay/constant{g}", base.but(filled(g=g)))
    yield case("decay/cleared", base.but(filled(0, g=-math.inf), scaled(state=1e6)))
    yield case("decay/none", base.but(filled(g=0.0)))
    yield case("decay/almost-none", base.but(uniform("g", math.log(0.99), 0.0)))
    if base.rule == "kda":
        yield case("decay/steep-and-flat-channels", base.but(filled(g=0.0), filled((..., slice(0, None, 2)), g=-20.0)))


def _range(base: Step) -> Iterator[Case]:
    yield case("range/state-1e6", base.but(scaled(state=1e6 / STATE_SIZE)))
    half = base.but(scaled(state=1e5 / STATE_SIZE), dtype=torch.float16)
    if base.leads:
        yield case("range/fp16-with-state-1e5", half)
    if base.layer:
        return
    yield case("range/values-1e6", base.but(scaled(v=1e6)))
    yield case("range/both-1e-7", base.but(scaled(v=1e-7, state=1e-7)))
    yield case("range/q-1e-7-and-1e6", base.but(scaled(0, q=1e-7), scaled(1, q=1e6)))
    yield case("range/all-zero", base.but(filled(v=0.0, state=0.0)))
    first, second = (slice(None), 0), (slice(None), 1)
    yield case("range/unlike-heads", base.but(scaled(first, v=1e6, state=1e6), scaled(second, v=1e-7, state=1e-7)))


def _write_strength(base: Step) -> Iterator[Case]:
    yield case("range/beta-1e-7", base.but(scaled(beta=1e-7), filled(state=0.0)))
    yield case("range/beta-up-to-2", base.but(uniform("beta", 0.0, 2.0)))
    yield case("correlated/key-already-stored", base.but(_store_each_pair, filled(g=0.0, beta=1.99)))
    # The entry that is written is sigmoid(0.5) = 0.62246, which bf16 would turn into 0.62109.
    logits = base.but(raw_gates(a_log=-40.0), one_hot_keys, filled(state=0.0, v=1.0, beta=0.5))
    yield case("rounding/beta-logit", logits.but(gate_dtype=torch.bfloat16))


def _store_each_pair(arguments: Arguments, random: Random) -> None:
    """The state maps each request's k to its v, so that `v - S k` cancels."""
    k, v = arguments["k"].float(), arguments["v"].float()
    arguments["state"][arguments["slots"]] = v[..., None] * k[:, :, None]
