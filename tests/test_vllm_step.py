"""The vLLM plug-in's step on a cache laid out as vLLM's, without vLLM's layers. The GPU tests need only its kernels."""

from itertools import accumulate, pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import silu

from pla import kernels, reference
from pla.integrations._packed import split_qkv
from pla.integrations.vllm.step import Layer, Tokens, run_step

BLOCKS, WINDOW = 12, 4
VLLM_OPS = "vllm.third_party.flash_linear_attention.ops"


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def make_layer(rule, device, dim=128, lower_bound=None):
    heads, value_heads = (2, 4) if rule == "gdn" else (4, 4)
    channels, taps = (2 * heads + value_heads) * dim, 3 + WINDOW - 1
    conv_bytes, state_bytes = 2 * taps * channels, 4 * value_heads * dim * dim
    pages = torch.zeros(BLOCKS, conv_bytes + state_bytes + 256, dtype=torch.int8, device=device)
    conv_state = pages[:, :conv_bytes].view(torch.bfloat16).view(BLOCKS, taps, channels).normal_()
    state = pages[:, conv_bytes:-256].view(torch.float32).view(BLOCKS, value_heads, dim, dim).normal_(std=0.3)
    bias = torch.randn((value_heads,) if rule == "gdn" else (value_heads, dim), device=device) - 3
    gate = kernels.Gate(torch.randn(value_heads, device=device) / 4 - 0.5, bias, lower_bound)
    weight = (torch.randn(channels, 4, device=device) / 2).to(torch.bfloat16 if rule == "gdn" else torch.float32)

    def convolve_drafts(x, *args, out, **kwargs):  # it is vLLM's, so any function will do
        return out.copy_(silu(x))

    return Layer(gate, weight, None, conv_state.transpose(1, 2), state, convolve_drafts, mock.Mock())


def make_tokens(layer, count):
    """Column slices of one projection, and an output that starts as NaN."""
    channels, (heads, dim) = len(layer.conv_weight), layer.state.shape[1:3]
    widths = [channels, layer.gate.dt_bias.numel(), heads, 16 - heads]
    x, g, beta, _ = torch.randn(count, sum(widths), device=layer.state.device).bfloat16().split(widths, dim=1)
    return Tokens(x, g.unflatten(1, layer.gate.dt_bias.shape), beta, x.new_full((count, heads, dim), torch.nan))


def indices(values, layer):
    return torch.tensor(values, dtype=torch.int32, device=layer.state.device)


def plain_batch(layer, lengths, slots, decodes, fresh=()):
    return SimpleNamespace(
        num_actual_tokens=sum(lengths), num_decodes=decodes, num_prefills=len(lengths) - decodes, num_spec_decodes=0,
        non_spec_query_start_loc=indices([0, *accumulate(lengths)], layer),
        non_spec_state_indices_tensor=indices([[slot, -1] for slot in slots], layer)[:, 0],  # of the block table
        has_initial_state=indices([slot not in fresh for slot in slots], layer).bool(), checkpoint=None,
    )  # fmt: skip


def draft_batch(layer):
    """Two requests, and the padding of a CUDA graph."""
    return SimpleNamespace(
        num_actual_tokens=3 * WINDOW, num_decodes=0, num_prefills=0, num_spec_decodes=3,
        spec_query_start_loc=indices([0, 4, 7, 7], layer), num_accepted_tokens=indices([3, 1, 1], layer),
        spec_state_indices_tensor=indices([[5, 2, 9, 7], [1, 11, 4, 3], [0, 0, 0, 0]], layer),
    )  # fmt: skip


def convolved(layer, batch, tokens, dtype):
    """What vLLM's convolution hands to its recurrence in a plain step. The layer is left as it is."""
    conv = reference.Conv(layer.conv_weight, layer.conv.state.clone())
    return reference.causal_conv_prefill(
        tokens.x.to(dtype), conv, cu_seqlens=batch.non_spec_query_start_loc,
        slots=batch.non_spec_state_indices_tensor, has_initial_state=batch.has_initial_state,
    )  # fmt: skip


