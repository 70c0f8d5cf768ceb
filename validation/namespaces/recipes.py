"""Arguments as the original PLA's callers pass them. A buffer that a call fills starts as NaN."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize

from validation.harness.arguments import Arguments, poisoned
from validation.harness.definitions import BaseRecipe, Edit, Random
from validation.prefill.recipe import STATE_SIZE

DIM = 128
BF16 = torch.bfloat16


def indices(**values: Sequence[Any]) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        arguments.update({name: _int32(random, entries) for name, entries in values.items()})

    return edit


def buffer(name: str, *shape: int, dtype: torch.dtype = torch.float32) -> Edit:
    return lambda arguments, random: arguments.update({name: poisoned(shape, dtype, random.device)})


def reshaped(name: str, *shape: int) -> Edit:
    return lambda arguments, random: arguments.update({name: arguments[name].view(shape)})


def _int32(random: Random, values: Sequence[Any]) -> Tensor:
    return torch.tensor(list(values), dtype=torch.int32, device=random.device)


@dataclass(frozen=True)
class Requests(BaseRecipe):
    lengths: Sequence[int] = (1, 1, 1)
    slots: Sequence[Any] = (2, 0, 3)  # or a table
    rows: int = 4
    packed: bool = True  # with offsets, or else a batch of equal lengths
    spare_tokens: int = 0  # past the last offset
    heads: tuple[int, int] = (1, 2)  # H, HV
    kda: bool = False

    @property
    def tokens(self) -> int:
        return sum(self.lengths) + self.spare_tokens

    def projections(self, random: Random, *names: str) -> Arguments:
        """q, k and v as `[B, T, heads, dim]`, which are slices of one buffer."""
        batch, (heads, value_heads) = 1 if self.packed else len(self.lengths), self.heads
        packed = random.normal(batch, self.tokens // batch, 2 * heads + value_heads, DIM).to(BF16)
        return dict(zip(names or "qkv", packed.tensor_split([heads, 2 * heads], 2), strict=True))

    def gates(self, random: Random, decay: str, beta: str, *leading: int) -> Arguments:
        """Raw gates that decay by a few percent a token. KDA's `dt_bias` is flat, as a model has it."""
        heads = self.heads[1]
        shape = (heads, DIM) if self.kda else (heads,)
        return {
            decay: random.normal(*leading, self.tokens, *shape).to(BF16),
            beta: random.normal(*leading, self.tokens, heads).to(BF16),
            "A_log": 0.5 * random.normal(heads) - 2,
            "dt_bias": 0.5 * random.normal(*shape).flatten() - 1,
        }

    def pool(self, random: Random, *leading: int) -> Tensor:
        return STATE_SIZE * random.normal(*leading, self.rows, self.heads[1], DIM, DIM)

    def offsets(self, random: Random) -> Tensor | None:
        return _int32(random, [0, *accumulate(self.lengths)]) if self.packed else None

    def output(self, random: Random, *leading: int) -> Tensor:
        return poisoned((*leading, self.heads[1], DIM), BF16, random.device)

    def k_last(self, random: Random) -> Arguments:
        """What the plain and the packed function share."""
        return self.gates(random, "a", "b") | {
            "softplus_beta": 1.0,
            "softplus_threshold": 20.0,
            "initial_state_source": self.pool(random),
            "initial_state_indices": _int32(random, self.slots),
            "scale": None,
            "use_qk_l2norm_in_kernel": True,
            "cu_seqlens": self.offsets(random),
            "is_kda": self.kda,
        }


class KLast(Requests):
    def ordinary(self, random: Random) -> Arguments:
        unused = ("intermediate_states_buffer", "intermediate_state_indices", "cache_steps_or_num_accept")
        plain = dict.fromkeys((*unused, "retrieve_parent_token")) | {"disable_state_update": False}
        return self.k_last(random) | self.projections(random) | plain


class KLastPacked(Requests):
    def ordinary(self, random: Random) -> Arguments:
        arguments, channels = self.k_last(random), (2 * self.heads[0] + self.heads[1]) * DIM
        return arguments | {
            "mixed_qkv": random.normal(self.tokens, channels + DIM).to(BF16)[:, :channels],
            "a": arguments["a"].flatten(1),
            "out": self.output(random, self.tokens, 1),
        }


class RecurrentKda(Requests):
    def ordinary(self, random: Random) -> Arguments:
        rest = {"lower_bound": None, "initial_state": self.pool(random), "cu_seqlens": self.offsets(random)}
        gates = self.gates(random, "raw_g", "raw_beta", 1)
        return self.projections(random) | gates | rest | {"ssm_state_indices": _int32(random, self.slots)}


class Mega(Requests):
    def ordinary(self, random: Random) -> Arguments:
        arguments, width = self.gates(random, "raw_g", "raw_beta", 1), self.heads[1] * DIM
        arguments["a_log"] = arguments.pop("A_log")
        return arguments | {
            "x": random.normal(self.tokens, 3 * width).to(BF16),
            "weight": 0.5 * random.normal(3, 4, width),
            "bias": 0.25 * random.normal(3 * width),
            "conv_state": random.normal(self.rows, 3, 3 * width).to(BF16).mT,
            "state_indices": _int32(random, self.slots),
            "state": self.pool(random),
            "out": self.output(random, 1, self.tokens),
            "output_gate": random.normal(1, self.tokens, self.heads[1], DIM).to(BF16),
            "norm_weight": 1 + 0.25 * random.normal(DIM),
        }


