"""Valid keyword arguments for verify and commit, in the types that kernels take."""

from dataclasses import replace
from itertools import accumulate

import torch
from step_calls import DEVICE, random_source, step_call

from pla.kernels import Conv, GatedNorm, Records

WINDOW = 5
TREE = [-1, 0, 0, 1, 2]


def indices(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int64, device=device)


def random_records(state, rule, raw=False, device=DEVICE):
    randn, records = random_source(1, device), Records.for_pool(state, rule, WINDOW)
    records.keys.copy_(randn(*records.keys.shape) / 4)
    records.values.copy_(randn(*records.values.shape))
    records.decays.copy_(randn(*records.decays.shape).sigmoid())
    if not raw:
        return records
    betas = randn(*records.keys.shape[:-1]).sigmoid()
    return Records(records.keys.half(), records.values.bfloat16(), records.decays.log(), betas, normalize_keys=True)


def verify_call(rule, form, lengths, slots, *, tree=False, layer=False, raw=False, margin=0, device=DEVICE, **options):
    """`form` is table, snapshots, replay, folded or None. `margin` tokens at each end belong to no request."""
    randn, requests = random_source(2, device), len(lengths)
    _, call = step_call(rule, [0] * (sum(lengths) + 2 * margin), device=device, **options)
    state, v = call["state"], call["v"]
    call |= {"window": WINDOW, "slots": indices(slots, device), "out": torch.full_like(v, torch.nan)}
    call["cu_seqlens"] = indices(list(accumulate(lengths, initial=margin)), device).int()
    if tree:
        call["parents"] = indices([TREE] * requests, device)
    if form in ("table", "folded"):
        call["accepted"] = torch.arange(2, requests + 2, device=device)
    if form == "snapshots":
        call |= {"snapshots": state.new_ones(4, WINDOW, *state.shape[1:]), "scratch_rows": call["slots"].flip(0)}
    if form in ("replay", "folded"):
        call["records"] = random_records(state, rule, raw, device)
    if layer:
        channels = sum(call[name].shape[1:].numel() for name in "qkv")
        call["conv"] = Conv(randn(channels, 4), randn(4, 3, channels, dtype=v.dtype).mT, randn(channels))
        call |= {"conv_windows": randn(4, WINDOW, channels, 3), "scratch_rows": call["slots"]}
        call["norm"] = GatedNorm(randn(v.shape[2]), randn(*v.shape, dtype=v.dtype))
    return f"{rule}_verify", call


def commit_call(rule, accepted, slots, *, raw=False, rows=6, key_dim=16, value_dim=16, device=DEVICE):
    """Two layers of one head, with conv windows."""
    randn = random_source(3, device)
    state = randn(2, rows, 1, value_dim, key_dim)
    records = replace(random_records(state, rule, raw, device), rows=indices(slots, device).flip(0))
    return {
        "state": state,
        "records": records,
        "accepted": indices(accepted, device),
        "slots": indices(slots, device).int(),
        "conv_state": randn(2, rows, 24, 3, dtype=torch.bfloat16),
        "conv_windows": randn(2, rows, WINDOW - 1, 24, 3),
    }
