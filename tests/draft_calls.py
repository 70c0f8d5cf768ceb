"""Ragged float64 drafts, and what plain decode makes of any path through them."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch.nn.functional import logsigmoid

import pla.reference
from pla.reference import Conv, Gate, GatedNorm, Records

H, HV, K, V, ROWS, WINDOW = 2, 4, 16, 32, 10, 5
WIDTHS = (H * K, H * K, HV * V)
TREE = [-1, 0, 0, 1, 2]
PATHS = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]  # to each token of TREE


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def drafts(rule, lengths=(5, 0, 3), slots=(7, 4, 2), *, layer=False):
    """The keyword arguments of a verify that keeps nothing."""
    tokens, decay = sum(lengths), (HV, K) if rule == "kda" else (HV,)
    q, k, v = randn(tokens, sum(WIDTHS)).split(WIDTHS, 1)
    call = {"q": q.view(-1, H, K), "k": k.view(-1, H, K), "v": v.view(-1, HV, V), "state": randn(ROWS, HV, V, K)}
    call |= {"window": WINDOW, "slots": torch.tensor(slots)}
    call["cu_seqlens"] = torch.tensor(list(accumulate(lengths, initial=0)))
    if rule == "lightning":
        return call | {"g": logsigmoid(randn(HV))}
    call |= {"g": randn(tokens, *decay), "beta": randn(tokens, HV), "normalize_qk": True}
    call["gate"] = Gate(randn(HV) - 2, randn(*decay))
    if layer:
        call["conv"] = Conv(randn(sum(WIDTHS), 4), randn(ROWS, sum(WIDTHS), 3), randn(sum(WIDTHS)))
        call |= {"norm": GatedNorm(randn(V), randn(tokens, HV, V)), "conv_windows": randn(ROWS, WINDOW, sum(WIDTHS), 3)}
    return call


def records_for(state, rule, raw=False, capacity=WINDOW):
    """Full of NaN."""
    records = Records.for_pool(state, rule, capacity)
    for buffer in (records.keys, records.values, records.decays):
        buffer.fill_(torch.nan)
    return replace(records, betas=records.keys[..., 0].clone(), normalize_keys=True) if raw else records


def verify(rule, call):
    return getattr(pla.reference, f"{rule}_verify")(**call)


def decoded(rule, call, n, path, slot=None):
    """The last output, the state and the conv state after these tokens of request n. It changes nothing."""
    slot = int(call["slots"][n]) if slot is None else slot
    state, out, conv = call["state"][slot, None].clone(), None, call.get("conv")
    conv = conv and replace(conv, state=conv.state[slot, None].clone())
    for t in path:
        token = [int(call["cu_seqlens"][n]) + t]
        qkv = [call[name][token] for name in "qkv"]
        if rule == "lightning":
            out = pla.reference.lightning_decode(*qkv, call["g"], state)
            continue
        rest, options = (call["g"][token], call["beta"][token], state), {"gate": call["gate"], "normalize_qk": True}
        if conv is None:
            out = getattr(pla.reference, f"{rule}_decode")(*qkv, *rest, **options)
        else:
            x, norm = torch.cat([x.flatten(1) for x in qkv], 1), replace(call["norm"], gate=call["norm"].gate[token])
            out = getattr(pla.reference, f"{rule}_layer_step")(x, *rest, conv, norm=norm, **options)
    return None if out is None else out[0], state[0], conv and conv.state[0]
