"""Edits that add or remove optional arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pla.reference import Checkpoints, Gate
from validation.harness.arguments import Arguments, poisoned
from validation.harness.definitions import Edit, Random
from validation.prefill.values import normal


def given(**values: object) -> Edit:
    return lambda arguments, random: arguments.update(values)


def changed(bundle: str, **fields: object) -> Edit:
    return lambda arguments, random: arguments.update({bundle: replace(arguments[bundle], **fields)})


def without(*names: str) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for name in names:
            del arguments[name]

    return edit


def has_initial_state(*flags: int) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        arguments["has_initial_state"] = torch.tensor(flags, dtype=torch.bool, device=random.device)

    return edit


def offsets(*values: int) -> Edit:
    return lambda arguments, random: arguments.update(cu_seqlens=arguments["cu_seqlens"].new_tensor(values))


def final_slots(*rows: int) -> Edit:
    return lambda arguments, random: arguments.update(final_slots=_indices(arguments, rows))


def final_state(rows: int, dtype: torch.dtype = torch.float32) -> Edit:
    return lambda arguments, random: arguments.update(final_state=_empty_pool(arguments, rows, dtype))


def checkpoints(
    positions: Sequence[Sequence[int]],
    slots: Sequence[Sequence[int]],
    side_rows: int | None = None,
    dtype: torch.dtype = torch.float32,
) -> Edit:
    """Into a side buffer of `side_rows` rows, or else into the state pool."""

    def edit(arguments: Arguments, random: Random) -> None:
        pool = arguments["state"] if side_rows is None else _empty_pool(arguments, side_rows, dtype)
        arguments["checkpoints"] = Checkpoints(pool, _indices(arguments, positions), _indices(arguments, slots))

    return edit


def raw_gates(
    a_log: float = -2.0,
    dt_bias: float = -1.0,
    spread: float = 0.5,
    dtype: torch.dtype = torch.float32,
    **gate_options: Any,
) -> Edit:
    """Normal logits, and a `Gate` whose parameters lie about these means. The defaults decay by about 5% a token."""

    def edit(arguments: Arguments, random: Random) -> None:
        normal(1.0, "g", "beta")(arguments, random)
        shape = arguments["g"].shape[1:]
        rates, biases = a_log + spread * random.normal(shape[0]), dt_bias + spread * random.normal(*shape)
        arguments["gate"] = Gate(rates.to(dtype), biases.to(dtype), **gate_options)

    return edit


def raw_qk(arguments: Arguments, random: Random) -> None:
    normal(1.0, "q", "k")(arguments, random)
    arguments["normalize_qk"] = True


def _indices(arguments: Arguments, values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=arguments["slots"].dtype, device=arguments["q"].device)


def _empty_pool(arguments: Arguments, rows: int, dtype: torch.dtype) -> Tensor:
    q, v = arguments["q"], arguments["v"]
    return poisoned((rows, *v.shape[1:], q.shape[2]), dtype, q.device)
