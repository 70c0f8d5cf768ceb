"""What the original's functions share: raw gates, an optional norm, and the choice of an operator for decode."""

from typing import Any

import torch
from torch import Tensor

from pla import kernels
from pla._options import MAX_WINDOW, Gate, GatedNorm
from pla.compat.original._long_drafts import verify_by_token
from pla.compat.original._views import shaped

# The original takes an epsilon of 0 and the operators do not. This one changes no fp32 result but that of 0 / 0.
_LEAST_EPS = torch.finfo(torch.float32).tiny


def advance(
    is_kda: bool,
    inputs: tuple[Tensor, ...],  # q, k, v, g and beta, each with a row for a token
    pool: Tensor,
    cu_seqlens: Tensor | None,
    longest: int,  # no request has more tokens; without `cu_seqlens`, each has as many
    update_state: bool = True,
    **options: Any,
) -> None:
    """Runs requests that keep nothing but their final state."""
    q, k, v, g, beta = inputs
    if longest == 1 and cu_seqlens is None and update_state:
        (kernels.kda_decode if is_kda else kernels.gdn_decode)(q, k, v, g, beta, pool, **options)
    elif longest <= MAX_WINDOW:
        # Offsets rule out decode even when T = N: only the device knows which requests are empty.
        verify(is_kda, inputs, pool, longest, cu_seqlens=cu_seqlens, update_state=update_state, **options)
    else:
        if cu_seqlens is None:
            cu_seqlens = torch.arange(0, q.shape[0] + 1, longest, dtype=torch.int32, device=q.device)
        nowhere = None if update_state else torch.full_like(cu_seqlens[1:], -1)
        prefill = kernels.kda_prefill if is_kda else kernels.gdn_prefill
        prefill(q, k, v, g, beta, pool, cu_seqlens=cu_seqlens, final_slots=nowhere, **options)


def verify(is_kda: bool, inputs: tuple[Tensor, ...], pool: Tensor, longest: int, **options: Any) -> None:
    if longest > MAX_WINDOW and "records" not in options:  # the original's rings hold no more than a window
        verify_by_token(is_kda, inputs, pool, longest, **options)
        return
    q, k, v, g, beta = inputs
    (kernels.kda_verify if is_kda else kernels.gdn_verify)(q, k, v, g, beta, pool, window=max(longest, 1), **options)


def raw_gate(
    A_log: object, dt_bias: object, decay_shape: tuple[int, ...], lower_bound: float | None, *softplus: float
) -> Gate:
    A_log, dt_bias = shaped("A_log", A_log, decay_shape[0]), shaped("dt_bias", dt_bias, *decay_shape)
    # The bounded gate has no softplus, so the original ignores whatever is passed for it.
    return Gate(A_log, dt_bias, None, *softplus) if lower_bound is None else Gate(A_log, dt_bias, lower_bound)


def gated_norm(
    names: tuple[str, str], gate: Tensor | None, weight: Tensor | None, eps: float, out: Tensor
) -> GatedNorm | None:
    if gate is None and weight is None:
        return None
    gate, weight = shaped(names[0], gate, *out.shape), shaped(names[1], weight, out.shape[2])
    return GatedNorm(weight, gate, _LEAST_EPS if eps == 0 else eps, "sigmoid")
