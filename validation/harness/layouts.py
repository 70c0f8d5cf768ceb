"""Edits that move tensors into awkward views and keep their values. The gaps hold NaN, or -1 in an index tensor."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from validation.harness.arguments import Arguments, named_tensors, poisoned, with_tensors
from validation.harness.definitions import Edit, Random


def misaligned(*names: str) -> Edit:
    """Each starts one element into its storage."""
    return _each(names, lambda x: poisoned((x.numel() + 1,), x.dtype, x.device)[1:].view(x.shape).copy_(x))


def transposed(first: int, second: int, *names: str) -> Edit:
    """Two axes change places in memory: the last two of a pool, for instance, make it v-last."""
    return _each(names, lambda x: x.transpose(first, second).contiguous().transpose(first, second))


def spaced(*names: str) -> Edit:
    """Every other element of the last axis."""
    return _each(names, lambda x: poisoned((*x.shape, 2), x.dtype, x.device)[..., 0].copy_(x))


def expanded(axis: int, *names: str) -> Edit:
    """The first entry along `axis`, repeated by a stride of 0. This one does change values."""
    return _each(names, lambda x: x.narrow(axis, 0, 1).contiguous().expand(x.shape))


def cast(dtype: torch.dtype, *names: str) -> Edit:
    """Another dtype, which may round the values."""
    return _each(names, lambda x: x.to(dtype))


def side_by_side(*names: str, gap: int = 0) -> Edit:
    """Columns of one buffer, whose rows end in `gap` unused elements: packed QKV, or a pool with a slot pitch."""

    def edit(arguments: Arguments, random: Random) -> None:
        tensors = named_tensors(arguments)
        parts = {name: tensors[name] for name in names}
        widths = [math.prod(x.shape[1:]) for x in parts.values()]
        first = parts[names[0]]
        buffer = poisoned((len(first), sum(widths) + gap), first.dtype, first.device)
        columns = buffer[:, : sum(widths)].split(widths, dim=1)
        views = {name: part.view(x.shape).copy_(x) for (name, x), part in zip(parts.items(), columns, strict=True)}
        arguments.update(with_tensors(arguments, views))

    return edit


def _each(names: tuple[str, ...], move: Callable[[Tensor], Tensor]) -> Edit:
    def edit(arguments: Arguments, random: Random) -> None:
        tensors = named_tensors(arguments)
        arguments.update(with_tensors(arguments, {name: move(tensors[name]) for name in names}))

    return edit
