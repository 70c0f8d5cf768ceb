"""One scheduler step of one vLLM layer, from the projections to the recurrence's output. It imports nothing of vLLM.

`batch` is vLLM's `GDNAttentionMetadata`, or Kimi K3's subclass of it. Its speculative requests have one set of index
tensors, and all others a second set, in which plain decodes come before prefills. Slot 0 is padding.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from pla import kernels
from pla._options import CHECKPOINT_INTERVAL, CONV_WIDTH, Checkpoints, Conv, Gate, GatedNorm
from pla.integrations._packed import split_qkv


class Tokens(NamedTuple):
    x: Tensor  # [T, C]: q, k and v before the convolution
    g: Tensor  # [T, HV] for GDN and [T, HV, K] for KDA; raw
    beta: Tensor  # [T, HV]; raw
    out: Tensor  # [T, HV, V]

    def rows(self, start: int, count: int) -> "Tokens":
        if start == 0 and count == len(self.x):
            return self
        return Tokens(*(tensor[start : start + count] for tensor in self))


@dataclass(slots=True)
class Layer:
    gate: Gate
    conv_weight: Tensor  # [C, 4]
    conv_bias: Tensor | None
    conv_state: Tensor  # [slots, C, 3 + draft tokens]; outside speculation only the first three columns count
    state: Tensor  # [slots, HV, V, K]
    # vLLM's `causal_conv1d_update`. Its draft history slides within one slot, which PLA's convolution cannot follow.
    convolve_drafts: Callable[..., Tensor]
    # vLLM's `MambaPrefillCheckpointExporter.export`, for the convolution's part of a checkpoint.
    export_conv_windows: Callable[..., None]
    batch_invariant: bool = False

    @property
    def is_kda(self) -> bool:
        return self.gate.dt_bias.ndim == 2

    @property
    def conv(self) -> Conv:
        return Conv(self.conv_weight, self.conv_state[..., : CONV_WIDTH - 1], self.conv_bias)


def fuses_norm(batch: Any) -> bool:
    """Whether one kernel writes all of this step's output, and so can apply the output norm."""
    return bool(batch.num_prefills == 0 and not (batch.num_decodes and batch.num_spec_decodes))


def run_step(layer: Layer, batch: Any, tokens: Tokens, norm: GatedNorm | None = None) -> None:
    """Writes the first `num_actual_tokens` rows of `tokens.out`. `norm` has a gate for just those."""
    if norm is not None and not fuses_norm(batch):
        raise ValueError("norm: expected a step of decodes alone or of drafts alone, got a mixed one or a prefill")
    tokens = tokens.rows(0, batch.num_actual_tokens)
    if not batch.num_spec_decodes:
        _run_plain(layer, batch, tokens, norm)
    elif not (batch.num_prefills or batch.num_decodes):
        _verify(layer, batch, tokens, norm)
    elif getattr(batch, "spec_token_start", None) is not None:
        plain_tokens = batch.num_prefill_tokens + batch.num_decode_tokens
        _verify(layer, batch, tokens.rows(batch.spec_token_start, batch.num_spec_decode_tokens), None)
        _run_plain(layer, batch, tokens.rows(batch.non_spec_token_start, plain_tokens), None)
    else:
        # The two kinds interleave, so each is gathered, as it is for vLLM's own kernels.
        for run, rows in ((_verify, batch.spec_token_indx), (_run_plain, batch.non_spec_token_indx)):
            x, g, beta = (tensor.index_select(0, rows) for tensor in tokens[:3])
            out = tokens.out.new_empty((len(rows), *tokens.out.shape[1:]))
            run(layer, batch, Tokens(x, g, beta, out), None)
            tokens.out.index_copy_(0, rows, out)


def _run_plain(layer: Layer, batch: Any, tokens: Tokens, norm: GatedNorm | None) -> None:
    if batch.num_prefills:
        # It goes first, because it zeroes the output rows of the decodes.
        _prefill(layer, batch, tokens)
        tokens = tokens.rows(0, batch.num_decodes)
    if batch.num_decodes:
        layer_step = kernels.kda_layer_step if layer.is_kda else kernels.gdn_layer_step
        layer_step(
            tokens.x, tokens.g, tokens.beta, layer.state, layer.conv,
            slots=batch.non_spec_state_indices_tensor[: len(tokens.x)],
            gate=layer.gate, normalize_qk=True, norm=norm, out=tokens.out, slot_zero_is_padding=True,
        )  # fmt: skip


def _prefill(layer: Layer, batch: Any, tokens: Tokens) -> None:
    first, checkpoint, checkpoints = batch.num_decodes, batch.checkpoint, None
    if checkpoint is not None:
        # The kernels would skip such a checkpoint, and the prefix cache would then serve a block that nobody wrote.
        if any(offset % CHECKPOINT_INTERVAL for offset in checkpoint.offsets):
            raise ValueError(f"checkpoint: expected multiples of {CHECKPOINT_INTERVAL}, got {checkpoint.offsets}")
        positions, slots = checkpoint.checkpoint_offsets[first:, None], checkpoint.state_indices[first:, None]
        checkpoints = Checkpoints(layer.state, positions, slots)
    sequences = {
        "cu_seqlens": batch.non_spec_query_start_loc[first:],
        "slots": batch.non_spec_state_indices_tensor[first:],
        "has_initial_state": batch.has_initial_state[first:],
        "slot_zero_is_padding": True,
    }
    q, k, v = split_qkv(kernels.causal_conv_prefill(tokens.x, layer.conv, **sequences), layer.state)
    prefill = kernels.kda_prefill if layer.is_kda else kernels.gdn_prefill
    prefill(
        q, k, v, tokens.g, tokens.beta, layer.state,
        checkpoints=checkpoints, gate=layer.gate, normalize_qk=True, out=tokens.out,
        batch_invariant=layer.batch_invariant, **sequences,
    )  # fmt: skip
    if checkpoint is not None:
        layer.export_conv_windows(
            checkpoint, raw_qkv=tokens.x, conv_state=layer.conv_state, cu_seqlens=batch.non_spec_query_start_loc
        )


def _verify(layer: Layer, batch: Any, tokens: Tokens, norm: GatedNorm | None) -> None:
    requests = batch.num_spec_decodes
    table, accepted = batch.spec_state_indices_tensor[:requests], batch.num_accepted_tokens[:requests]
    offsets, window = batch.spec_query_start_loc[: requests + 1], table.shape[1]
    convolved = layer.convolve_drafts(
        tokens.x, layer.conv_state, layer.conv_weight, layer.conv_bias, "silu",
        conv_state_indices=table[:, 0], num_accepted_tokens=accepted, query_start_loc=offsets, max_query_len=window,
        out=tokens.x.new_empty(tokens.x.shape),
    )  # fmt: skip
    verify = kernels.kda_verify if layer.is_kda else kernels.gdn_verify
    verify(
        *split_qkv(convolved, layer.state), tokens.g, tokens.beta, layer.state,
        window=window, cu_seqlens=offsets, slots=table, accepted=accepted,
        gate=layer.gate, normalize_qk=True, norm=norm, out=tokens.out, slot_zero_is_padding=True,
    )  # fmt: skip
