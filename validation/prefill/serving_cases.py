"""Cases for what a server does: model shapes, huge pools, graphs, streams and many calls in one process."""

from collections.abc import Iterator

import torch

from pla._contract import Rule
from validation.harness.definitions import Case, Size
from validation.harness.layouts import side_by_side
from validation.prefill.options import checkpoints, has_initial_state, raw_gates, raw_qk, without
from validation.prefill.recipe import Recipe, case
from validation.prefill.values import correlated_keys, nan_tokens, scaled

LARGE = Size.LARGE

RAGGED = (1300, 547, 2048, 963, 271, 3063)

# H and HV before tensor parallelism. For GDN, 16/32 is Qwen3-Next and Qwen3.5, and the others are Qwen3.5.
MODEL_HEADS: dict[Rule, tuple[tuple[int, int], ...]] = {
    "gdn": ((16, 16), (16, 32), (16, 48), (16, 64)),
    "kda": ((32, 32), (96, 96)),
    "lightning": ((64, 64),),
}


def swept_lengths() -> Iterator[list[int]]:
    """200 token counts from 1 to about 20,000, in batches of 1 to 64."""
    for step in range(200):
        tokens, sequences = step + round(1.051**step), 1 + step * 27 % 64
        yield [(tokens + n) // sequences for n in range(sequences)]


def recompile_cases(rule: Rule) -> Iterator[Case]:
    base = Recipe(rule, lengths=(70, 5), rows=65)
    sweep = (base.but(lengths=lengths) for lengths in swept_lengths())
    yield case("serving/no-recompiles", base, *sweep, procedure="recompiles", size=LARGE, memory_gib=4)


def serving_cases(rule: Rule) -> Iterator[Case]:
    base = Recipe(rule)
    for group in (_call_sequences, _models, _limits, _graphs):
        yield from group(base)


def _as_a_model_calls(base: Recipe) -> Recipe:
    """Raw bf16 projections in packed buffers, with heads of long and of short memory."""
    if base.rule == "lightning":
        return base.but(side_by_side("q", "k", "v"))
    # KDA's g comes from a projection of its own, and beta from the one that also feeds it.
    gates = side_by_side("beta", gap=base.dims[0]) if base.rule == "kda" else side_by_side("g", "beta")
    packed = (side_by_side("q", "k", "v"), gates)
    return base.but(raw_gates(spread=1.5), raw_qk, *packed, gate_dtype=torch.bfloat16)


def _call_sequences(base: Recipe) -> Iterator[Case]:
    rewritten = (base.but(lengths=(64, 64)), base.but(lengths=(1, 127), slots=(0, 2)))
    yield case("serving/rewritten-metadata", *rewritten, procedure="rewrite", size=Size.TINY)
    plain = base.but(without("out"), lengths=(20, 5))
    half, wide = plain.but(dtype=torch.float16), plain.but(index_dtype=torch.int64)
    yield case("serving/alternating-dtypes", plain, half, wide, plain, half, wide, procedure="alternate")
    yield case("serving/side-stream", base.but(lengths=(300, 70)), procedure="side_stream")


def _models(base: Recipe) -> Iterator[Case]:
    model = _as_a_model_calls(base)
    yield case("model/small", model.but(heads=(2, 8), lengths=(200, 57)))
    for heads, value_heads in MODEL_HEADS[base.rule]:
        for ranks in (1, 2, 4, 8):
            sharded = model.but(heads=(heads // ranks, value_heads // ranks), lengths=RAGGED)
            yield case(f"model/{heads}-{value_heads}-tp{ranks}", sharded, size=LARGE, memory_gib=8 // ranks)

    heads, value_heads = MODEL_HEADS[base.rule][-1]
    whole, shard = (heads, value_heads), (heads // 8, value_heads // 8)
    long = base.but(heads=shard, lengths=(32768,))
    yield case("model/32k-tp1", model.but(heads=whole, lengths=(32768,)), size=LARGE, memory_gib=28)
    yield case("model/32k-tp8", model.but(heads=shard, lengths=(32768,)), size=LARGE, memory_gib=4)
    yield case("model/32k-tp8-slow-decay", long.but(scaled(g=0.001)), size=LARGE, memory_gib=4)
    yield case("model/32k-tp8-correlated", long.but(correlated_keys(0.03)), size=LARGE, memory_gib=4)
    mixed = model.but(heads=shard, lengths=(*range(1, 40), 9001, *range(120, 144)))
    yield case("model/one-long-among-short", mixed, size=LARGE, memory_gib=2)
    crowd = model.but(heads=(16, 32), lengths=RAGGED + (130, 1, 64) * 4)
    yield case("serving/races", crowd, procedure="races", size=LARGE, memory_gib=6)
    yield case("serving/races-few-heads", long.but(lengths=(8192,)), procedure="races", size=LARGE, memory_gib=2)


def _limits(base: Recipe) -> Iterator[Case]:
    wide = base.but(heads=(16, 32))
    # N * HV is past 65,535, the most that a grid's second or third axis can hold.
    yield case("limits/2050-sequences", wide.but(lengths=[1 + n % 5 for n in range(2050)]), size=LARGE, memory_gib=36)
    # Row 4096 starts at element 2 ** 31.
    far = wide.but(checkpoints([[64], [0]], [[4097], [0]]), lengths=(70, 5), slots=(4096, 1), rows=4098)
    yield case("limits/slot-4096", far, size=LARGE, memory_gib=28)
    # Even within one chunk, token 63 is more than 2 ** 31 elements from token 0.
    gap = 2**25 + 2**20
    apart = base.but(side_by_side("q", "k", "v", gap=gap), side_by_side("out", gap=gap), lengths=(65, 3))
    yield case("limits/huge-row-stride", apart, size=LARGE, memory_gib=26)


def _graphs(base: Recipe) -> Iterator[Case]:
    """Last, since a capture that fails can leave the process unfit for other cases."""
    captured = base.but(lengths=(128, 128), rows=4)
    shorter = captured.but(nan_tokens(70), lengths=(70, 0), spare_tokens=186, slots=(3, 0))
    padded = captured.but(lengths=(1, 255), slots=(-1, 3))
    larger = base.but(lengths=(700, 65, 1, 300))
    yield case("serving/graph", captured, shorter, padded, larger, procedure="graph")

    model = _as_a_model_calls(base).but(without("out"), heads=(2, 8), rows=8)

    def step(lengths: tuple[int, ...], slots: tuple[int, ...], positions: list[int], flags: list[int]) -> Recipe:
        saves = checkpoints([[position] for position in positions], [[5], [6], [7]])
        return model.but(
            saves, has_initial_state(*flags), lengths=lengths, slots=slots, spare_tokens=4096 - sum(lengths)
        )

    yield case(
        "serving/graph-of-a-model",
        step((1366, 1365, 1365), (0, 1, 2), [64, 0, 1344], [1, 1, 1]),
        step((4000, 1, 0), (4, 3, 0), [3968, 0, 0], [1, 0, 1]),
        step((3, 200, 65), (2, -1, 1), [0, 128, 64], [0, 1, 1]),
        model.but(lengths=RAGGED),
        procedure="graph",
        size=LARGE,
        memory_gib=2,
    )
