"""The problem behind a row of a verify grid: its inputs, its right answers and its least work."""

import math
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

import pla.reference
from pla._options import Gate, Records
from validation.bench import decode_problem
from validation.bench.decode_problem import Problem, judge_against, make_gate, random_source, split_qkv
from validation.bench.grid import Judge, Result, Work
from validation.bench.shapes import HEAD_DIM, Batch, Heads

Rule = Literal["gdn", "kda"]
Form = Literal["table", "snapshots", "replay", "folded"]

WINDOW = 4
CHECKED_STEPS = 2  # the second shows what the first has kept


@dataclass(frozen=True)
class VerifyInputs:
    """One layer. Those of a chain differ only in `layer`. Contenders take turns on the memory and the records."""

    rule: Rule
    heads: Heads
    packed: Tensor  # [T, C] bf16: q, k and v
    unpacked: tuple[Tensor, ...]  # contiguous copies of q, k and v, for peers that cannot read them in place
    g: Tensor  # [T, HV] or [T, HV, K] bf16, raw
    beta: Tensor  # [T, HV] bf16, raw
    gate: Gate
    start: Tensor  # [N, HV, V, K] fp32: the state at the start; only read
    cu_seqlens: Tensor  # [N + 1] int32
    accepted: Tensor  # [N] int32: 1 to WINDOW in turn, the same in every step
    slots: Tensor  # [N] int32: 1 to N, since vLLM reserves row 0
    table: Tensor  # [N, WINDOW] int32: the rows of `window_states`
    out: Tensor  # [T, HV, V] bf16
    memory: Tensor  # [layers, 1 + N + T, HV, V, K]
    records: Records  # [layers, 1 + N, ...]
    layer: int = 0

    @property
    def pools(self) -> Tensor:
        """Of all layers, without the rows of the drafts."""
        return self.memory[:, : len(self.start) + 1]

    @property
    def window_states(self) -> Tensor:
        """`[T, HV, V, K]`: room for the state after each token."""
        return self.memory[self.layer, len(self.start) + 1 :]

    @property
    def last_accepted(self) -> Tensor:
        """The token that each request continues from."""
        return (self.cu_seqlens[:-1] + self.accepted - 1).long()

    def fresh_pool(self) -> Tensor:
        pool = self.pools[self.layer]
        pool[1:] = self.start
        self.window_states.zero_()  # or another contender's right answer would still be there
        return pool

    def fresh_table_pool(self) -> Tensor:
        self.window_states.zero_()[self.last_accepted] = self.start
        return self.memory[self.layer]

    def fresh_records(self) -> Records:
        """Entries that change nothing."""
        records = self.records.layer(self.layer)
        records.keys.zero_()
        records.values.zero_()
        records.decays.fill_(1)
        return records


def make_inputs(rule: Rule, heads: Heads, batch: Batch, device: torch.device) -> VerifyInputs:
    randn, count = random_source(device), partial(torch.arange, dtype=torch.int32, device=device)
    requests, tokens = batch.tokens, batch.tokens * WINDOW
    packed, gate = randn(tokens, heads.channels), make_gate(rule, heads, randn)
    start = randn(requests, heads.value, HEAD_DIM, HEAD_DIM, size=0.1, dtype=torch.float32)
    g = randn(tokens, heads.value)
    if rule == "kda":
        # vLLM 0.35 steps through KDA's g by HV and not HV * K, so it is right only if a request's g has one value.
        g = randn(requests).repeat_interleave(WINDOW * heads.value * HEAD_DIM).view(tokens, heads.value, HEAD_DIM)
    memory, records = _allocate(rule, start, layers=1)
    return VerifyInputs(
        rule,
        heads,
        packed=packed,
        unpacked=tuple(x.clone(memory_format=torch.contiguous_format) for x in split_qkv(packed, heads)),
        g=g,
        beta=randn(tokens, heads.value),
        gate=gate,
        start=start,
        cu_seqlens=count(requests + 1) * WINDOW,
        accepted=count(requests) % WINDOW + 1,
        slots=count(requests) + 1,
        table=count(tokens).view(requests, WINDOW) + requests + 1,
        out=packed.new_empty((tokens, heads.value, HEAD_DIM)),
        memory=memory,
        records=records,
    )


def _allocate(rule: Rule, start: Tensor, layers: int) -> tuple[Tensor, Records]:
    memory = start.new_zeros((layers, 1 + len(start) * (1 + WINDOW), *start.shape[1:]))
    return memory, Records.for_pool(memory[:, : len(start) + 1], rule, WINDOW)


def make_layers(x: VerifyInputs, state_bytes: int) -> list[VerifyInputs]:
    """The chain is a loop, and starts at the last layer: the first call is the checked one, and a commit follows it."""
    layers = max(math.ceil(state_bytes / x.start.nbytes), 2)
    memory, records = _allocate(x.rule, x.start, layers)
    return [replace(x, memory=memory, records=records, layer=layer % layers) for layer in range(-1, layers - 1)]


def bind_operator(
    operators: ModuleType, x: VerifyInputs, packed: Tensor, pool: Tensor, **options: Any
) -> partial[Tensor]:
    """The verify of `pla.kernels` or `pla.reference`."""
    options |= {"window": WINDOW, "cu_seqlens": x.cu_seqlens, "gate": x.gate, "normalize_qk": True}
    return partial(getattr(operators, f"{x.rule}_verify"), *split_qkv(packed, x.heads), x.g, x.beta, pool, **options)


def _solve(x: VerifyInputs, start: Tensor) -> Result:
    """One step, with the state after each token."""
    states = start.new_empty((len(start), WINDOW, *start.shape[1:]))
    return Result(bind_operator(pla.reference, x, x.packed.float(), start, snapshots=states)(), states.flatten(0, 1))


def make_judge(form: Form, x: VerifyInputs) -> Judge:
    first = _solve(x, x.start)
    if form == "snapshots":
        return judge_against(first)  # nothing copies the accepted one, so each step starts from the same state
    committed = first.state[x.last_accepted]
    out, states = _solve(x, committed)
    if form == "table":
        return judge_against(Result(out, states))
    return judge_against(Result(out, committed if form == "folded" else states[x.last_accepted]))


def kept_bytes(form: Form, x: VerifyInputs) -> int:
    """What a layer keeps between steps, beyond one state for each request."""
    if form in ("table", "snapshots"):
        return x.window_states.nbytes - (x.start.nbytes if form == "table" else 0)
    return sum(buffer[0, 1:].nbytes for buffer in (x.records.keys, x.records.values, x.records.decays))


def work(rule: Rule, heads: Heads, batch: Batch) -> Work:
    """The window's activations, and the state once each way."""
    state_bytes = 2 * batch.tokens * heads.value * HEAD_DIM**2 * torch.float32.itemsize
    activation_bytes = decode_problem.work(Problem(rule), heads, batch).bytes_moved - state_bytes
    return Work(WINDOW * activation_bytes + state_bytes, flops=0)
