"""How each peer's decode is called. All activate the gates and normalise q and k in their kernel, and work in place.

A peer that cannot read packed QKV or index a pool is spared the copies that a server would have to make for it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from validation.bench import fla_settings
from validation.bench.decode_problem import DecodeInputs, Problem, make_inputs
from validation.bench.grid import Call, Result
from validation.bench.shapes import HEAD_DIM, Batch, Heads

_SCALE = HEAD_DIM**-0.5
_FLA_TUNING_BATCH = Batch.parse("32")


def bind_vllm_packed(x: DecodeInputs) -> Call:
    step = _vllm_packed(x)
    return lambda: step(x.packed)


def _vllm_packed(x: DecodeInputs) -> Callable[[Tensor], Result]:
    from vllm.third_party.flash_linear_attention.ops.fused_recurrent import (
        fused_recurrent_gated_delta_rule_packed_decode,
    )

    pool, out = x.fresh_pool(), x.out[:, None]
    result = Result(x.out, pool[1:])

    def step(packed: Tensor) -> Result:
        fused_recurrent_gated_delta_rule_packed_decode(
            mixed_qkv=packed, a=x.g, b=x.beta, A_log=x.gate.A_log, dt_bias=x.gate.dt_bias, scale=_SCALE,
            initial_state=pool, out=out, ssm_state_indices=x.slots, use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return result

    return step


def bind_vllm_general(x: DecodeInputs) -> Call:
    from vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating import fused_sigmoid_gating_delta_rule_update

    q, k, v, g, beta = _one_token_each(*x.unpacked, x.g, x.beta)
    pool = x.fresh_pool()
    state = pool[1:]

    def call() -> Result:
        out, _ = fused_sigmoid_gating_delta_rule_update(
            A_log=x.gate.A_log, a=g, b=beta, dt_bias=x.gate.dt_bias, q=q, k=k, v=v, initial_state=pool,
            inplace_final_state=True, ssm_state_indices=x.slots, use_qk_l2norm_in_kernel=True,
            is_kda=x.problem.rule == "kda",
        )  # fmt: skip
        return Result(out[:, 0], state)

    return call


def bind_fla(x: DecodeInputs, keys_last: bool) -> Call:
    step, qkv = _fla_step(x, keys_last), _one_token_each(*x.unpacked)
    return lambda: step(qkv)


def _fla_step(x: DecodeInputs, keys_last: bool) -> Callable[[Sequence[Tensor]], Result]:
    """Its forward functions, which skip autograd and, unlike the public ones, can update the state in place."""
    fla_settings.keep_calls()
    if x.problem.rule == "kda":
        from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd as forward
    else:
        from fla.ops.gated_delta_rule.fused_recurrent import fused_recurrent_gated_delta_rule_fwd as forward

    g, beta, out = _one_token_each(x.g, x.beta, x.out)
    result = Result(x.out, x.fresh_pool(keys_last)[1:])
    stored = x.memory[1:]
    gate_flag = {"use_gate_in_kernel": True} if x.problem.rule == "kda" else {}  # for GDN, A_log says so

    def step(qkv: Sequence[Tensor]) -> Result:
        q, k, v = qkv
        forward(
            q=q, k=k, v=v, g=g, beta=beta, A_log=x.gate.A_log, dt_bias=x.gate.dt_bias, scale=_SCALE,
            initial_state=stored, inplace_final_state=True, state_v_first=keys_last, use_qk_l2norm_in_kernel=True,
            use_beta_sigmoid_in_kernel=True, out=out, **gate_flag,
        )  # fmt: skip
        return result

    return step


def bind_flashinfer(x: DecodeInputs) -> Call:
    from flashinfer.gdn_decode import gated_delta_rule_decode_pretranspose

    q, k, v, g, beta, out = _one_token_each(*x.unpacked, x.g, x.beta, x.out)
    pool = x.fresh_pool()
    result = Result(x.out, pool[1:])

    def call() -> Result:
        gated_delta_rule_decode_pretranspose(
            q=q, k=k, v=v, state=None, A_log=x.gate.A_log, a=g, dt_bias=x.gate.dt_bias, b=beta, scale=_SCALE,
            output=out, use_qk_l2norm=True, initial_state=pool, initial_state_indices=x.slots,
        )  # fmt: skip
        return result

    return call


def bind_multiply(x: DecodeInputs) -> Call:
    state = x.fresh_pool()[1:]
    return lambda: Result(x.out, state.mul_(0.9999))


def bind_unfused(x: DecodeInputs) -> Call:
    _tune_unfused(x.problem, x.heads, x.packed.device)
    return _unfused_call(x)


@cache
def _tune_unfused(problem: Problem, heads: Heads, device: torch.device) -> None:
    """FLA tunes on the first batch that it sees of a head shape. Make that a middling one, whichever rows are run."""
    from fla.modules.causal_conv1d.ops import causal_conv1d_update_kernel
    from fla.modules.norm.fused_norm_gate import layer_norm_gated_fwd_kernel

    # Those that suit so little work: several taps for each thread, and the norm's rows over as many blocks as can be.
    fla_settings.narrow_search(causal_conv1d_update_kernel, lambda c: c.num_warps == 4 and c.kwargs["BD"] >= 64)
    fla_settings.narrow_search(layer_norm_gated_fwd_kernel, lambda c: c.kwargs["BT"] == 16)
    _unfused_call(make_inputs(problem, heads, _FLA_TUNING_BATCH, device))()


def _unfused_call(x: DecodeInputs) -> Call:
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    recur = _conv_and_gdn(x) if x.problem.rule == "gdn" else _convs_and_kda(x)
    norm = x.norm

    def call() -> Result:
        out, state = recur()
        return Result(rms_norm_gated(out, norm.gate, norm.weight, None, norm.activation, eps=norm.eps), state)

    return call


def _conv_and_gdn(x: DecodeInputs) -> Call:
    convolve, step = _fla_conv(x.packed, x.history, x.conv_weight), _vllm_packed(x)
    return lambda: step(convolve())


def _convs_and_kda(x: DecodeInputs) -> Call:
    """FLA's kernel needs q, k and v apart, so each has a convolution of its own, as in FLA's layer."""
    sizes = [part[0].numel() for part in x.unpacked]
    inputs = (part.flatten(1) for part in x.unpacked)
    convs = list(map(_fla_conv, inputs, x.history.split(sizes, 1), x.conv_weight.split(sizes)))
    step = _fla_step(x, keys_last=False)  # the layout that FLA's layer keeps
    return lambda: step([convolve().view(len(x.packed), 1, -1, HEAD_DIM) for convolve in convs])


def _fla_conv(inputs: Tensor, history: Tensor, weight: Tensor) -> Callable[[], Tensor]:
    from fla.modules.causal_conv1d import causal_conv1d_update

    window = pad(history, (1, 0)).contiguous()  # FLA keeps four inputs, and never reads the oldest

    def convolve() -> Tensor:
        out: Tensor = causal_conv1d_update(x=inputs, cache=window, weight=weight, activation="silu")[0]
        return out

    return convolve


def _one_token_each(*tensors: Tensor) -> list[Tensor]:
    return [tensor[:, None] for tensor in tensors]
