"""The GDN prefill grid, and each contender's way of being called.

All take packed sequences, read an fp32 k-last state and write another. Peers also get the lengths on the host, and
keep what they derive from them between calls; our back ends get only the offsets on the device.
"""

from functools import cache, partial

import torch

import pla.kernels
from validation.bench import fla_settings
from validation.bench.gdn_problem import GdnInputs, make_inputs, make_judge, work
from validation.bench.grid import Call, Contender, Grid, Result
from validation.bench.shapes import Batch, Heads

_FLA_TUNING_BATCH = Batch.parse("1x8192")


def _bind_ours(backend: str, x: GdnInputs) -> Call:
    result = Result(torch.empty_like(x.v), torch.empty_like(x.state))

    def call() -> Result:
        with pla.kernels.use_backend(backend):
            pla.kernels.gdn_prefill(
                x.q, x.k, x.v, x.g, x.beta, x.state, cu_seqlens=x.cu_seqlens, final_state=result.state, out=result.out
            )
        return result

    return call


def _bind_fla(x: GdnInputs) -> Call:
    fla_settings.keep_calls()
    _tune_fla(x.heads, x.q.device)
    return _fla_call(x)


@cache
def _tune_fla(heads: Heads, device: torch.device) -> None:
    """FLA tunes on the first batch that it sees of a head shape. Make that a typical one, whichever rows are run."""
    _fla_call(make_inputs(heads, _FLA_TUNING_BATCH, device))()


def _fla_call(x: GdnInputs) -> Call:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    q, k, v, g, beta = (tensor[None] for tensor in (x.q, x.k, x.v, x.g, x.beta))
    host_offsets = x.cu_seqlens.cpu()

    def call() -> Result:
        out, state = chunk_gated_delta_rule(
            q, k, v, g=g, beta=beta, initial_state=x.state, output_final_state=True, state_v_first=True,
            cu_seqlens=x.cu_seqlens, cu_seqlens_cpu=host_offsets,
        )  # fmt: skip
        return Result(out[0], state)

    return call


def _bind_flashqla(x: GdnInputs) -> Call:
    # The entry point without the autograd wrapper. It splits long sequences by default.
    from flash_qla import chunk_gated_delta_rule_fwd

    q, k, v, g, beta = (tensor[None] for tensor in (x.q, x.k, x.v, x.g, x.beta))

    def call() -> Result:
        _, _, out, _, state, *_ = chunk_gated_delta_rule_fwd(
            q, k, v, g=g, beta=beta, initial_state=x.state, output_final_state=True, state_v_first=True,
            cu_seqlens=x.cu_seqlens,
        )  # fmt: skip
        return Result(out[0], state)

    return call


def _bind_flashinfer(x: GdnInputs) -> Call:
    from flashinfer import utils
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    # FlashInfer keeps its scratch between calls. Drop what earlier rows left, or this row would seem to need none.
    getattr(utils, "_cache_buf", {}).clear()
    getattr(utils, "_cache_buf_retired", []).clear()

    result = Result(torch.empty_like(x.v), torch.empty_like(x.state))
    decay, longest = x.g.exp(), max(x.batch.lengths)

    def call() -> Result:
        chunk_gated_delta_rule(
            x.q, x.k, x.v, g=decay, beta=x.beta, initial_state=x.state, output_final_state=True,
            cu_seqlens=x.cu_seqlens, max_seqlen=longest, output=result.out, output_state=result.state,
        )  # fmt: skip
        return result

    return call


_BATCHES = ("1x512", "1x2048", "1x8192", "1x8192-slow", "1x32768", "1x32768-slow", "8x1024", "ragged8k", "64x128")

GRID = Grid(
    name="gdn_prefill",
    heads=(Heads(2, 8), Heads(16, 32), Heads(16, 64)),
    batches=tuple(map(Batch.parse, _BATCHES)),
    make_inputs=make_inputs,
    make_judge=make_judge,
    work=work,
    contenders={
        "cuda": Contender(partial(_bind_ours, "cuda")),
        "triton": Contender(partial(_bind_ours, "triton")),
        "fla": Contender(_bind_fla, peer_module="fla"),
        "flashqla": Contender(_bind_flashqla, peer_module="flash_qla"),
        "flashinfer": Contender(_bind_flashinfer, peer_module="flashinfer"),
    },
)
