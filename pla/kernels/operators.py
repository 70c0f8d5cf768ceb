"""The public operators: check the call, choose a back end, run it. Their arguments are in `pla._signatures`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor
from torch.compiler import is_compiling

from pla import _signatures
from pla._arguments import Flat, Parameters
from pla._contract import DecodeCall, PrefillCall
from pla._contract.memo import recalled_kind
from pla._diagnostics import diagnose
from pla._environment import diagnostics_are_set
from pla._wrapping import CheckedCall, publish
from pla.kernels.dispatch import run_call
from pla.kernels.tracing import Allocator, TorchOperator

P = ParamSpec("P")
R = TypeVar("R")


def _define(signature: Callable[P, CheckedCall[R]], allocate: Allocator | None) -> Callable[P, R]:
    parameters = Parameters(signature)

    def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call: Any = signature(*args, **kwargs)
        kind = recalled_kind() if type(call) is DecodeCall or type(call) is PrefillCall else None
        if diagnostics_are_set():
            diagnose(parameters.operator, parameters.flatten(args, kwargs), call)
        run_call(call, kind)
        return call.out

    compiled = TorchOperator(parameters, run, allocate)

    def operator(*args: P.args, **kwargs: P.kwargs) -> Any:
        # An eager call stays clear of the torch dispatcher, which would cost as much as all else here.
        return compiled.trace(args, kwargs) if is_compiling() else run(args, kwargs)

    return publish(operator, signature, "pla.kernels")


def _like_v(flat: Flat) -> Tensor:
    v: Tensor = flat["v"]
    return v.new_empty(v.shape)


def _like_x(flat: Flat) -> Tensor:
    x: Tensor = flat["x"]
    return x.new_empty(x.shape)


def _heads_of_state(flat: Flat) -> Tensor:
    x: Tensor = flat["x"]
    return x.new_empty((*x.shape[:1], *flat["state"].shape[1:3]))


def _like_q(flat: Flat) -> Tensor:
    q: Tensor = flat["q"]
    return q.new_empty(q.shape)


def _one_partition(flat: Flat) -> Tensor | None:
    partials: Tensor = flat["partials"]
    # With offsets, the contract asks for an `out`.
    return partials.new_empty(partials.shape[1:]) if flat["cu_seqlens"] is None else None


gdn_prefill = _define(_signatures.gdn_prefill, _like_v)
kda_prefill = _define(_signatures.kda_prefill, _like_v)
lightning_prefill = _define(_signatures.lightning_prefill, _like_v)
gdn_decode = _define(_signatures.gdn_decode, _like_v)
kda_decode = _define(_signatures.kda_decode, _like_v)
lightning_decode = _define(_signatures.lightning_decode, _like_v)
gdn_layer_step = _define(_signatures.gdn_layer_step, _heads_of_state)
kda_layer_step = _define(_signatures.kda_layer_step, _heads_of_state)
flush_ring = _define(_signatures.flush_ring, None)
causal_conv_prefill = _define(_signatures.causal_conv_prefill, _like_x)
gdn_verify = _define(_signatures.gdn_verify, _like_v)
kda_verify = _define(_signatures.kda_verify, _like_v)
lightning_verify = _define(_signatures.lightning_verify, _like_v)
commit_drafts = _define(_signatures.commit_drafts, None)
mla_decode = _define(_signatures.mla_decode, _like_q)
mla_splitk_reduce = _define(_signatures.mla_splitk_reduce, _one_partition)
