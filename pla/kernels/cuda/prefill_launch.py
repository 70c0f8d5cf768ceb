"""Hands a prefill call to `csrc/prefill/`."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from pla._contract import PrefillCall
from pla.kernels.cuda import abi, scratch
from pla.kernels.cuda.alignment import has_aligned_rows, is_aligned_pool, misaligned
from pla.kernels.cuda.build import Library
from pla.kernels.cuda.launcher import Launcher
from pla.kernels.cuda.variants import ACTIVATION_TYPES, head_size_refusal
from pla.kernels.devices import describe
from pla.kernels.dtypes import float64_refusal, without_float64_gates

CHUNK = 64
# The build checks these three.
RECORD_BYTES = 86016  # KDA's scratch for a chunk of a value head
WORKSPACE_BYTES = 34 << 20  # a planned call's scratch
MOST_PLANNED_SEQUENCES = 8192
_SIZES = (
    f"PLA_RECORD_BYTES={RECORD_BYTES}",
    f"PLA_WORKSPACE_BYTES={WORKSPACE_BYTES}",
    f"PLA_MOST_PLANNED_SEQUENCES={MOST_PLANNED_SEQUENCES}",
)

_RULES = {"gdn": "kGdn", "kda": "kKda", "lightning": "kLightning"}
# Heads for each multiprocessor. Half a head takes less time for a chunk, but needs it prepared all the same, so this
# pays only where multiprocessors would be idle. For KDA those then do the preparing, which pays for longer.
_HALF_HEADS_UP_TO = {"gdn": 1 / 2, "kda": 2 / 3, "lightning": 1 / 2}
_PLANNED_FROM = 1025  # tokens. With fewer, a plan could not win back its own time
_SPLITS_WIN_FROM = 16384  # tokens. From here, with very few heads, splitting beats half heads however slow the decay

LAUNCHERS = {
    (rule, dtype): Launcher(
        Library(
            f"prefill-{rule}-{name}",
            "prefill/kernel.cu",
            (f"PLA_RULE={constant}", f"PLA_ELEMENT={element}", *_SIZES),
        )
    )
    for rule, constant in _RULES.items()
    for dtype, (name, element) in ACTIVATION_TYPES.items()
}

# The arguments are the operands, which `prefill_relaunch` packs once for each kind of call, the scratch, and the plan.
OPERANDS = abi.layout(
    **dict.fromkeys(("q", "k", "v", "out"), abi.view_layout(2)),
    g=abi.view_layout(3),
    beta=abi.view_layout(2),
    **dict.fromkeys(("cu_seqlens", "has_initial_state"), abi.view_layout(1)),
    **dict.fromkeys(("initial", "final", "checkpoint"), abi.ROWS),
    checkpoint_positions=abi.view_layout(2),
    gate=abi.GATE,
)
_SCRATCH = abi.layout(**dict.fromkeys(("records", "workspace"), "Q"))
_PLAN = abi.layout(
    **dict.fromkeys(("tokens", "sequences", "heads", "value_heads", "checkpoint_entries"), "q"),
    **dict.fromkeys(("normalize_qk", "batch_invariant"), "q"),
    scale="d",
    **dict.fromkeys(("multiprocessors", "half_heads", "team"), "q"),
)
ARGUMENTS = OPERANDS | _SCRATCH | _PLAN
_pack_operands, _pack_scratch, _pack_plan = (abi.packer(part).pack for part in (OPERANDS, _SCRATCH, _PLAN))


class Setup(NamedTuple):
    """All that a launch depends on, besides its operands and its counts of tokens and sequences."""

    launcher: Launcher
    device_index: int
    multiprocessors: int
    rule: str
    heads: int
    value_heads: int
    checkpoint_entries: int
    normalize_qk: bool
    batch_invariant: bool
    scale: float


def declines(call: PrefillCall) -> str | None:
    if call.q.dtype not in ACTIVATION_TYPES:
        return f"it takes bf16 or fp16 activations, got {call.q.dtype}"
    if reason := head_size_refusal(call.q.shape[2], call.v.shape[2]):
        return reason
    for name, tensor in (("q", call.q), ("k", call.k), ("v", call.v)):
        if not has_aligned_rows(tensor):
            return misaligned(name, tensor)
    if call.rule == "kda" and not has_aligned_rows(call.g):
        return misaligned("g", call.g)
    pools = (("state", call.initial.pool), ("final_state", call.final.pool), ("checkpoints.pool", call.checkpoint.pool))
    for name, pool in pools:
        if pool is not None and not is_aligned_pool(pool):
            return misaligned(name, pool)
    return float64_refusal(call)


def load(call: PrefillCall) -> None:
    LAUNCHERS[call.rule, call.q.dtype].load()


def run(call: PrefillCall) -> None:
    if not has_aligned_rows(call.out):
        aligned = call.out.new_empty(call.out.shape)
        run(replace(call, out=aligned))
        call.out.copy_(aligned)
        return

    call = without_float64_gates(call)
    launch(setup_of(call), pack_operands(call), call.q.shape[0], call.sequences)


def setup_of(call: PrefillCall) -> Setup:
    q, positions = call.q, call.checkpoint_positions
    return Setup(
        LAUNCHERS[call.rule, q.dtype], q.device.index, describe(q.device).multiprocessors,
        call.rule, q.shape[1], call.v.shape[1], 0 if positions is None else positions.shape[1],
        call.normalize_qk, call.batch_invariant, call.scale,
    )  # fmt: skip


def pack_operands(call: PrefillCall) -> bytes:
    """Nothing here may depend on the counts of tokens and sequences."""
    g = call.g.expand(2, -1) if call.rule == "lightning" else call.g  # with a token stride of 0
    return _pack_operands(
        *abi.view(call.q, 2),
        *abi.view(call.k, 2),
        *abi.view(call.v, 2),
        *abi.view(call.out, 2),
        *abi.view(g, 3),
        *abi.view(call.beta, 2),
        *abi.view(call.cu_seqlens, 1),
        *abi.view(call.has_initial_state, 1),
        *abi.rows(call.initial),
        *abi.rows(call.final),
        *abi.rows(call.checkpoint),
        *abi.view(call.checkpoint_positions, 2),
        *abi.gate(call.gate),
    )


def launch(setup: Setup, operands: bytes, tokens: int, sequences: int) -> None:
    """Every call comes through here, so it reads no tensor and makes none."""
    workspace_bytes, record_bytes, plan = _plan(setup, tokens, sequences)
    device, size = setup.device_index, workspace_bytes + record_bytes
    address = scratch.allocate(size, device) if size else 0
    try:
        places = _pack_scratch(address + workspace_bytes if record_bytes else 0, address if workspace_bytes else 0)
        setup.launcher(operands + places + plan, device)
    finally:
        if size:
            scratch.release(address)


@lru_cache(maxsize=64)  # a model's layers ask for the same
def _plan(setup: Setup, tokens: int, sequences: int) -> tuple[int, int, bytes]:
    """The bytes of the workspace and of the records, and the packed plan."""
    rule, value_heads = setup.rule, setup.value_heads
    multiprocessors = setup.multiprocessors & ~1  # blocks may come in pairs
    half_heads = sequences * value_heads <= _HALF_HEADS_UP_TO[rule] * multiprocessors
    planned = tokens >= _PLANNED_FROM and 0 < sequences <= MOST_PLANNED_SEQUENCES
    planned = planned and not (setup.batch_invariant and half_heads)
    if planned and rule == "kda" and tokens >= _SPLITS_WIN_FROM and 8 * value_heads <= multiprocessors:
        half_heads = False  # which spares the records
    records = (tokens // CHUNK + sequences) * value_heads if half_heads and rule == "kda" else 0
    team = _team(setup.heads, value_heads, multiprocessors) if planned else 1
    counts = (tokens, sequences, setup.heads, value_heads, setup.checkpoint_entries)
    options = (setup.normalize_qk, setup.batch_invariant, setup.scale)
    plan = _pack_plan(*counts, *options, multiprocessors, half_heads, team)
    return WORKSPACE_BYTES if planned else 0, records * RECORD_BYTES, plan


def _team(heads: int, value_heads: int, multiprocessors: int) -> int:
    """How many value heads a plan keeps in step. A larger team saves no more, and is likelier to have a slow head.

    Those of one key head share q and k in L2, and any two seem to share an instruction cache.
    """
    group = value_heads // heads
    if group % 6 == 3 and multiprocessors % 3 == 0:
        return 3
    return 1 if value_heads % 2 else 2
