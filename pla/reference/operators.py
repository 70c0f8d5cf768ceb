"""The public operators of the reference. Their arguments are in `pla._signatures`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pla import _signatures
from pla._arguments import Parameters
from pla._diagnostics import diagnose
from pla._environment import diagnostics_are_set
from pla._wrapping import CheckedCall, publish
from pla.reference.commit import commit
from pla.reference.conv import conv_prefill
from pla.reference.decode import decode, flush
from pla.reference.mla import attend, merge_partitions
from pla.reference.prefill import prefill
from pla.reference.verify import verify

P = ParamSpec("P")
R = TypeVar("R")


def _define(signature: Callable[P, CheckedCall[R]], run: Callable[[Any], None]) -> Callable[P, R]:
    parameters = Parameters(signature)

    def operator(*args: P.args, **kwargs: P.kwargs) -> Any:
        call: Any = signature(*args, **kwargs)
        if diagnostics_are_set():
            diagnose(parameters.operator, parameters.flatten(args, kwargs), call)
        run(call)
        return call.out

    return publish(operator, signature, "pla.reference")


gdn_prefill = _define(_signatures.gdn_prefill, prefill)
kda_prefill = _define(_signatures.kda_prefill, prefill)
lightning_prefill = _define(_signatures.lightning_prefill, prefill)
gdn_decode = _define(_signatures.gdn_decode, decode)
kda_decode = _define(_signatures.kda_decode, decode)
lightning_decode = _define(_signatures.lightning_decode, decode)
gdn_layer_step = _define(_signatures.gdn_layer_step, decode)
kda_layer_step = _define(_signatures.kda_layer_step, decode)
flush_ring = _define(_signatures.flush_ring, flush)
causal_conv_prefill = _define(_signatures.causal_conv_prefill, conv_prefill)
gdn_verify = _define(_signatures.gdn_verify, verify)
kda_verify = _define(_signatures.kda_verify, verify)
lightning_verify = _define(_signatures.lightning_verify, verify)
commit_drafts = _define(_signatures.commit_drafts, commit)
mla_decode = _define(_signatures.mla_decode, attend)
mla_splitk_reduce = _define(_signatures.mla_splitk_reduce, merge_partitions)
