"""Puts PLA's kernels into the dispatchers of SGLang's GDN and KDA back ends, as they are built."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cpu, is_hip, is_npu, is_xpu

from pla.integrations._engine import engine_logger
from pla.integrations._packed import reason_against_heads
from pla.integrations.sglang import tuples
from pla.integrations.sglang.kernels import PlaGDNKernel, PlaKDAKernel

_ATTENTION = "sglang.srt.layers.attention"
_logger = engine_logger("sglang")


@cache
def register_hooks() -> None:
    for target, hook, kind in (
        ("linear.gdn_backend.GDNAttnBackend._create_kernel_dispatcher", _switch_gdn, HookType.AFTER),
        ("linear.kda_backend.KDAAttnBackend._create_kernel_dispatcher", _switch_kda, HookType.AFTER),
        ("linear.gdn_backend.use_track_state_snapshot", _use_track_state_snapshot, HookType.AROUND),
        ("hybrid_linear_attn_backend._reconstruct_ssm_from_tuples", tuples.commit, HookType.AROUND),
    ):
        HookRegistry.register(f"{_ATTENTION}.{target}", hook, kind)


def _switch_gdn(dispatcher: Any, backend: Any, backends: Any) -> None:
    rounding = "this model rounds beta to the activations' type" if backend._round_beta_to_input_dtype else None
    if _stands_aside("GDN", rounding or _reason_to_stand_aside(backend)):
        return
    kernel = dispatcher.tree_verify_kernel = PlaGDNKernel()
    _install("GDN", dispatcher, kernel, TritonGDNKernel)
    decays = getattr(backend.state_pool.mamba_cache, "intermediate_ssm_g", None)
    kernel.writes_tuples = dispatcher.verify_kernel is kernel and tuples.claim(decays)


def _switch_kda(dispatcher: Any, backend: Any, backends: Any) -> None:
    if not _stands_aside("KDA", _reason_to_stand_aside(backend)):
        kernel = dispatcher.triton_kernel = PlaKDAKernel()
        _install("KDA", dispatcher, kernel, TritonKDAKernel)
        dispatcher.supports_packed_decode_safe_gate = True


def _install(rule: str, dispatcher: Any, kernel: Any, triton_kernel: type) -> None:
    dispatcher.decode_kernel = dispatcher.extend_kernel = kernel
    dispatcher.supports_packed_decode = True
    # Another verify kernel brings a commit protocol of its own, for which SGLang has already laid out the pool.
    if type(dispatcher.verify_kernel) is triton_kernel:
        dispatcher.verify_kernel = kernel
    _logger.info("%s prefill and decode run on PLA, and verify on %s.", rule, type(dispatcher.verify_kernel).__name__)


def _reason_to_stand_aside(backend: Any) -> str | None:
    if is_hip() or is_npu() or is_xpu() or is_cpu():
        return "the plug-in is for CUDA devices"
    if get_exec().deterministic.enable_deterministic_inference:
        return "deterministic inference is left to SGLang's own kernels"
    return reason_against_heads(*backend.state_pool.mamba_cache.temporal.shape[-2:])


def _stands_aside(rule: str, reason: str | None) -> bool:
    if reason is not None:
        _logger.warning("%s does not run on PLA: %s.", rule, reason)
    return reason is not None


def _use_track_state_snapshot(original: Callable[[Any], bool], kernel: Any) -> bool:
    """Otherwise the prefix cache asks GDN's prefill for the state of every chunk, and picks one of them."""
    return isinstance(kernel, PlaGDNKernel) or original(kernel)
