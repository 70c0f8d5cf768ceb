"""A small, valid call of every operator with its options in use, as flat arguments such as `gate.A_log`."""

import torch
from torch.nn.functional import logsigmoid

import pla.kernels
from pla import _signatures
from pla._arguments import Parameters

EVERY_OPERATOR = [name for name in pla.kernels.__all__ if name.islower() and hasattr(_signatures, name)]
MLA_OPERATORS = [name for name in EVERY_OPERATOR if name.startswith("mla_")]
OPERATORS = [name for name in EVERY_OPERATOR if name not in MLA_OPERATORS]  # those with slots in a pool
ROWS = 12


def parameters(operator):
    return Parameters(getattr(_signatures, operator))


def serving_call(operator, slots=(7, -1, 2), *, lengths=(70, 3, 5), dim=16, dtype=torch.float32, device="cpu", seed=0):
    """With `len(slots)` sequences. The first of a prefill saves a checkpoint in row 9 of the state pool.

    A verify is folded, over trees of three tokens. It and a commit accept entries 0 and 2.
    """
    generator = torch.Generator().manual_seed(seed)

    def randn(*shape, dtype=dtype):
        return torch.randn(shape, generator=generator).to(device, dtype)

    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    if operator in MLA_OPERATORS:
        latent = {"q": randn(5, 2, 512), "q_rotary": randn(5, 2, 64), "scale": 0.1, "window": 3}
        latent |= {"cache.content": randn(ROWS, 16, 512), "cache.rotary": randn(ROWS, 16, 64)}
        latent |= {"page_table": integers([[7, 2], [4, -1]]), "lengths": integers([20, 9])}
        parts = {"partials": randn(5, 3, 2, dim), "maxima": randn(5, 3, 2), "sums": randn(5, 3, 2).exp()}
        given = latent | {"cu_seqlens": integers([0, 3, 5])} if operator == "mla_decode" else parts
        return {name: (given | {"base2": True, "normalized": True}).get(name) for name in parameters(operator).types}

    rule, sequences = operator.split("_")[0], len(slots)
    lengths = (*lengths, *[1] * sequences)[:sequences]
    if "verify" in operator:
        lengths = (3,) * sequences
    tokens = sum(lengths) if operator.endswith(("prefill", "verify")) else sequences
    heads, value_heads, channels = 1, 2, 4 * dim
    decay = (value_heads, dim) if rule == "kda" else (value_heads,)
    everything = {
        "q": randn(tokens, heads, dim),
        "k": randn(tokens, heads, dim) / dim,
        "v": randn(tokens, value_heads, dim),
        "x": randn(tokens, channels),
        "g": logsigmoid(randn(*decay) if rule == "lightning" else randn(tokens, *decay)),
        "beta": randn(tokens, value_heads).sigmoid(),
        "state": randn(ROWS, value_heads, dim, dim, dtype=torch.float32),
        "cu_seqlens": integers([sum(lengths[:n]) for n in range(sequences + 1)]),
        "slots": integers(slots),
        "has_initial_state": integers([n != 2 for n in range(sequences)]).bool(),
        "normalize_qk": True,
        "gate.A_log": randn(value_heads),
        "gate.dt_bias": randn(*decay),
        "gate.softplus_beta": 1.0,
        "gate.softplus_threshold": 20.0,
        "gate.beta_scale": 2.0,
        "checkpoints.positions": integers([[64 * (n == 0)] for n in range(sequences)]),
        "checkpoints.slots": integers([[9]] * sequences),
        "conv.weight": randn(channels, 4),
        "conv.bias": randn(channels),
        "conv.state": randn(ROWS, channels, 3),
        "norm.weight": randn(dim),
        "norm.gate": randn(tokens, value_heads, dim),
        "norm.eps": 1e-5,
        "norm.activation": "sigmoid",
        "ring.keys": randn(ROWS, value_heads, 3, dim, dtype=torch.float32),
        "ring.updates": randn(ROWS, value_heads, 3, dim, dtype=torch.float32),
        "ring.decays": randn(ROWS, value_heads, 3, dim if rule == "kda" else 1, dtype=torch.float32).sigmoid(),
        "ring.fill": integers([[1, 3]] * ROWS),
        "slot_zero_is_padding": False,
        "batch_invariant": True,
    }
    everything |= {
        "window": 3,
        "update_state": False,
        "parents": integers([[-1, 0, 0]] * sequences),
        "accepted": integers([2] * sequences),
        "path": integers([[0, 2]] * sequences),
        "scratch_rows": integers(slots),
        "conv_state": everything["conv.state"],
        "conv_windows": randn(ROWS, 3, channels, 3),
        "records.keys": randn(ROWS, value_heads, 3, dim),
        "records.values": randn(ROWS, value_heads, 3, dim),
        "records.decays": everything["ring.decays"] if rule == "lightning" else everything["ring.decays"].log(),
        "records.betas": None if rule == "lightning" else randn(ROWS, value_heads, 3, dtype=torch.float32).sigmoid(),
        "records.normalize_keys": rule != "lightning",
    }
    if rule == "lightning" and "verify" in operator:
        del everything["scratch_rows"]
    everything["checkpoints.pool"] = everything["state"]
    return {name: everything.get(name) for name in parameters(operator).types}


def without(flat, *bundles):
    return {name: None if name.split(".")[0] in bundles else value for name, value in flat.items()}


def invoke(operator, flat, module=pla.kernels):
    return getattr(module, operator)(**parameters(operator).unflatten(flat))


def copy_of(flat):
    """Arguments that are one tensor stay one."""
    copies = {id(value): value.clone() for value in flat.values() if isinstance(value, torch.Tensor)}
    return {name: copies.get(id(value), value) for name, value in flat.items()}


def assert_same_tensors(actual, expected):
    actual, expected = ({k: v for k, v in flat.items() if isinstance(v, torch.Tensor)} for flat in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
