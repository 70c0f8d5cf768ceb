"""Which tensors of a decode call belong to its requests, and which are pools."""

from collections.abc import Mapping

import torch
from torch import Tensor

from validation.harness.arguments import Arguments, named_tensors, with_tensors
from validation.prefill.routing import Routing, route

RING_ENTRIES = ("ring.keys", "ring.updates", "ring.decays")
POOLS = ("state", "conv.state", *RING_ENTRIES, "ring.fill")  # indexed by `slots`

_PER_REQUEST = ("q", "k", "v", "x", "g", "beta", "norm.gate", "out", "slots", "final_slots")
_ROUTING = ("state", "slots", "final_state", "final_slots", "slot_zero_is_padding")


def activations(arguments: Arguments) -> Tensor:
    x: Tensor = arguments["x" if "x" in arguments else "v"]
    return x


def per_request(arguments: Arguments) -> dict[str, Tensor]:
    tensors = named_tensors(arguments)
    if "beta" not in tensors:
        del tensors["g"]  # Lightning's is per head
    return {name: tensors[name] for name in _PER_REQUEST if name in tensors}


def take(arguments: Arguments, requests: Tensor | slice) -> Arguments:
    """The call for only these requests, on the same pools."""
    return with_tensors(arguments, {name: x[requests] for name, x in per_request(arguments).items()})


def split_channels(x: Tensor, state: Tensor) -> Mapping[str, Tensor]:
    """q, k and v as views of a layer's `[N, C]`."""
    _, value_heads, value_dim, key_dim = state.shape
    width = (x.shape[1] - value_heads * value_dim) // 2
    q, k, v = x.tensor_split([width, 2 * width], dim=1)
    heads = (width // key_dim, key_dim)
    return {"q": q.unflatten(1, heads), "k": k.unflatten(1, heads), "v": v.unflatten(1, (value_heads, value_dim))}


def route_requests(arguments: Arguments, count: int) -> Routing:
    """Requests are routed like sequences of one token."""
    offsets = torch.arange(count + 1, device=arguments["state"].device)
    tokens = {"cu_seqlens": offsets, "q": offsets[1:]}  # of q, only the length is read
    return route({name: arguments[name] for name in _ROUTING if name in arguments} | tokens)
