"""flash-linear-attention's chunked kernel behind the signature of `pla.kernels.gdn_prefill`.

    python -m validation.e2e --kernel gdn_prefill --impl validation.examples.fla_gdn:gdn_prefill

An adapter moves data and declines what its kernel does not offer. It mends no result, so the errors are the kernel's.
"""

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from torch import Tensor

from pla.kernels import Gate


def gdn_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    *,
    cu_seqlens: Tensor | None = None,
    slots: Tensor | None = None,
    gate: Gate | None = None,
    normalize_qk: bool = False,
    scale: float | None = None,
    out: Tensor | None = None,
    **others: object,
) -> Tensor:
    _require(not others, f"the adapter does not take {', '.join(others)}")
    _require(g.dtype is not torch.float64, "FLA has no float64 gates")
    _require_eager_gpu(q)
    offsets = torch.tensor([0, len(q)], device=q.device) if cu_seqlens is None else _fresh(cu_seqlens).long()
    rows = torch.arange(len(offsets) - 1, device=q.device) if slots is None else slots.long()
    _require(0 < len(q) == int(offsets[-1]) and bool((offsets.diff() > 0).all()), "empty sequences or spare rows")
    _require(bool((rows >= 0).all()) and (state is None or bool((rows < len(state)).all())), "padding slots")

    result, final = chunk_gated_delta_rule(
        *(_fresh(x)[None] for x in (q, k, v, g, beta)),
        scale=scale,
        initial_state=None if state is None else state[rows].float().contiguous(),
        output_final_state=True,
        state_v_first=True,
        cu_seqlens=offsets,
        use_qk_l2norm_in_kernel=normalize_qk,
        **_gate_keywords(gate),
    )
    if state is not None:
        state[rows] = final.to(state.dtype)
    packed: Tensor = result[0]
    return packed if out is None else out.copy_(packed)


def _gate_keywords(gate: Gate | None) -> dict[str, object]:
    if gate is None:
        return {}
    plain = gate.lower_bound is None and (gate.softplus_beta, gate.softplus_threshold) == (1, 20)
    _require(plain and gate.beta_scale in (1, 2), "FLA has only the default softplus gate")
    return {
        "use_gate_in_kernel": True,
        "A_log": _fresh(gate.A_log),
        "dt_bias": _fresh(gate.dt_bias),
        "use_beta_sigmoid_in_kernel": True,
        "allow_neg_eigval": gate.beta_scale == 2,
    }


def _fresh(x: Tensor) -> Tensor:
    """FLA wants dense, aligned tensors, and caches by their identity."""
    return x.clone(memory_format=torch.contiguous_format)


def _require_eager_gpu(q: Tensor) -> None:
    _require(q.is_cuda, "FLA's kernels need a GPU")
    _require(not torch.cuda.is_current_stream_capturing(), "the adapter reads offsets and slots on the host")


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise NotImplementedError(otherwise)
