"""A layer that runs a range of its heads. As a program, it is one rank of `test_tensor_parallel.py`."""

import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from pla import kernels

RULES = ("gdn", "kda", "lightning")
HEADS, GROUP, KEY_DIM, VALUE_DIM, HIDDEN, ROWS = 4, 2, 16, 32, 24, 4
OFFSETS, SLOTS = [0, 70, 75], [3, 1]


def run_layer(rule, rank, ranks, device="cpu"):
    """Prefill and one step on this rank's heads. Returns its summand of the output projection, and its pool."""
    generator = torch.Generator().manual_seed(0)

    def shard(*shape, axis):
        """Every rank draws the same whole tensor, and keeps its own heads."""
        return torch.randn(shape, generator=generator).chunk(ranks, axis)[rank].contiguous().to(device)

    prompt, value_heads = OFFSETS[-1], HEADS * GROUP
    tokens = prompt + len(SLOTS)
    widths = (HEADS * KEY_DIM, HEADS * KEY_DIM, value_heads * VALUE_DIM)

    def channels(rows):
        """q, k and v are split one by one: their packed buffer is not cut in two."""
        return torch.cat([shard(rows, width, axis=1) for width in widths], dim=1)

    def split(x):
        parts = x.split([width // ranks for width in widths], dim=1)
        return [part.unflatten(1, (-1, dim)) for part, dim in zip(parts, (KEY_DIM, KEY_DIM, VALUE_DIM), strict=True)]

    x, pool = channels(tokens), shard(ROWS, value_heads, VALUE_DIM, KEY_DIM, axis=1)
    slots, offsets = torch.tensor(SLOTS, device=device), torch.tensor(OFFSETS, device=device)
    prefill = getattr(kernels, f"{rule}_prefill")
    if rule == "lightning":
        g = -shard(value_heads, axis=0).abs() / 8
        first = prefill(*split(x[:prompt]), g, pool, cu_seqlens=offsets, slots=slots)
        step = kernels.lightning_decode(*split(x[prompt:]), g, pool, slots=slots)
    else:
        decay_shape = (value_heads, KEY_DIM) if rule == "kda" else (value_heads,)
        g, beta = shard(tokens, *decay_shape, axis=1), shard(tokens, value_heads, axis=1)
        gate = kernels.Gate(shard(value_heads, axis=0) - 3, shard(*decay_shape, axis=0))
        conv = kernels.Conv(channels(4).T, channels(ROWS * 3).unflatten(0, (ROWS, 3)).mT)
        options = {"slots": slots, "gate": gate, "normalize_qk": True}
        mixed = kernels.causal_conv_prefill(x[:prompt], conv, cu_seqlens=offsets, slots=slots)
        first = prefill(*split(mixed), g[:prompt], beta[:prompt], pool, cu_seqlens=offsets, **options)
        step = getattr(kernels, f"{rule}_layer_step")(x[prompt:], g[prompt:], beta[prompt:], pool, conv, **options)
    return torch.cat([first, step]).flatten(1) @ shard(value_heads * VALUE_DIM, HIDDEN, axis=0), pool


def main(folder, rank, ranks):
    rendezvous = f"file://{folder}/rendezvous"
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=ranks, timeout=timedelta(seconds=120))
    results = {}
    for rule in RULES:
        out, pool = run_layer(rule, rank, ranks)
        dist.all_reduce(out)
        pools = [torch.empty_like(pool) for _ in range(ranks)]
        dist.all_gather(pools, pool)
        results[rule] = out, torch.cat(pools, dim=1)
    torch.save(results, f"{folder}/rank-{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
