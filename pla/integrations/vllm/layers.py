"""Subclasses that take the place of vLLM's GDN and KDA layers.

They override only what runs inside vLLM's opaque operators and graph breaks. The weights, the cache's layout and the
graph that `torch.compile` traces stay the same, which matters because vLLM's compile cache knows nothing of PLA.
"""

from functools import cache, cached_property
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

from pla._options import CHECKPOINT_INTERVAL, CONV_WIDTH, MAX_WINDOW, Gate, GatedNorm
from pla.integrations._engine import engine_logger
from pla.integrations._packed import reason_against_heads
from pla.integrations.vllm.step import Layer, Tokens, fuses_norm, run_step

_EXPORTER = MambaPrefillCheckpointExporter(state_len=CONV_WIDTH - 1)
_logger = engine_logger("vllm")


class _Switched(PluggableLayer):  # type: ignore[misc]
    """A layer runs wholly on PLA or wholly on vLLM's kernels."""

    @cached_property
    def _runs_on_pla(self) -> bool:
        reason = self._reason_to_stand_aside()
        _report(type(self).name, reason)
        return reason is None

    def _reason_to_stand_aside(self) -> str | None:
        if self.cache_config.use_replayssm or self.cache_config.use_kda_recoverssm:
            return "ReplaySSM and RecoverSSM keep records that only vLLM's kernels know"
        if (width := self.conv1d.weight.shape[-1]) != CONV_WIDTH:
            return f"PLA's convolution has width {CONV_WIDTH}, and this one has {width}"
        if self.num_spec >= MAX_WINDOW:
            return f"PLA verifies up to {MAX_WINDOW - 1} speculative tokens, and there are {self.num_spec}"
        return reason_against_heads(*self.get_state_shape()[1][1:])

    def _batch(self) -> Any:
        """None while vLLM profiles, when there is no cache yet."""
        by_layer = get_forward_context().attn_metadata
        return by_layer.get(self.prefix) if isinstance(by_layer, dict) else None

    def _run(self, batch: Any, gate: Gate, tokens: Tokens, norm: GatedNorm | None) -> None:
        conv_state, state = self.kv_cache
        layer = Layer(
            gate, self.conv1d.weight.squeeze(1), self.conv1d.bias,
            conv_state if is_conv_state_dim_first() else conv_state.transpose(1, 2), state,
            causal_conv1d_update, _EXPORTER.export, envs.VLLM_BATCH_INVARIANT,
        )  # fmt: skip
        run_step(layer, batch, tokens, norm)


class _Gdn(_Switched):
    def _reason_to_stand_aside(self) -> str | None:
        if self.activation not in ("silu", "swish"):
            return f"PLA's convolution ends in SiLU, and this one in {self.activation}"
        return super()._reason_to_stand_aside()

    def _warmup_prefill_kernels(self, qkv_or_qkvz: Tensor, v_dim: int) -> None:
        if not self._runs_on_pla:  # else it would compile and tune kernels that never run
            super()._warmup_prefill_kernels(qkv_or_qkvz, v_dim)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not self._runs_on_pla:
            super()._forward_core(mixed_qkv, b, a, core_attn_out)
        elif (batch := self._batch()) is not None:
            self._run(batch, self._gate(), Tokens(mixed_qkv, a, b, core_attn_out), None)

    def _forward_core_decode_spec_fused_norm(
        self, mixed_qkv: Tensor, b: Tensor, a: Tensor, output_gate: Tensor, core_attn_out: Tensor, attn_metadata: Any
    ) -> None:
        if not self._runs_on_pla:
            super()._forward_core_decode_spec_fused_norm(mixed_qkv, b, a, output_gate, core_attn_out, attn_metadata)
            return
        output_gate = output_gate[: attn_metadata.num_actual_tokens]
        norm = GatedNorm(self.norm.weight, output_gate, self.norm.eps, self.norm.activation)
        self._run(attn_metadata, self._gate(), Tokens(mixed_qkv, a, b, core_attn_out), norm)

    def _gate(self) -> Gate:
        return Gate(self.A_log, self.dt_bias, beta_scale=self.beta_scale)


class _Kda(_Switched):
    def get_cache_checkpoint_alignment(self) -> int | None:
        # FlashKDA would let the scheduler ask for a checkpoint every 16 tokens.
        return CHECKPOINT_INTERVAL if self._runs_on_pla else super().get_cache_checkpoint_alignment()

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        if not self._runs_on_pla:
            super()._forward(mixed_qkv, g1, g2, beta, core_attn_out)
            return
        if (batch := self._batch()) is None:
            return
        gate = Gate(self.A_log, self.dt_bias.view(-1, self.head_dim), self.gate_lower_bound)
        tokens = Tokens(mixed_qkv, g1[0], beta[0], core_attn_out[0])
        # Whether the norm is fused changes the rounding, and depends on the other requests.
        if fuses_norm(batch) and not envs.VLLM_BATCH_INVARIANT:
            norm = GatedNorm(self.o_norm.weight, g2[: batch.num_actual_tokens], self.o_norm.eps, "sigmoid")
            self._run(batch, gate, tokens, norm)
        else:
            self._run(batch, gate, tokens, None)
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))  # on a GPU the norm is in place, and this copy free


_LAYERS: dict[type, type] = {
    QwenGatedDeltaNetAttention: _Gdn,
    OlmoHybridGatedDeltaNetAttention: _Gdn,
    KimiGatedDeltaNetAttention: _Kda,
    KimiK3DeltaAttention: _Kda,
}


@cache  # vLLM may load a plug-in twice, and refuses a name that it already has
def register_layers() -> None:
    for original, overrides in _LAYERS.items():
        name = original.__name__
        if name in op_registry_oot:
            _report(name, "another plug-in has replaced it")
        else:
            PluggableLayer.register_oot(type(f"Pla{name}", (overrides, original), {"__module__": __name__}), name=name)


@cache  # once for all layers of a model
def _report(layer: str, reason: str | None) -> None:
    if reason is None:
        _logger.info("%s runs on PLA.", layer)
    else:
        _logger.warning("%s does not run on PLA: %s.", layer, reason)
