"""The inference functions of flash-linear-attention 0.6, with its signatures, layouts and return values.

An option that the kernels lack raises `NotImplementedError`. FLA's hints (`cu_seqlens_cpu`, `chunk_indices`,
`chunk_size`, `safe_gate`, `disable_recompute`, `use_graph`, `max_num_seqs`) choose how it computes a result, not which
one, so any value of theirs is served.
"""

import inspect
import math
from collections.abc import Callable
from functools import update_wrapper
from typing import Any, ParamSpec

import torch
from torch import Tensor

from pla._checks import FLOAT_DTYPES, check_number, check_tensor
from pla._contract.shared import Rule
from pla._options import Gate
from pla.compat._batched import BatchedCall, Result, check_queries

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "chunk_lightning_attn",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
]

P = ParamSpec("P")


def _runs(translate: Callable[P, BatchedCall]) -> Callable[P, Result]:
    """Makes the public function. `inspect.unwrap` gives the translation back, to check a call without running it."""

    def function(*args: P.args, **kwargs: P.kwargs) -> Result:
        return translate(*args, **kwargs).run()

    update_wrapper(function, translate)
    signature = inspect.signature(translate).replace(return_annotation=Result)
    function.__signature__ = signature  # type: ignore[attr-defined]
    # torch.compile counts recompiles for each code object, so these must not share one.
    function.__code__ = function.__code__.replace(co_name=translate.__name__)
    return function


@_runs
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> BatchedCall:
    """Gated DeltaNet. Returns the output `[B, T, HV, V]`, and a new fp32 state or None.

    Args:
        q, k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`.
        g, beta: `[B, T, HV]`: the log decay and the write strength, or both raw with the two `*_in_kernel` flags.
        initial_state: `[N, HV, K, V]`, or `[N, HV, V, K]` with `state_v_first`. It is only read.
        cu_seqlens: `[N + 1]` token offsets, with B = 1. Without them N = B.
        kwargs: `use_gate_in_kernel`, `A_log`, `dt_bias`, `chunk_size` and `transpose_state_layout`.
    """
    _refuse(cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states)
    _check_keywords(kwargs, "use_gate_in_kernel", "A_log", "dt_bias", "chunk_size", "transpose_state_layout")
    gate = _gate(
        "gdn", g, kwargs.get("A_log"), kwargs.get("dt_bias"), None,
        kwargs.get("use_gate_in_kernel", False), use_beta_sigmoid_in_kernel, allow_neg_eigval,
    )  # fmt: skip
    return BatchedCall(
        "gdn", q, k, v, g, beta, initial_state, output_final_state, _is_v_first(state_v_first, kwargs), cu_seqlens,
        gate, bool(use_qk_l2norm_in_kernel), scale,
    )  # fmt: skip


