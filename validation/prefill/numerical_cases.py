"""Cases whose values are hard: correlated keys, extreme decay, extreme magnitudes."""

import math
from collections.abc import Iterator

import torch

from pla._contract import Rule
from validation.harness.definitions import Case, Size
from validation.metrics import DEGENERATE_LIMIT
from validation.prefill.options import checkpoints, raw_gates
from validation.prefill.recipe import STATE_SIZE, Recipe, case
from validation.prefill.values import correlated_keys, filled, one_hot_keys, scaled, uniform

TINY, SMALL, LONG = Size.TINY, Size.SMALL, Size.LONG

# Rounding to bf16 costs about 0.2%, which the usual limit lets through. Rounding to fp16 stays below this one.
HIDDEN_ROUNDING_LIMIT = 0.001


def numerical_cases(rule: Rule) -> Iterator[Case]:
    base = Recipe(rule, lengths=(130,))
    yield from _correlated(base)
    yield from _decay(base)
    yield from _range(base)
    if rule != "lightning":
        yield from _degenerate(base)
        yield from _changing_decay(base)
        yield from _write_strength(base)


def _correlated(base: Recipe) -> Iterator[Case]:
    for name, noise in (("repeated", 0.0), ("noise-0.3%", 0.003), ("noise-3%", 0.03)):
        keys = base.but(correlated_keys(noise))
        yield case(f"correlated/{name}-short", keys.but(lengths=(16, 64)), size=SMALL if noise else TINY)
        yield case(f"correlated/{name}-8192", keys.but(lengths=(8192,)), size=LONG)
    yield case("correlated/fp16", base.but(correlated_keys(0.03), dtype=torch.float16))


def _degenerate(base: Recipe) -> Iterator[Case]:
    kinds = {
        "repeated-no-decay": base.but(correlated_keys(0.0), filled(g=0.0)),
        "noise-0.3%-no-decay": base.but(correlated_keys(0.003), filled(g=0.0)),
        "noise-3%-slow-decay": base.but(correlated_keys(0.03), scaled(g=0.001)),
        "noise-0.3%-slow-decay": base.but(correlated_keys(0.003), scaled(g=0.001)),
        "repeated-beta-1.99": base.but(correlated_keys(0.0), filled(beta=1.99)),
        "noise-3%-beta-1.99": base.but(correlated_keys(0.03), filled(beta=1.99)),
    }
    for name, recipe in kinds.items():
        for length, size in ((256, TINY if name == "repeated-no-decay" else SMALL), (16384, LONG)):
            yield case(f"degenerate/{name}-{length}", recipe.but(lengths=(length,)), size=size, limit=DEGENERATE_LIMIT)


def _decay(base: Recipe) -> Iterator[Case]:
    for g in (-6, -20, -100):
        yield case(f"decay/constant{g}", base.but(filled(g=g), lengths=(70,)), size=TINY if g == -100 else SMALL)
    # Within a chunk it passes through every power of two of fp16, and then below them.
    yield case("decay/constant-0.4", base.but(filled(g=-0.4)))
    two = base.but(lengths=(111, 192))
    yield case("decay/none", two.but(filled(g=0.0)))
    yield case("decay/almost-none", two.but(uniform("g", math.log(0.99), 0.0)))
    yield case("decay/none-8192", base.but(filled(g=0.0), lengths=(8192,)), size=LONG)
    yield case("decay/slow-8192", base.but(scaled(g=0.001), lengths=(8192,)), size=LONG)
    if base.rule == "kda":
        yield case("decay/steep-and-flat-channels", base.but(filled(g=0.0), filled((..., slice(0, None, 2)), g=-20.0)))


def _changing_decay(base: Recipe) -> Iterator[Case]:
    yield case("decay/cleared-once", base.but(filled(100, g=-math.inf)))
    yield case("decay/cleared-at-chunk-edges", base.but(*(filled(t, g=-math.inf) for t in (0, 63, 64, 129))))
    yield case("decay/cleared-always", base.but(filled(g=-math.inf)))
    # In fp32, a running sum that holds the steep part has no bits left for the flat part after it.
    yield case("decay/steep-then-flat", base.but(filled(slice(64, 96), g=-100.0)))
    yield case("decay/one-huge-step", base.but(filled(70, g=-1e9)))