def assert_same(actual, expected, limit=0.005):
    """For each token or slot by itself, so that a wrong one cannot hide."""
    actual, expected = actual.double().flatten(1), expected.double().flatten(1)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    assert errors.max() < limit, errors


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_decodes_beside_prefills_with_a_checkpoint(rule):
    layer = make_layer(rule, "cpu", dim=16)
    batch, tokens = plain_batch(layer, [1, 1, 70, 5], [3, 9, 4, 1], decodes=2, fresh=[1]), make_tokens(layer, 77)
    offsets, rows = indices([0, 0, 64, 0], layer), indices([0, 0, 7, 0], layer)
    batch.checkpoint = SimpleNamespace(offsets=offsets.tolist(), checkpoint_offsets=offsets, state_indices=rows)
    pool = layer.state.clone()
    expected = getattr(reference, f"{rule}_prefill")(
        *split_qkv(convolved(layer, batch, tokens, torch.bfloat16), pool), tokens.g, tokens.beta, pool,
        cu_seqlens=batch.non_spec_query_start_loc, slots=batch.non_spec_state_indices_tensor,
        has_initial_state=batch.has_initial_state, gate=layer.gate, normalize_qk=True,
        checkpoints=reference.Checkpoints(pool, offsets[:, None], rows[:, None]),
    )  # fmt: skip
    with kernels.use_backend("reference"):
        run_step(layer, batch, tokens)
    assert_same(tokens.out, expected)
    assert_same(layer.state, pool)
    layer.export_conv_windows.assert_called_once()


def test_a_checkpoint_that_the_kernels_would_skip_is_refused():
    layer = make_layer("kda", "cpu", dim=16)
    batch, before = plain_batch(layer, [70], [3], decodes=0), layer.conv_state.clone()
    batch.checkpoint = SimpleNamespace(offsets=[48])
    with pytest.raises(ValueError, match="expected multiples of 64"):
        run_step(layer, batch, make_tokens(layer, 70))
    assert torch.equal(layer.conv_state, before)


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_decode_is_one_call_on_the_engines_own_memory(kernel_calls, rule):
    layer = make_layer(rule, "cpu", dim=16)
    batch, tokens = plain_batch(layer, [1, 1, 1], [3, 9, 0], decodes=3), make_tokens(layer, 4)
    name = f"{rule}_layer_step"
    with kernels.use_backend("reference"), mock.patch.object(kernels, name, wraps=getattr(kernels, name)) as step:
        run_step(layer, batch, tokens)
    (*given, conv), options = step.call_args
    given += [conv.state, options["out"], options["slots"]]
    own = [*tokens[:3], layer.state, layer.conv_state, tokens.out, batch.non_spec_state_indices_tensor]
    assert [tensor.data_ptr() for tensor in given] == [tensor.data_ptr() for tensor in own]
    assert len(kernel_calls) == 1
    assert not tokens.out[2].any()
    assert tokens.out[3].isnan().all()


def vllm_recurrence(layer, packed, tokens, pool, offsets, table, accepted):
    """vLLM's general kernel, in fp32. It writes the state after token t to column t of its slot table."""
    update = pytest.importorskip(f"{VLLM_OPS}.fused_sigmoid_gating").fused_sigmoid_gating_delta_rule_update
    q, k, v, g, beta = (tensor[None].float() for tensor in (*split_qkv(packed, pool), tokens.g, tokens.beta))

    def run(rows, offsets, table, accepted):
        return update(
            layer.gate.A_log, g[:, rows], beta[:, rows], layer.gate.dt_bias, q[:, rows], k[:, rows], v[:, rows],
            initial_state=pool, cu_seqlens=offsets, ssm_state_indices=table, num_accepted_tokens=accepted,
            use_qk_l2norm_in_kernel=True, is_kda=layer.is_kda,
        )[0][0]  # fmt: skip

    if not layer.is_kda:
        return run(slice(None), offsets, table, accepted)
    # It steps from one token's KDA gate to the next by HV rather than HV * K, so it gets one token at a time.
    out, one_token, second_column = torch.zeros_like(v[0]), indices([0, 1], layer), indices([2], layer)
    for (start, end), slots, count in zip(pairwise(offsets.tolist()), table.tolist(), accepted.tolist(), strict=True):
        for t, (source, target) in zip(range(start, end), pairwise([slots[count - 1], *slots]), strict=False):
            out[t] = run(slice(t, t + 1), one_token, indices([[target, source]], layer), second_column)[0]
    return out