@_runs
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> BatchedCall:
    """As `chunk_gated_delta_rule`. Without `g` nothing decays, and without `beta` it is 1."""
    _refuse(gk=gk is not None, gv=gv is not None)
    _check_keywords(kwargs, "transpose_state_layout")
    gate = _gate("gdn", g, A_log, dt_bias, None, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if g is None or beta is None:
        shape = check_tensor("v", v, ("B", "T", "HV", "V"), FLOAT_DTYPES, None).shape[:3]
        g = v.new_zeros(shape) if g is None else g
        beta = v.new_ones(shape) if beta is None else beta
    return BatchedCall(
        "gdn", q, k, v, g, beta, initial_state, output_final_state, _is_v_first(state_v_first, kwargs), cu_seqlens,
        gate, bool(use_qk_l2norm_in_kernel), scale,
    )  # fmt: skip


@_runs
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> BatchedCall:
    """Kimi Delta Attention: as `chunk_gated_delta_rule`, with `g` of `[B, T, HV, K]` and `dt_bias` of `[HV * K]`."""
    _refuse(cp_context=cp_context is not None, return_intermediate_states=return_intermediate_states)
    _check_keywords(kwargs, "A_log", "dt_bias", "chunk_size", "transpose_state_layout")
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("lower_bound: expected a number with safe_gate and use_gate_in_kernel, got None")
    gate = _gate(
        "kda", g, kwargs.get("A_log"), kwargs.get("dt_bias"), lower_bound,
        use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
    )  # fmt: skip
    return BatchedCall(
        "kda", q, k, v, g, beta, initial_state, output_final_state, _is_v_first(state_v_first, kwargs), cu_seqlens,
        gate, bool(use_qk_l2norm_in_kernel), scale,
    )  # fmt: skip


@_runs
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> BatchedCall:
    """As `chunk_kda`."""
    _check_keywords(kwargs, "transpose_state_layout")
    gate = _gate(
        "kda", g, A_log, dt_bias, lower_bound, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval
    )
    return BatchedCall(
        "kda", q, k, v, g, beta, initial_state, output_final_state, _is_v_first(state_v_first, kwargs), cu_seqlens,
        gate, bool(use_qk_l2norm_in_kernel), scale,
    )  # fmt: skip


@_runs
def chunk_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> BatchedCall:
    """Lightning attention with FLA's decays: head h of H has the log decay `-8 * h / H * (1 - layer_idx / num_layers)`.

    Shapes are those of `chunk_gated_delta_rule`, with HV = H.
    """
    _check_keywords(kwargs, "chunk_size")
    g = _lightning_decay(q, v, layer_idx, num_layers)
    return BatchedCall(
        "lightning", q, k, v, g, None, initial_state, output_final_state, cu_seqlens=cu_seqlens, scale=scale
    )


@_runs
def fused_recurrent_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> BatchedCall:
    """As `chunk_lightning_attn`. The output goes to `out`, if that is given."""
    _refuse(reverse=reverse)
    g = _lightning_decay(q, v, layer_idx, num_layers)
    return BatchedCall(
        "lightning", q, k, v, g, None, initial_state, output_final_state, cu_seqlens=cu_seqlens, scale=scale, out=out
    )


def _refuse(**is_asked_for: bool) -> None:
    for option, asked in is_asked_for.items():
        if asked:
            raise NotImplementedError(f"{option}: PLA does not have this option of FLA's")


def _check_keywords(kwargs: dict[str, Any], *known: str) -> None:
    for name in kwargs:
        if name not in known:
            raise TypeError(f"{name}: unexpected keyword argument")


def _is_v_first(state_v_first: bool, kwargs: dict[str, Any]) -> bool:
    if "transpose_state_layout" not in kwargs:
        return state_v_first
    if state_v_first:
        raise ValueError("state_v_first: expected it or its old name, transpose_state_layout, got both")
    return bool(kwargs["transpose_state_layout"])


def _gate(
    rule: Rule,
    g: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    lower_bound: float | None,
    raw_g: bool,
    raw_beta: bool,
    allow_neg_eigval: bool,
) -> Gate | None:
    if allow_neg_eigval and not raw_beta:
        raise ValueError("allow_neg_eigval: expected use_beta_sigmoid_in_kernel=True with it, got False")
    if bool(raw_g) != bool(raw_beta):
        raise NotImplementedError(
            "use_gate_in_kernel, use_beta_sigmoid_in_kernel: PLA activates both g and beta or neither, got only one"
        )
    if not raw_g:
        return None
    if rule == "gdn" and A_log is None:
        raise ValueError("A_log: expected a tensor with use_gate_in_kernel=True, got None")
    g = check_tensor("g", g, ("B", "T", "HV", "K") if rule == "kda" else ("B", "T", "HV"), FLOAT_DTYPES, None)
    return Gate(
        _parameter("A_log", A_log, g.shape[2:3], g),
        _parameter("dt_bias", dt_bias, g.shape[2:], g),
        lower_bound,
        beta_scale=2.0 if allow_neg_eigval else 1.0,
    )


def _parameter(name: str, value: Tensor | None, shape: torch.Size, like: Tensor) -> Tensor:
    """FLA reads a gate's parameter as a flat array whatever its shape, and takes a missing one for zero."""
    if value is None:
        return like.new_zeros(shape)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if value.numel() != math.prod(shape):
        raise ValueError(f"{name}: expected the elements of shape {list(shape)}, got shape {list(value.shape)}")
    return value if value.shape == shape else value.reshape(shape)


def _lightning_decay(q: Tensor, v: Tensor, layer_idx: int, num_layers: int) -> Tensor:
    batch, length, heads, _ = check_queries(q).shape
    check_tensor("v", v, (batch, length, heads, "V"), (q.dtype,), q.device)
    check_number("num_layers", num_layers, "a number > 0", lambda x: x > 0)
    check_number("layer_idx", layer_idx, f"a number in [0, {num_layers}]", lambda x: 0 <= x <= num_layers)
    steepest = -8 * (heads - 1) / max(heads, 1) * (1 - layer_idx / num_layers)
    return torch.linspace(0, steepest, heads, dtype=torch.float32, device=q.device)