class VLast(Requests):
    def ordinary(self, random: Random) -> Arguments:
        arguments = self.projections(random) | self.gates(random, "a", "b")
        sizes = {"T": arguments["q"].shape[1], "B": len(self.lengths), "K": DIM, "V": DIM}
        sizes["H"], sizes["HV"] = self.heads
        return (arguments | sizes) | {
            "o": self.output(random, *arguments["v"].shape[:2]),
            "h0_source": self.pool(random),
            "h0_indices": _int32(random, self.slots),
            "cu_seqlens": self.offsets(random),
            "use_initial_state": True,
            "use_qk_l2norm_in_kernel": True,
            "is_varlen": self.packed,
        }


class MtpVerify(Requests):
    """The convolution's states and windows are slices of SGLang's, which have their channels last."""

    def ordinary(self, random: Random) -> Arguments:
        arguments = self.projections(random, "x_q", "x_k", "x_v") | self.gates(random, "g", "beta", 1)
        heads, requests, steps = self.heads[1], len(self.lengths), min(max(self.lengths) + 1, 32)
        states = random.normal(self.rows, 3, 3 * heads * DIM).to(BF16).mT.chunk(3, 1)
        windows = poisoned((requests + 1, steps, 3, 3 * heads * DIM), BF16, random.device).mT.chunk(3, 2)
        for part, state, window in zip("qkv", states, windows, strict=True):
            weight = 0.5 * random.normal(heads * DIM, 4)
            arguments |= {f"w_{part}": weight, f"cs_{part}": state, f"intermediate_conv_{part}": window}
        for name, dtype in (("rawk", BF16), ("rawv", BF16), ("g", torch.float32)):
            arguments[f"replayssm_{name}"] = poisoned((self.rows, heads, steps, DIM), dtype, random.device)
        return arguments | {
            "replayssm_beta": poisoned((self.rows, heads, steps), torch.float32, random.device),
            "recurrent_state": self.pool(random),
            "ssm_state_indices": _int32(random, self.slots),
            "intermediate_state_indices": _int32(random, range(requests, -1, -1)),  # one more than it needs
            "cu_seqlens": self.offsets(random),
            "lower_bound": -5.0,
        }


@dataclass
class SpecState:
    temporal: Tensor
    replayssm_rawk: Tensor
    replayssm_rawv: Tensor
    replayssm_g: Tensor
    replayssm_beta: Tensor
    conv: list[Tensor]
    intermediate_conv_window: list[Tensor]


@dataclass(frozen=True)
class MtpCommit(Requests):
    """`lengths` are the accepted counts."""

    convs: int = 1
    window_shape: tuple[int, int] = (DIM, 3)

    def ordinary(self, random: Random) -> Arguments:
        layers, steps, requests = 2, 4, len(self.lengths)
        entries = (layers, self.rows, self.heads[1], steps)
        spec_state = SpecState(
            self.pool(random, layers),
            random.normal(layers, self.rows, self.heads[0], steps, DIM).to(BF16),
            random.normal(*entries, DIM).to(BF16),
            random.uniform(-0.5, 0, *entries, DIM),
            random.uniform(0, 1, *entries),
            [random.normal(layers, self.rows, *self.window_shape).to(BF16) for _ in range(self.convs)],
            [random.normal(layers, requests, steps, *self.window_shape).to(BF16) for _ in range(self.convs)],
        )
        return {
            "spec_state": spec_state,
            "state_batch_indices": _int32(random, self.slots),
            "accept_lens": _int32(random, self.lengths),
            "last_correct_step_indices": _int32(random, [length - 1 for length in self.lengths]),
        }


class FlashQla(Requests):
    """Activated gates and unit keys."""

    def ordinary(self, random: Random) -> Arguments:
        q, k, v = self.projections(random).values()
        return {
            "q": normalize(q.float(), dim=-1).to(BF16),
            "k": normalize(k.float(), dim=-1).to(BF16),
            "v": v.contiguous(),
            "g": logsigmoid(random.normal(*v.shape[:3])) / 16,
            "beta": random.normal(*v.shape[:3]).sigmoid(),
            "initial_state": self.pool(random),
            "cu_seqlens": self.offsets(random),
        }


class RawFlashQla(Requests):
    """Raw gates and an indexed pool."""

    def ordinary(self, random: Random) -> Arguments:
        return self.inputs(random) | {
            "initial_state": self.pool(random),
            "initial_state_indices": _int32(random, self.slots),
            "cu_seqlens": self.offsets(random),
            **self.gates(random, "raw_gate_a", "raw_beta_b"),
        }

    def inputs(self, random: Random) -> Arguments:
        return self.projections(random) | {"g": None, "beta": None, "normalize_qk": True}


class PackedFlashQla(RawFlashQla):
    def inputs(self, random: Random) -> Arguments:
        channels = (2 * self.heads[0] + self.heads[1]) * DIM
        packed = random.normal(self.tokens, channels + DIM).to(BF16)[:, :channels]
        return {"packed_qkv": packed, "num_qk_heads": self.heads[0], "num_v_heads": self.heads[1]}


@dataclass(frozen=True)
class FlashKda(Requests):
    state: str = "initial_state"  # the argument that gets the pool

    def ordinary(self, random: Random) -> Arguments:
        arguments = {name: x[0] for name, x in self.projections(random).items()} | self.gates(random, "g", "beta")
        return arguments | {
            # Far below zero, so that the bounded gate leaves some of the starting state.
            "A_log": arguments["A_log"] + 2,
            "dt_bias": arguments["dt_bias"].view(-1, DIM) - 5,
            "out": self.output(random, self.tokens),
            "cu_seqlens": self.offsets(random),
            self.state: self.pool(random),
        }
