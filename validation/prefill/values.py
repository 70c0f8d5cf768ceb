"""Edits that change a recipe's numbers. They work in place, so dtypes and layouts stay."""

import math
from typing import Any

import torch
from torch.nn.functional import normalize

from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import Edit, Random

NAN = math.nan


def scaled(at: Any = ..., **factors: float) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for name, factor in factors.items():
            named_tensors(arguments)[name][at] *= factor

    return edit


def filled(at: Any = ..., **values: float) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for name, value in values.items():
            named_tensors(arguments)[name][at] = value

    return edit


def uniform(name: str, low: float, high: float) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        arguments[name].copy_(random.uniform(low, high, *arguments[name].shape))

    return edit


def normal(size: float, *names: str) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for name in names:
            arguments[name].copy_(size * random.normal(*arguments[name].shape))

    return edit


def decay_rates(*rates: float) -> Edit:
    """Scales each value head's log decay to a mean of `-rate` for a token."""

    def edit(arguments: Arguments, random: Random) -> None:
        g = arguments["g"]
        for head, rate in zip(g.unbind(min(g.dim() - 1, 1)), rates, strict=True):
            head.div_(head.mean()).mul_(-rate)

    return edit


def nan_tokens(begin: int, end: int | None = None) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        for name in ("q", "k", "v", "g", "beta"):
            # Lightning has no beta, and its g has no token axis.
            if name in arguments and arguments[name].dim() > 1:
                arguments[name][begin:end] = NAN

    return edit


def correlated_keys(noise: float) -> Edit:
    """One key for each head plus this much noise, written with a beta in [0.85, 1] into a zero state."""

    def edit(arguments: Arguments, random: Random) -> None:
        k = arguments["k"]
        k.copy_(normalize(random.normal(*k.shape[1:]) + noise * random.normal(*k.shape), dim=-1))
        # What a random state holds in the other directions would dilute the error.
        arguments["state"].zero_()
        if "beta" in arguments:
            uniform("beta", 0.85, 1.0)(arguments, random)

    return edit


def periodic_keys(*periods: int) -> Edit:
    """Key head h repeats its first `periods[h]` keys, written with a beta in [0.85, 1] into a zero state."""

    def edit(arguments: Arguments, random: Random) -> None:
        k = arguments["k"]
        tokens = torch.arange(len(k), device=k.device)
        for head, period in zip(k.unbind(1), periods, strict=True):
            head.copy_(head[tokens % period])
        arguments["state"].zero_()
        uniform("beta", 0.85, 1.0)(arguments, random)

    return edit


def repeated_key(begin: int, end: int, beta: float) -> Edit:
    """These tokens all have the key of the first."""

    def edit(arguments: Arguments, random: Random) -> None:
        arguments["k"][begin + 1 : end] = arguments["k"][begin]
        arguments["beta"][begin:end] = beta

    return edit


def one_hot_keys(arguments: Arguments, random: Random) -> None:
    """Token t writes column t of the state, so that no entry is a sum whose roundings could average out."""
    k = arguments["k"]
    k.copy_(torch.eye(len(k), k.shape[2], device=k.device)[:, None])
