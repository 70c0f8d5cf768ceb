"""The causal convolution in front of the recurrence."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu

from pla._contract import ConvCall
from pla._options import CONV_WIDTH, Conv
from pla.reference.rows import find_rows


def convolve(x: Tensor, history: Tensor, conv: Conv) -> tuple[Tensor, Tensor]:
    """Takes `[..., T, C]` and the three inputs before it, `[..., C, 3]`. Returns the output and the new history."""
    inputs = torch.cat([history.double(), x.double().mT], -1)
    tokens = x.shape[-2]
    total = torch.zeros_like(x, dtype=torch.float64) + (0 if conv.bias is None else conv.bias.double())
    for tap in range(CONV_WIDTH):
        total += inputs[..., tap : tap + tokens].mT * conv.weight[..., tap].flatten().double()
    return silu(total), inputs[..., tokens:]


def conv_prefill(call: ConvCall) -> None:
    tokens, pool = len(call.x), call.conv.state
    offsets = [0, tokens] if call.cu_seqlens is None else call.cu_seqlens.clamp(0, tokens).tolist()
    rows, live = (x.tolist() for x in find_rows(call.rows, call.sequences, pool.device))
    out = torch.zeros_like(call.out)
    for n, (begin, end) in enumerate(pairwise(offsets)):
        if live[n]:
            continues = call.has_initial_state is None or call.has_initial_state[n]
            history = pool[rows[n]] if continues else torch.zeros_like(pool[rows[n]])
            out[begin:end], pool[rows[n]] = convolve(call.x[begin:end], history, call.conv)
    call.out.copy_(out)
