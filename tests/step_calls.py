"""Valid keyword arguments for decode, the layer step and the convolution, and a comparison with the reference."""

from copy import deepcopy
from dataclasses import fields, is_dataclass
from itertools import accumulate

import torch
from torch.nn.functional import logsigmoid

import pla.kernels
import pla.reference
from pla.kernels import Conv, Gate, GatedNorm, UpdateRing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def random_source(seed, device):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(device, dtype)


def step_call(
    rule, slots, *, key_dim=16, value_dim=16, dtype=torch.bfloat16, state_dtype=torch.float32, values_last=False,
    layer=False, capacity=0, raw_gate=True, seed=0, device=DEVICE,
):  # fmt: skip
    """Returns the operator's name and its arguments: one q/k head, two value heads, and a pool of four rows."""
    randn, requests = random_source(seed, device), len(slots)
    x = randn(requests, 2 * key_dim + 2 * value_dim, dtype=dtype)
    state = randn(4, 2, value_dim, key_dim, dtype=state_dtype)
    decay_shape = (2, key_dim) if rule == "kda" else (2,)
    call = {
        "state": state.mT.contiguous().mT if values_last else state,
        "slots": torch.tensor([0] * requests + slots, dtype=torch.int32, device=device)[requests:],
    }
    if rule == "lightning":
        call["g"] = logsigmoid(randn(2))
    else:
        call |= {"g": randn(requests, *decay_shape, dtype=dtype), "beta": randn(2, requests).T, "normalize_qk": True}
        if raw_gate:
            call["gate"] = Gate(randn(2), randn(*decay_shape), lower_bound=-5.0 if rule == "kda" else None)
        else:
            call |= {"g": logsigmoid(call["g"]), "beta": call["beta"].sigmoid()}
    if capacity:
        call["ring"] = UpdateRing.for_pool(state, rule, capacity)
    if layer:
        channels = x.shape[1]
        conv = Conv(randn(channels, 4, dtype=dtype), randn(4, channels, 3, dtype=dtype), randn(channels))
        norm = GatedNorm(randn(value_dim), randn(requests, 2, value_dim, dtype=dtype))
        return f"{rule}_layer_step", call | {"x": x, "conv": conv, "norm": norm}
    q, k, v = x.split([key_dim, key_dim, 2 * value_dim], 1)
    return f"{rule}_decode", call | {"q": q[:, None], "k": k[:, None], "v": v.unflatten(1, (2, value_dim))}


def conv_call(lengths, *, channels=16, dtype=torch.bfloat16, state_dtype=torch.bfloat16, margin=0, device=DEVICE):
    """Every fourth sequence is padding and every third is fresh. `margin` rows at each end belong to none."""
    randn, order = random_source(0, device), torch.arange(len(lengths), device=device)
    x = randn(sum(lengths) + 2 * margin, channels, dtype=dtype)
    state = randn(len(lengths), 3, channels, dtype=state_dtype).mT
    return {
        "x": x,
        "conv": Conv(randn(channels, 4), state, randn(channels, dtype=dtype)),
        "cu_seqlens": torch.tensor(list(accumulate(lengths, initial=margin)), device=device),
        "slots": torch.where(order % 4 == 3, -1, order.flip(0)).int(),
        "has_initial_state": order % 3 != 2,
        "out": torch.full_like(x, torch.nan),
    }


def tensors_of(arguments):
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            yield name, value
        elif is_dataclass(value):
            yield from tensors_of({f"{name}.{field.name}": getattr(value, field.name) for field in fields(value)})


def assert_matches_reference(operator, call, backend="triton"):
    """Compares the result and every argument afterwards: to 1e-5 in fp32, and to one rounding in 16 bits."""
    expected = deepcopy(call)
    expected["result"] = getattr(pla.reference, operator)(**expected)
    with pla.kernels.use_backend(backend):
        actual = call | {"result": getattr(pla.kernels, operator)(**call)}
    for (name, got), (_, wanted) in zip(tensors_of(actual), tensors_of(expected), strict=True):
        rtol = max(torch.finfo(got.dtype).eps, 1e-5) if got.is_floating_point() else 0
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=1e-5, msg=lambda text, name=name: f"{name}: {text}")