def _range(base: Recipe) -> Iterator[Case]:
    short = base.but(lengths=(70,))
    yield case("range/values-1e6", short.but(scaled(v=1e6)), size=TINY)
    yield case("range/state-1e6", short.but(scaled(state=1e6 / STATE_SIZE)))
    yield case("range/both-1e-7", short.but(scaled(v=1e-7, state=1e-7)), size=TINY)
    yield case("range/values-1e-7", short.but(scaled(v=1e-7)))
    yield case("range/fp16-with-state-1e5", short.but(scaled(state=1e5 / STATE_SIZE), dtype=torch.float16))
    yield case("range/fp16-values-1e4", short.but(scaled(v=1e4), dtype=torch.float16))
    yield case("range/q-1e-7", short.but(scaled(q=1e-7)))
    yield case("range/q-1e6", short.but(scaled(q=1e6)))
    yield case("range/q-1e9", short.but(scaled(q=1e9)))
    yield case("range/fp16-q-1e-3", short.but(scaled(q=1e-3, v=1e3, state=1e3), dtype=torch.float16))
    yield case("range/k-1e5", short.but(scaled(k=1e5, **({} if base.rule == "lightning" else {"beta": 1e-10}))))
    yield case("range/k-1e-6", short.but(scaled(k=1e-6), filled(state=0.0)))
    yield case("range/k-2e-19", short.but(scaled(k=2e-19), filled(state=0.0)))
    yield case("range/all-zero", short.but(filled(v=0.0, state=0.0)))
    first, second = (slice(None), 0), (slice(None), 1)
    yield case("range/unlike-heads", short.but(scaled(first, v=1e6, state=1e6), scaled(second, v=1e-7, state=1e-7)))
    neighbours = base.but(scaled(v=1e-7, state=1e-7), scaled(slice(20, 50), v=1e13), lengths=(20, 30, 20))
    yield case("range/unlike-sequences", neighbours)
    # One channel of q and k is tiny, and meets a huge column of the state.
    unlike = base.but(scaled((..., 0), q=1e-3, k=1e-3, state=1e3))
    yield case("range/unlike-channels", unlike.but(filled(g=-0.3)))
    # One token's decay takes that channel of q near fp16's subnormals, where it stays for the whole chunk.
    # The next chunk clears the state, whose final size would otherwise hide the output's error.
    for g in () if base.rule == "lightning" else (-12, -14):
        stepped = unlike.but(scaled(state=1e7), filled(g=0.0), filled(0, g=g), filled(64, g=-math.inf))
        yield case(f"range/unlike-channels-step{g}", stepped)
    # The state has decayed by 2 ** -26 at the first token, and still makes up much of its output.
    yield case(
        "range/state-1e7-steep-decay", base.but(scaled(state=1e7 / STATE_SIZE), filled(g=-18.0), lengths=(1, 70))
    )
    # What is left of the huge state at the end is about as large as what the tokens have written.
    yield case("range/state-1e6-fading", base.but(scaled(state=1e6), filled(g=-0.1)))
    fading = base.but(scaled(state=1e30), filled(g=-1 / 64), lengths=(4096,))
    yield case("range/state-1e30-fading-4096", fading, size=LONG)


def _write_strength(base: Recipe) -> Iterator[Case]:
    short = base.but(lengths=(70,))
    yield case("range/beta-1e-7", short.but(scaled(beta=1e-7), filled(state=0.0)))
    yield case("range/beta-up-to-2", base.but(uniform("beta", 0.0, 2.0)))
    yield case("range/k-300-with-tiny-beta", short.but(scaled(k=300.0, beta=1e-5)))
    yield case("range/outlier-then-cleared", base.but(scaled(70, v=1e6), filled(75, g=-math.inf)))

    # Every entry that is written is sigmoid(0.5) = 0.62246, which bf16 would turn into 0.62109.
    logits = base.but(raw_gates(a_log=-40.0), gate_dtype=torch.bfloat16, lengths=(65,))
    logits = logits.but(one_hot_keys, filled(state=0.0, v=1.0, beta=0.5), checkpoints([[64]], [[0]]))
    yield case("rounding/beta-logit", logits, size=TINY, state_limit=HIDDEN_ROUNDING_LIMIT)
    yield case("rounding/carried-state", base.but(filled(g=0.0, beta=0.0)), state_limit=HIDDEN_ROUNDING_LIMIT)
