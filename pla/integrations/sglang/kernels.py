"""PLA behind SGLang's `LinearAttnKernelBase`.

They subclass SGLang's Triton kernels for two reasons: SGLang allows a bounded gate and captures prefill in a graph
only for those classes, and a call that PLA does not serve can go to the parent. Slot -1 is padding, and activations
have a leading axis of 1.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.layers.attention.linear.kernels.kda_triton import TritonKDAKernel
from sglang.srt.layers.attention.linear.kernels.kernel_backend import LinearAttnKernelBase
from torch import Tensor

from pla import kernels
from pla._options import CHECKPOINT_INTERVAL, MAX_RECORDS, MAX_WINDOW, Checkpoints, Gate, Records
from pla.integrations._packed import split_qkv
from pla.integrations.sglang.tuples import as_records


class _PlaKernel(LinearAttnKernelBase):  # type: ignore[misc]
    supports_packed_decode = True
    supports_strided_target_verify_qkv = True
    supports_track_state_snapshot = True
    extend_honors_slot_pitch = True
    is_kda: bool

    def packed_decode(self, mixed_qkv: Tensor, a: Tensor, b: Tensor, **call: Any) -> Any:
        if call.get("replayssm_d") is not None:
            return super().packed_decode(mixed_qkv, a, b, **call)
        return self._decode(*split_qkv(mixed_qkv, call["ssm_states"]), a, b, call)

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any) -> Any:
        if q.shape[1] != len(call["cache_indices"]):
            return super().decode(q, k, v, a, b, **call)
        return self._decode(q[0], k[0], v[0], a, b, call)

    def target_verify(
        self, A_log: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any
    ) -> Any:
        requests = len(call["query_start_loc"]) - 1
        kept = self._kept_by_verify(requests, call) if call["cache_steps"] <= MAX_WINDOW else None
        if kept is None:
            return super().target_verify(A_log, dt_bias, q, k, v, a, b, **call)
        parents = call["retrieve_parent_token"]
        verify = kernels.kda_verify if self.is_kda else kernels.gdn_verify
        return verify(
            q[0], k[0], v[0], *self._by_head(a, b, q[0], v[0]), call["ssm_states"],
            window=call["cache_steps"], cu_seqlens=call["query_start_loc"], slots=call["cache_indices"][:requests],
            parents=None if parents is None else parents[:requests],
            gate=self._gate(A_log, dt_bias, call), normalize_qk=True, **kept,
        )[None]  # fmt: skip

    def _kept_by_verify(self, requests: int, call: dict[str, Any]) -> dict[str, Any] | None:
        """The arguments that say what verify keeps for the commit, or None if PLA cannot keep it."""
        snapshots = call["intermediate_states_buffer"]
        if snapshots is None or snapshots.dtype != call["ssm_states"].dtype:
            return None
        return {"snapshots": snapshots, "scratch_rows": call["intermediate_state_indices"][:requests]}

    def _decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, call: dict[str, Any]) -> Tensor:
        decode = kernels.kda_decode if self.is_kda else kernels.gdn_decode
        return decode(
            q, k, v, *self._by_head(a, b, q, v), call["ssm_states"], slots=call["cache_indices"],
            gate=self._gate(call["A_log"], call["dt_bias"], call), normalize_qk=True, scale=call.get("scale"),
        )[None]  # fmt: skip

    def _prefill(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, gate: Gate | None, call: dict[str, Any]
    ) -> Tensor:
        checkpoints = None
        if (tracked := call.get("track_state")) is not None:
            # A chunk index of -1 becomes a position that is ignored. The scheduler never tracks chunk 0.
            positions = call["track_chunk_idx"] * CHECKPOINT_INTERVAL
            rows = torch.arange(len(positions), device=positions.device)
            checkpoints = Checkpoints(tracked, positions[:, None], rows[:, None])
        prefill = kernels.kda_prefill if self.is_kda else kernels.gdn_prefill
        return prefill(
            q[0], k[0], v[0], *self._by_head(g, beta, q[0], v[0]), call["ssm_states"],
            cu_seqlens=call["query_start_loc"], slots=call["cache_indices"], checkpoints=checkpoints,
            gate=gate, normalize_qk=call.get("use_qk_l2norm_in_kernel", True),
        )[None]  # fmt: skip

    def _by_head(self, g: Tensor, beta: Tensor, q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Models differ in the axes of 1 that their gates have, and in whether heads and channels are one axis."""
        heads = v.shape[:2]
        return g.reshape((*heads, q.shape[2]) if self.is_kda else heads), beta.reshape(heads)

    def _gate(self, A_log: Tensor, dt_bias: Tensor, call: dict[str, Any]) -> Gate:
        # They are parameters, and SGLang's own kernels do not need autograd to be off.
        A_log, dt_bias = A_log.detach().flatten(), dt_bias.detach()
        return Gate(A_log, dt_bias.view(len(A_log), -1) if self.is_kda else dt_bias, call.get("lower_bound"))


class PlaGDNKernel(_PlaKernel, TritonGDNKernel):  # type: ignore[misc]
    is_kda = False
    defers_prefill_gates = True
    writes_tuples = False  # set once the pool's tuples are claimed

    def extend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, beta: Tensor | None, **call: Any) -> Any:
        if call.get("out") is not None or not call.get("inplace_update", True):  # multi-item scoring
            return super().extend(q, k, v, g, beta, **call)
        if g is not None and beta is not None:  # a captured prefill activates the gates regardless
            return self._prefill(q, k, v, g, beta, None, call), None, None
        gate = self._gate(call["A_log"], call["dt_bias"], call)
        return self._prefill(q, k, v, call["a"], call["b"], gate, call), None, None

    def _kept_by_verify(self, requests: int, call: dict[str, Any]) -> dict[str, Any] | None:
        if call.get("u_states_buffer") is None:
            return super()._kept_by_verify(requests, call)
        if not self.writes_tuples:
            return None
        u, k, g = call["u_states_buffer"], call["k_states_buffer"], call["g_states_buffer"]
        return {"records": as_records(u, k, g, call["intermediate_state_indices"][:requests])}


class PlaKDAKernel(_PlaKernel, TritonKDAKernel):  # type: ignore[misc]
    is_kda = True
    supports_packed_decode_safe_gate = True
    supports_fused_chain_verify = False  # that kernel would run in place of `target_verify`

    def extend(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **call: Any) -> Any:
        if call.get("A_log") is None or not call.get("beta_is_raw"):
            return super().extend(q, k, v, g, beta, **call)
        out = self._prefill(q, k, v, g, beta, self._gate(call["A_log"], call["dt_bias"], call), call)
        return (out, None) if call.get("return_intermediate_states") else out

    def _kept_by_verify(self, requests: int, call: dict[str, Any]) -> dict[str, Any] | None:
        if not call.get("cache_ring"):
            return super()._kept_by_verify(requests, call)
        k, v, g, beta = (call[f"replayssm_{name}"] for name in ("rawk", "rawv", "g", "beta"))
        if call["intermediate_states_buffer"] is not None or k.shape[1] != v.shape[1] or k.shape[2] > MAX_RECORDS:
            return None
        rows = call.get("ring_indices")
        return {"records": Records(k, v, g, beta, None if rows is None else rows[:requests], normalize_keys=True)}
