"""Registers the kernels as a back end of flash-linear-attention, for the calls that need no gradient."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from pla.compat import fla as compat
from pla.compat._batched import BatchedCall, Result
from pla.integrations._host import import_host, reason_to_stand_aside

__all__ = ["disable", "enable"]

_PRIORITY = 2  # the lowest goes first, and FlashQLA and FlashKDA have 3

# FLA cannot unregister a back end, so ours stays and consults this.
_switch = {"on": False}


def enable() -> None:
    """From now on FLA runs GDN and KDA prefill, and KDA decode, on PLA. It keeps every call that PLA does not serve.

    Raises:
        ImportError: if FLA is missing, or of a release that PLA does not know.
        RuntimeError: if FLA was imported with its back ends turned off.
    """
    import_host("fla", "fla", oldest=(0, 6, 2), before=(0, 7))
    _register()
    _switch["on"] = True


def disable() -> None:
    """Gives all calls back to FLA."""
    _switch["on"] = False


@cache
def _register() -> None:
    from fla import backends
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule
    from fla.ops.kda import chunk_kda
    from fla.ops.kda.fused_recurrent import fused_recurrent_kda_fwd

    if getattr(backends, "_DISPATCH_DISABLED", False):
        raise RuntimeError("FLA was imported with FLA_DISABLE_BACKEND_DISPATCH=1, so it takes no back end")

    class Backend(backends.BaseBackend):  # type: ignore[misc]
        backend_type = "pla"
        priority = _PRIORITY

        def is_enabled(self) -> bool:
            return _switch["on"]

    for entry_point, translate in (
        (chunk_gated_delta_rule, inspect.unwrap(compat.chunk_gated_delta_rule)),
        (chunk_kda, inspect.unwrap(compat.chunk_kda)),
        (fused_recurrent_kda_fwd, _kda_step),
    ):
        backends.register(entry_point, backend=Backend, verifier=_verifier(translate))(_implementation(translate))


def _verifier(translate: Callable[..., BatchedCall]) -> Callable[..., tuple[bool, str | None]]:
    def verify(*args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        try:
            reason = reason_to_stand_aside(translate(*args, **kwargs).q)
        except (NotImplementedError, TypeError, ValueError) as error:
            reason = str(error)
        return reason is None, reason

    return verify


def _implementation(translate: Callable[..., BatchedCall]) -> Callable[..., Result]:
    return lambda *args, **kwargs: translate(*args, **kwargs).run()


_translate_recurrent_kda = inspect.unwrap(compat.fused_recurrent_kda)


def _kda_step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *, inplace_final_state: bool = True, **options: Any
) -> BatchedCall:
    """Takes what `fused_recurrent_kda`, which has no registry itself, passes to the function beneath it."""
    if inplace_final_state:
        raise NotImplementedError("inplace_final_state: PLA does not have this option of FLA's")
    call: BatchedCall = _translate_recurrent_kda(q, k, v, g, beta, **options)
    if not call.is_step:
        # The caller chose fp32 arithmetic token by token, which the prefill kernel is not.
        raise NotImplementedError("PLA's decode takes one token for each batch row, a state, and no cu_seqlens")
    return call