@pytest.mark.gpu
def test_gdn_decode_against_vllms_packed_kernel():
    module = pytest.importorskip(f"{VLLM_OPS}.fused_recurrent")
    layer = make_layer("gdn", "cuda")
    batch, pool = plain_batch(layer, [1] * 4, [3, 9, 4, 0], decodes=4), layer.state.clone()
    for _ in range(3):
        tokens = make_tokens(layer, 4)
        expected = torch.empty_like(tokens.out, dtype=torch.float32)
        module.fused_recurrent_gated_delta_rule_packed_decode(
            convolved(layer, batch, tokens, torch.float32), tokens.g.float(), tokens.beta.float(), layer.gate.A_log,
            layer.gate.dt_bias, 128**-0.5, pool, expected[:, None], batch.non_spec_state_indices_tensor.contiguous(),
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        run_step(layer, batch, tokens)
        assert_same(tokens.out, expected)
        assert_same(layer.state, pool, 1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_decodes_beside_prefills_against_vllms_recurrent_kernel(rule):
    layer, slots = make_layer(rule, "cuda"), [3, 9, 4, 1]
    batch, tokens = plain_batch(layer, [1, 1, 150, 37], slots, decodes=2, fresh=[1]), make_tokens(layer, 189)
    pool = layer.state.clone()
    pool[1], layer.state[1] = 0, torch.nan
    packed = convolved(layer, batch, tokens, torch.float32)
    packed[2:] = packed[2:].bfloat16()  # only prefill rounds the convolution's output
    table = indices([[slot] * 150 for slot in slots], layer)
    expected = vllm_recurrence(
        layer, packed, tokens, pool, batch.non_spec_query_start_loc, table, indices([1] * 4, layer)
    )
    run_step(layer, batch, tokens)
    assert_same(tokens.out, expected, 0.01)  # the limit of prefill is for a whole sequence, and this is for each token
    assert_same(layer.state, pool)


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_drafts_against_vllms_recurrent_kernel(rule):
    layer = make_layer(rule, "cuda")
    batch, tokens, pool = draft_batch(layer), make_tokens(layer, 3 * WINDOW), layer.state.clone()
    expected = vllm_recurrence(
        layer, silu(tokens.x), tokens, pool,
        batch.spec_query_start_loc, batch.spec_state_indices_tensor, batch.num_accepted_tokens,
    )  # fmt: skip
    run_step(layer, batch, tokens)
    assert_same(tokens.out[:7], expected[:7])
    assert not tokens.out[7:].any()
    assert_same(layer.state, pool, 1e-4)


@pytest.mark.gpu
@pytest.mark.hopper
def test_bounded_kda_against_flashkda():
    pytest.importorskip("vllm._flashkda_C")
    layer, slots = make_layer("kda", "cuda", lower_bound=-5.0), [3, 9, 4, 1]
    batch, tokens = plain_batch(layer, [1, 1, 150, 37], slots, decodes=2, fresh=[1]), make_tokens(layer, 189)
    pool, flashkda, gate = layer.state.clone(), torch.ops._flashkda_C, layer.gate
    pool[1] = 0
    q, k, v = split_qkv(convolved(layer, batch, tokens, torch.bfloat16), pool)
    expected, final = torch.empty_like(tokens.out), torch.empty_like(pool[slots])
    workspace = q.new_empty(flashkda.get_workspace_size(len(q), q.shape[1], len(slots)), dtype=torch.uint8)
    flashkda.fwd(
        *(tensor[None].contiguous() for tensor in (q, k, v, tokens.g, tokens.beta)), 128**-0.5, expected[None],
        workspace, gate.A_log, gate.dt_bias, gate.lower_bound,
        cu_seqlens=batch.non_spec_query_start_loc, initial_state=pool[slots], final_state=final,
    )  # fmt: skip
    pool[slots] = final
    run_step(layer, batch, tokens)
    # Both sides round to bf16 on the way, and neither is the exact result.
    assert_same(tokens.out, expected, 0.02)
    assert_same(layer.state, pool, 0.02)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_prefill_follows_the_layers_batch_invariance(batch_invariant):
    layer = make_layer("kda", "cpu", dim=16)
    layer.batch_invariant = batch_invariant
    with mock.patch.object(kernels, "kda_prefill") as prefill, kernels.use_backend("reference"):
        run_step(layer, plain_batch(layer, [5], [2], decodes=0), make_tokens(layer, 5))
    assert prefill.call_args.kwargs["batch_invariant"] is batch_invariant
