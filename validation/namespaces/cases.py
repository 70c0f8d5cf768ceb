"""Cases for the original PLA's functions. They are about conventions: the operators' own cases have the hard values."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from validation.harness.arguments import Arguments
from validation.harness.definitions import BaseRecipe, Case, Random, Size
from validation.harness.layouts import side_by_side
from validation.metrics import PREFILL_LIMIT, STEP_LIMIT
from validation.namespaces.recipes import (
    BF16,
    DIM,
    FlashKda,
    FlashQla,
    KLast,
    KLastPacked,
    Mega,
    MtpCommit,
    MtpVerify,
    PackedFlashQla,
    RawFlashQla,
    RecurrentKda,
    VLast,
    buffer,
    indices,
    reshaped,
)
from validation.prefill.options import given, without
from validation.prefill.values import scaled

TINY = Size.TINY
_VLLM = given(is_sglang=False)
_READ_ONLY = given(disable_state_update=True)
# Request 1 is empty, so request 2 has token 1, although there are as many tokens as requests.
_GAP = (1, 0, 1)
# Request 1 skips the state after its first token, request 2 is padding, and request 3 is empty.
_TABLE = ((1, 2, 3), (0, 4, 5), (0, 0, 0), (6, 0, 0))
_TABLE_LENGTHS, _ACCEPTED = (3, 2, 1, 0), (2, 3, 1, 1)


def _softplus(arguments: Arguments, random: Random) -> None:
    """Head 0 is above the threshold and head 1 below it."""
    arguments["dt_bias"][0], arguments["dt_bias"][1] = 4, -2
    arguments.update(softplus_beta=0.5, softplus_threshold=0.25, scale=0.3)


def case(name: str, recipe: BaseRecipe, size: Size = Size.SMALL, limit: float = STEP_LIMIT) -> Case:
    return Case(name, (recipe,), dict.fromkeys(("out", "state", "ring"), limit), size)


def prefill(name: str, recipe: BaseRecipe, size: Size = Size.SMALL) -> Case:
    return case(name, recipe, size, PREFILL_LIMIT)


def graph(recipe: BaseRecipe, other: BaseRecipe, limit: float = STEP_LIMIT) -> Case:
    """Captured on `recipe` and replayed on `other`."""
    return Case("serving/graph", (recipe, other, other), case("", recipe, limit=limit).limits, procedure="graph")


def k_last() -> Iterator[Case]:
    step, pool = KLast(packed=False, slots=(2, 0, -1)), "initial_state_source"
    yield case("step/sglang-padding", step, TINY)
    yield case("step/vllm-padding", step.but(_VLLM, buffer("out", 3, 1, 2, DIM, dtype=BF16)))
    yield case("step/softplus-and-scale", step.but(_softplus))
    yield case("step/no-norm", step.but(given(use_qk_l2norm_in_kernel=False), scaled(q=0.125, k=0.125)))
    yield case("step/kda", step.but(reshaped("a", 3, 1, 2 * DIM), kda=True))
    yield case("step/flat-pool", step.but(reshaped(pool, 4, -1), _longer_rows))
    yield case("step/pitched-pool", step.but(side_by_side(pool, gap=DIM)))
    yield case("offsets/one-each", KLast())
    yield case("offsets/read-only", KLast().but(_READ_ONLY))
    yield case("offsets/empty-request", KLast(lengths=_GAP, spare_tokens=1))
    yield case("tokens/batch", step.but(lengths=(3, 3, 3)))
    yield case("tokens/ragged", KLast(lengths=(4, 0, 2)))
    yield prefill("tokens/long-batch", step.but(lengths=(33, 33, 33)))
    yield prefill("tokens/long-read-only", KLast(lengths=(30, 0, 18)).but(_READ_ONLY, _VLLM))

    table = KLast(lengths=_TABLE_LENGTHS, slots=_TABLE, rows=7).but(_VLLM, indices(cache_steps_or_num_accept=_ACCEPTED))
    yield case("table/accepted", table.but(_READ_ONLY))
    yield case("table/no-counts", table.but(_READ_ONLY, given(cache_steps_or_num_accept=None)))
    yield case("table/final-write-wins", table)

    snapshots = "intermediate_states_buffer"
    chain = KLast(lengths=(3, 2, 3), slots=(2, 0, 3)).but(
        _READ_ONLY,
        buffer(snapshots, 3, 4, 2, DIM, DIM),
        indices(intermediate_state_indices=(2, 0, -1, 1)),
        given(cache_steps_or_num_accept=3),
    )
    yield case("snapshots/spare-steps", chain)
    yield case("snapshots/flat", chain.but(reshaped(snapshots, 12, 2, DIM, DIM)))
    yield case("snapshots/steps-inferred", chain.but(given(cache_steps_or_num_accept=None), lengths=(2, 2, 2)))
    yield case("snapshots/unused-by-vllm", chain.but(_VLLM))
    tree = chain.but(
        indices(retrieve_parent_token=((7, 0, 0), (-1, 0, 9), (-1, -1, 1)), intermediate_state_indices=(2, 0, 1))
    )
    yield case("snapshots/tree", tree)
    yield graph(tree, tree.but(lengths=(2, 3, 3), slots=(-1, 1, 2)).but(indices(retrieve_parent_token=[[0] * 3] * 3)))

    # More tokens than a window holds. Request 1 has holes, and writes one slot again and again.
    columns = (range(1, 35), [35, 0, 36, *[37] * 31], [0] * 34, [38] * 34)
    long_table = table.but(indices(cache_steps_or_num_accept=(34, 3, 1, 1)), slots=columns, rows=39)
    yield case("long-drafts/table", long_table.but(lengths=(34, 5, 1, 0)))
    long_chain = chain.but(buffer(snapshots, 3, 34, 2, DIM, DIM), given(cache_steps_or_num_accept=33))
    yield case("long-drafts/batch", long_chain.but(lengths=(33,) * 3, packed=False, kda=True))
    ladder = indices(retrieve_parent_token=[[-1, -1, *range(31)]] * 3, intermediate_state_indices=(2, 0, 1))
    long_tree = long_chain.but(ladder, lengths=(33, 2, 4), spare_tokens=1)
    yield case("long-drafts/tree", long_tree)
    yield replace(graph(long_tree, long_tree.but(lengths=(4, 33, 2), slots=(-1, 1, 2))), name="long-drafts/graph")


def _longer_rows(arguments: Arguments, random: Random) -> None:
    pool = arguments["initial_state_source"]
    arguments["initial_state_source"] = torch.cat([pool, random.normal(len(pool), DIM)], 1)


def k_last_packed() -> Iterator[Case]:
    step = KLastPacked(packed=False, slots=(2, 0, -1))
    yield case("step/sglang-padding", step.but(_softplus), TINY)
    yield case("step/kda-vllm-padding", step.but(_VLLM, kda=True))
    yield case("offsets/empty-request", KLastPacked(lengths=_GAP, spare_tokens=1))
    yield case("offsets/fewer-tokens", KLastPacked(lengths=_GAP))


def recurrent_kda() -> Iterator[Case]:
    plain = RecurrentKda(lengths=(2, 1, 3), heads=(2, 2), kda=True)
    yield case("slots/vllm-padding", plain)
    yield case("slots/sglang-padding", plain.but(given(is_sglang=True), buffer("out", 1, 6, 2, DIM, dtype=BF16)))
    table = plain.but(indices(num_accepted_tokens=_ACCEPTED), lengths=_TABLE_LENGTHS, slots=_TABLE, rows=7)
    yield case("table/bounded", table.but(given(lower_bound=-5.0, fuse_gate=True)))


def mega() -> Iterator[Case]:
    step = Mega(slots=(2, 0, -1), heads=(2, 2), kda=True)
    bounded = step.but(given(lower_bound=-5.0))
    yield case("step/bounded", bounded, TINY)
    yield case("step/no-epsilon", bounded.but(given(norm_eps=0.0), slots=(2, 0, 1)))
    yield case("step/bare", step.but(given(bias=None), without("output_gate", "norm_weight")))
    yield graph(bounded, bounded.but(slots=(-1, 3, 1)))


def v_last() -> Iterator[Case]:
    step = VLast(packed=False, slots=(2, 0, -1, 1))
    yield case("step/default-scale", step, TINY)
    yield case("step/softplus-and-scale", step.but(_softplus))
    yield case("offsets/empty-request", VLast(lengths=_GAP, spare_tokens=1))


def v_last_forward() -> Iterator[Case]:
    yield case("step/softplus-and-scale", VLast(packed=False).but(_softplus))
    yield case("offsets/empty-request", VLast(lengths=_GAP, spare_tokens=1).but(_softplus))


def _output_norm(arguments: Arguments, random: Random) -> None:
    gate = random.normal(*arguments["x_v"].shape).to(BF16)
    arguments.update(onorm_gate=gate, onorm_weight=1 + 0.25 * random.normal(DIM), onorm_eps=1e-3)


def mtp_verify() -> Iterator[Case]:
    chain = MtpVerify(lengths=(4, 4, 4), slots=(2, 0, -1), heads=(2, 2), kda=True)
    yield case("chain/padding", chain, TINY)
    yield case("chain/norm", chain.but(_output_norm, given(scale=0.3), buffer("out", 1, 12, 2, DIM, dtype=BF16)))
    yield case("chain/32-tokens", chain.but(lengths=(32, 32), slots=(2, 0)))
    yield graph(chain, chain.but(slots=(-1, 3, 1)))


def mtp_commit() -> Iterator[Case]:
    plain = MtpCommit(lengths=(3, 4, 2, 0), slots=(2, 0, -1, 1), rows=6, heads=(2, 2))
    # The windows follow their own steps: request 1 keeps its old one, and request 3 gets one with nothing accepted.
    tracked = plain.but(
        indices(mamba_track_indices=(4, 5, -1, 3), mamba_steps_to_track=(1, 3, -1, 2)),
        indices(last_correct_step_indices=(1, -1, 0, 3)),
    )
    yield case("commit/plain", plain, TINY)
    yield case("commit/tracked", tracked)
    yield case("commit/null-block-0", tracked.but(given(null_block_id=0), indices(last_correct_step_indices=[1] * 4)))
    low_tracks = indices(mamba_track_indices=(4, 0, -1, 5))
    yield case("commit/null-block-2", tracked.but(given(null_block_id=2), low_tracks, slots=(2, 3, -1, 1)))
    width_dim = tracked.but(given(conv_state_layout="width_dim"), window_shape=(3, DIM))
    yield case("commit/two-convs-width-dim", width_dim.but(convs=2))
    yield case("commit/shared-keys", tracked.but(heads=(2, 4), convs=0))
    yield graph(tracked, tracked.but(lengths=(2, 4, 1, 1), slots=(0, 1, -1, 2)))


def flashqla() -> Iterator[Case]:
    plain = FlashQla(lengths=(33, 20), rows=3, spare_tokens=3)
    hints = given(auto_cp=False, overlap_warmup_threshold=-10.0, raw_cu_seqlens=(0, 33, 53))
    yield prefill("states/v-last", plain.but(hints, given(scale=0.3)), TINY)
    yield prefill("states/only-read", plain.but(given(output_final_state=False)))
    yield prefill("states/from-zero", plain.but(without("initial_state")))
    yield prefill("states/bf16", plain.but(given(final_state_dtype=BF16), lengths=(40,), spare_tokens=0, packed=False))
    raw = RawFlashQla(lengths=(33, 20), slots=(2, 0), spare_tokens=3)
    yield prefill("pool/gathered", raw)
    yield prefill("pool/no-final-state", raw.but(given(output_final_state=False)))
    yield graph(raw, raw.but(lengths=(17, 36), slots=(1, 3)), PREFILL_LIMIT)


def flashqla_packed() -> Iterator[Case]:
    raw = PackedFlashQla(lengths=(33, 20), slots=(2, 0), spare_tokens=3)
    yield prefill("pool/gathered", raw.but(given(scale=0.3)))
    yield prefill("pool/no-final-state", raw.but(given(output_final_state=False)))


def flashkda() -> Iterator[Case]:
    plain = FlashKda(lengths=(33, 20), rows=2, spare_tokens=3, heads=(2, 2), kda=True)
    final = buffer("final_state", 2, 2, DIM, DIM)
    yield prefill("states/both", plain.but(final))
    yield prefill("states/only-read", plain.but(given(scale=0.3, lower_bound=-2.0)))
    yield prefill("states/from-zero", plain.but(without("initial_state"), final))
    yield prefill("pool/in-place", plain.but(indices(state_indices=(2, 0)), rows=4, state="state_pool"), TINY)
