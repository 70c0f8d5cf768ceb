"""What the original PLA's functions do, a token at a time. Nothing here uses an adapter, an operator or a contract.

Each function takes float64 copies of a call's arguments, changes them as the call must, and returns its new tensors.
"""

from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from pla.reference.gates import normalize
from pla.reference.recurrence import scan, step
from validation.harness.arguments import Arguments

Results = dict[str, Tensor]


def spans(cu_seqlens: Tensor | None, batch: int, length: int) -> list[range]:
    offsets = range(0, batch * length + 1, length) if cu_seqlens is None else cu_seqlens.tolist()
    return [range(begin, end) for begin, end in pairwise(offsets)]


def _named(arguments: Arguments, **defaults: object) -> Any:
    return SimpleNamespace(**defaults | arguments)


def _decay(raw: Tensor, A_log: Tensor, dt_bias: Tensor, bound: float | None, *softplus_options: float) -> Tensor:
    """From the raw gates of `T` tokens in any shape to `[T, HV, K or 1]`."""
    rate = A_log.exp().reshape(-1, 1)
    x = raw.reshape(-1, len(rate), dt_bias.numel() // len(rate)) + dt_bias.reshape(len(rate), -1)
    return -rate * softplus(x, *softplus_options) if bound is None else bound * torch.sigmoid(rate * x)


def _queries_and_keys(q: Tensor, k: Tensor, heads: int, unit: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    q, k = ((normalize(x) if unit else x).repeat_interleave(heads // x.shape[-2], -2) for x in (q, k))
    return q * (q.shape[-1] ** -0.5 if scale is None else scale), k


def _gated_norm(o: Tensor, gate: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    return o if gate is None else o / (o.square().mean(-1, True) + eps).sqrt() * weight * gate.view(o.shape).sigmoid()


def _deliver(out: Tensor, buffer: Tensor | None) -> Results:
    if buffer is None:
        return {"out": out}
    buffer.copy_(out.view(buffer.shape))
    return {}


def k_last(arguments: Arguments) -> Results:
    x = _named(arguments, lower_bound=None, is_sglang=None, out=None)
    v = x.v.flatten(0, 1)
    tokens, heads, _ = v.shape
    q, k = _queries_and_keys(x.q.flatten(0, 1), x.k.flatten(0, 1), heads, x.use_qk_l2norm_in_kernel, x.scale)
    g = _decay(x.a, x.A_log, x.dt_bias, x.lower_bound, x.softplus_beta, x.softplus_threshold)
    beta = x.b.reshape(tokens, heads).sigmoid()
    shape = (heads, v.shape[2], q.shape[2])
    pool, buffer, count = x.initial_state_source, x.intermediate_states_buffer, x.cache_steps_or_num_accept
    if pool.ndim == 2:
        pool = pool[:, : torch.Size(shape).numel()].view(-1, *shape)
    if buffer is not None and buffer.ndim < 5:
        buffer = buffer.view(-1, count, *shape)
    is_sglang = x.is_sglang in (None, True)

    out = torch.zeros_like(v)
    for n, span in enumerate(spans(x.cu_seqlens, *x.q.shape[:2])):
        slot, table = x.initial_state_indices[n].tolist(), None
        if isinstance(slot, list):
            slot, table = slot[0 if count is None else max(int(count[n]), 1) - 1], slot
        if slot < (0 if is_sglang else 1) or not span:
            continue
        states = [pool[slot].clone()]  # before token 0, and then after each
        for t, i in enumerate(span):
            parent = -1 if x.retrieve_parent_token is None or t == 0 else int(x.retrieve_parent_token[n, t])
            out[i], state, _ = step(q[i], k[i], v[i], g[i], beta[i], states[t if parent < 0 else parent + 1])
            states.append(state)
            if table is not None and table[t] > 0:
                pool[table[t]] = state
            if buffer is not None and is_sglang and (row := int(x.intermediate_state_indices[n])) >= 0:
                buffer[row, t] = state
        if not x.disable_state_update:
            pool[slot] = states[-1]
    return _deliver(out.view(x.v.shape), x.out)


_NO_DRAFTS: Arguments = {
    "disable_state_update": False,
    "intermediate_states_buffer": None,
    "cache_steps_or_num_accept": None,
    "retrieve_parent_token": None,
}


def k_last_packed(arguments: Arguments) -> Results:
    heads = arguments["mixed_qkv"].unflatten(1, (1, -1, arguments["out"].shape[3]))
    count = (heads.shape[2] - arguments["out"].shape[2]) // 2
    q, k, v = heads.tensor_split([count, 2 * count], 2)
    return k_last(_NO_DRAFTS | arguments | {"q": q, "k": k, "v": v})


def recurrent_kda(arguments: Arguments) -> Results:
    x = _named(arguments, num_accepted_tokens=None, is_sglang=False)
    fixed = {"softplus_beta": 1.0, "softplus_threshold": 20.0, "scale": None, "use_qk_l2norm_in_kernel": True}
    renamed = {
        "a": x.raw_g,
        "b": x.raw_beta,
        "initial_state_source": x.initial_state,
        "initial_state_indices": x.ssm_state_indices,
        "cache_steps_or_num_accept": x.num_accepted_tokens,
        "disable_state_update": x.ssm_state_indices.ndim == 2,
    }
    return k_last(_NO_DRAFTS | vars(x) | fixed | renamed)


def v_last(arguments: Arguments) -> Results:
    x = _named(
        arguments, softplus_beta=1.0, softplus_threshold=20.0, scale=1.0, use_qk_l2norm_in_kernel=False, is_varlen=False
    )
    renamed = {"initial_state_source": x.h0_source.mT, "initial_state_indices": x.h0_indices, "out": x.o}
    return k_last(_NO_DRAFTS | vars(x) | renamed | {"cu_seqlens": x.cu_seqlens if x.is_varlen else None})


def mega(arguments: Arguments) -> Results:
    x = _named(arguments, bias=None, lower_bound=None, output_gate=None, norm_weight=None, norm_eps=1e-5)
    g, out = _decay(x.raw_g, x.a_log, x.dt_bias, x.lower_bound), torch.zeros_like(x.out[0])
    for n, slot in enumerate(x.state_indices.tolist()):
        if slot >= 0:
            inputs = torch.cat([x.conv_state[slot], x.x[n, :, None]], 1)
            sums = torch.einsum("pct,ptc->pc", inputs.view(3, -1, 4), x.weight).flatten()
            q, k, v = silu(sums if x.bias is None else sums + x.bias).view(3, *out.shape[1:])
            q, k = _queries_and_keys(q, k, len(v), True, None)
            out[n], x.state[slot], _ = step(q, k, v, g[n], x.raw_beta[0, n].sigmoid(), x.state[slot])
            x.conv_state[slot] = inputs[:, 1:]
    return _deliver(_gated_norm(out, x.output_gate, x.norm_weight, x.norm_eps), x.out)


def mtp_verify(arguments: Arguments) -> Results:
    x = _named(arguments, scale=None, onorm_gate=None, onorm_weight=None, onorm_eps=1e-5, out=None)
    g, beta, out = _decay(x.g, x.A_log, x.dt_bias, x.lower_bound), x.beta[0].sigmoid(), torch.zeros_like(x.x_v)
    for n, span in enumerate(spans(x.cu_seqlens, *out.shape[:2])):
        if (slot := int(x.ssm_state_indices[n])) < 0:
            continue
        state, histories = x.recurrent_state[slot], {part: arguments[f"cs_{part}"][slot] for part in "qkv"}
        for t, i in enumerate(span):
            y = {}
            for part in "qkv":
                inputs = torch.cat([histories[part], arguments[f"x_{part}"][0, i].reshape(-1, 1)], 1)
                y[part] = silu((inputs * arguments[f"w_{part}"]).sum(1)).view(out.shape[2:])
                histories[part] = inputs[:, 1:]
                arguments[f"intermediate_conv_{part}"][int(x.intermediate_state_indices[n]), t] = histories[part]
            q, k = _queries_and_keys(y["q"], y["k"], out.shape[2], True, x.scale)
            out[0, i], state, _ = step(q, k, y["v"], g[i], beta[i], state)
            x.replayssm_rawk[slot, :, t], x.replayssm_rawv[slot, :, t] = y["k"], y["v"]
            x.replayssm_g[slot, :, t], x.replayssm_beta[slot, :, t] = g[i], beta[i]
    return _deliver(_gated_norm(out, x.onorm_gate, x.onorm_weight, x.onorm_eps), x.out)


def mtp_commit(arguments: Arguments) -> Results:
    x = _named(arguments, mamba_track_indices=None, null_block_id=-1, conv_state_layout="dim_width")
    spec = x.spec_state
    for n, slot in enumerate(x.state_batch_indices.tolist()):
        track, track_step = -1, -1
        if x.mamba_track_indices is not None:
            track, track_step = int(x.mamba_track_indices[n]), int(x.mamba_steps_to_track[n])
        for t in range(int(x.accept_lens[n]) if slot > x.null_block_id else 0):
            k, v, g = (ring[:, slot, :, t] for ring in (spec.replayssm_rawk, spec.replayssm_rawv, spec.replayssm_g))
            q, k = _queries_and_keys(k, k, v.shape[1], True, None)
            spec.temporal[:, slot] = step(q, k, v, g, spec.replayssm_beta[:, slot, :, t], spec.temporal[:, slot])[1]
            if t == track_step and track > x.null_block_id:
                spec.temporal[:, track] = spec.temporal[:, slot]
        # A state and its windows have their last two axes in one order, so the layout does not matter here.
        for states, windows in zip(spec.conv, spec.intermediate_conv_window, strict=True):
            for target, source in ((slot, int(x.last_correct_step_indices[n])), (track, track_step)):
                if target >= 0 and source >= 0:
                    states[:, target] = windows[:, n, source]
    return {}


def _prefill(operands: tuple[Tensor, ...], cu_seqlens: Tensor | None, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Takes q, k, v, g and beta, ready for the recurrence. Returns the output and the final states `[N, HV, V, K]`."""
    q, k, v, g, beta = operands
    out, finals = torch.zeros_like(v), []
    for n, span in enumerate(spans(cu_seqlens, 1, len(v))):
        start = v.new_zeros(*v.shape[1:], q.shape[2]) if starts is None else starts[n]
        rows = slice(span.start, span.stop)
        out[rows], final = scan(q[rows], k[rows], v[rows], g[rows], beta[rows], start)
        finals.append(final)
    return out, torch.stack(finals)


def flashqla(arguments: Arguments) -> Results:
    optional = dict.fromkeys(("scale", "initial_state", "initial_state_indices", "cu_seqlens", "raw_gate_a"))
    x = _named(arguments, normalize_qk=False, **optional)
    q, k = _queries_and_keys(x.q[0], x.k[0], x.v.shape[2], x.normalize_qk, x.scale)
    if x.raw_gate_a is None:
        g, beta = x.g[0, :, :, None], x.beta[0]
    else:
        g, beta = _decay(x.raw_gate_a, x.A_log, x.dt_bias, None), x.raw_beta_b.sigmoid()
    operands, pool, slots = (q, k, x.v[0], g, beta), x.initial_state, x.initial_state_indices
    if slots is None:
        out, final = _prefill(operands, x.cu_seqlens, None if pool is None else pool.mT)
        return {"out": out[None], "final_state": final.mT}
    out, pool[slots] = _prefill(operands, x.cu_seqlens, pool[slots])
    return {"out": out[None], "final_state": pool[slots]}


def flashqla_packed(arguments: Arguments) -> Results:
    heads = arguments["num_qk_heads"]
    packed = arguments["packed_qkv"].unflatten(1, (2 * heads + arguments["num_v_heads"], -1))
    q, k, v = packed[None].tensor_split([heads, 2 * heads], 2)
    return flashqla(arguments | {"q": q, "k": k, "v": v, "normalize_qk": True})


def flashkda(arguments: Arguments) -> Results:
    optional = dict.fromkeys(("scale", "initial_state", "final_state", "cu_seqlens", "state_pool"))
    x = _named(arguments, lower_bound=-5.0, **optional)
    q, k = _queries_and_keys(x.q, x.k, x.v.shape[1], True, x.scale)
    operands = (q, k, x.v, _decay(x.g, x.A_log, x.dt_bias, x.lower_bound), x.beta.sigmoid())
    starts = x.initial_state if x.state_pool is None else x.state_pool[x.state_indices]
    out, final = _prefill(operands, x.cu_seqlens, starts)
    if x.state_pool is not None:
        x.state_pool[x.state_indices] = final
    elif x.final_state is not None:
        x.final_state.copy_(final)
    return _deliver(out, x.out)
