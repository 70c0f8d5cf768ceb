"""Cuts the call for some tokens, or for some requests, out of a larger one."""

import torch
from torch import Tensor

from validation.harness.arguments import Arguments, named_tensors, with_tensors

_PER_TOKEN = ("q", "k", "v", "g", "beta", "norm.gate", "out")
_PER_REQUEST = ("slots", "parents", "accepted", "path", "scratch_rows", "records.rows", "track_steps", "track_slots")


def per_token(arguments: Arguments) -> dict[str, Tensor]:
    tensors = named_tensors(arguments)
    if "beta" not in tensors:
        tensors.pop("g", None)  # Lightning's is per head
    return {name: tensors[name] for name in _PER_TOKEN if name in tensors}


def per_request(arguments: Arguments) -> dict[str, Tensor]:
    return {name: x for name, x in named_tensors(arguments).items() if name in _PER_REQUEST}


def take_tokens(arguments: Arguments, tokens: Tensor | slice) -> Arguments:
    return with_tensors(arguments, {name: x[tokens] for name, x in per_token(arguments).items()})


def take_requests(arguments: Arguments, requests: Tensor | slice) -> Arguments:
    """Of a commit, or of a verify of whole windows, on the same pools. With a slice, `out` stays a view."""
    # A slice of an index tensor is misaligned, which could cost another compilation.
    taken = with_tensors(arguments, {name: x[requests].clone() for name, x in per_request(arguments).items()})
    if (window := arguments.get("window")) is None:
        return taken
    if isinstance(requests, slice):
        return take_tokens(taken, slice(requests.start * window, requests.stop * window))
    return take_tokens(taken, (requests[:, None] * window + torch.arange(window, device=requests.device)).flatten())
