"""SGLang's real back ends and pools, with the plug-in and without it. See docs/sglang.md."""

import inspect
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend
from sglang.srt.layers.attention.linear import selection
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.layers.attention.linear.kda_backend import KDAAttnBackend
from sglang.srt.layers.radix_linear_attention import RadixLinearAttention
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_model
from sglang.test.kits.attention_unittest.attention_methods import gdn_attention, kda_attention

from pla.integrations.sglang import hooks

HEADS, DIM, WINDOW, SLOTS = 2, 32, 4, 8
DTYPE = torch.float16  # the interpreter gets bf16 wrong
MODELS = {"gdn": None, "kda": None, "bounded-kda": -5.0}  # their lower bounds
TUPLES = {"enable_linear_lossless_verify": True, "speculative_eagle_topk": 1}
LOAD = """
import sglang
{}
from sglang.srt.plugins import HookRegistry, load_plugins
load_plugins()
print("hooked", len(HookRegistry._patched))
"""


@pytest.fixture(scope="module", autouse=True)
def _engine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLA_SGLANG", "1")
        load_plugins()


class Model:
    """One layer on SGLang's own mock runner. All models of one name have the same weights and states."""

    def __init__(self, name, mode, lengths, *, plugged_in, **pool_options):
        self.is_gdn = is_gdn = name == "gdn"
        kit, rule = (gdn_attention, "GDN") if is_gdn else (kda_attention, "KDA")
        key_heads = 1 if is_gdn else HEADS
        case = getattr(kit, f"{rule}AttentionCase")(
            name, "triton", mode, key_heads, HEADS, 1, (64,) * len(lengths), lengths
        )
        config = getattr(kit, f"Tiny{rule}ModelConfig")(num_heads=key_heads, head_dim=DIM, context_len=256)
        with mock.patch.object(kit, "HybridReqToTokenPool", partial(kit.HybridReqToTokenPool, **pool_options)):
            runner = getattr(kit, f"Mock{rule}ModelRunner")(
                case=case, model_config=config, dtype=DTYPE, device="cpu", max_context_len=256,
                head_dim=DIM, head_k_dim=DIM, head_v_dim=DIM, runner_batch_size=SLOTS,
            )  # fmt: skip
        backends = selection.select_linear_attn_backends(
            launch=selection.LinearAttnLaunch.from_published(),
            model=selection.LinearAttnModelFacts(family=selection.LinearAttnFamily.OTHER),
            platform=selection.LinearAttnPlatformFacts.probe(),
        )
        reason = hooks._reason_to_stand_aside if plugged_in else lambda backend: "this model is the oracle"
        with (
            get_model().override(linear_attn_backends=backends),
            mock.patch.object(hooks, "_reason_to_stand_aside", reason),
        ):
            self.backend = (GDNAttnBackend if is_gdn else KDAAttnBackend)(runner)
        self.runner, self.cache = runner, self.backend.state_pool.mamba_cache
        self.batch = kit._make_forward_batch(case, runner, max_context_len=256, device="cpu")
        self.batch.spec_info = SimpleNamespace(draft_token_num=lengths[0], ragged_verify_layout=None)

        torch.manual_seed(1)
        self.cache.temporal.normal_(std=0.3)
        self.cache.conv[0].normal_()
        tokens, channels = case.num_input_tokens, (2 * key_heads + HEADS) * DIM
        gates = HEADS if is_gdn else HEADS * DIM
        self.layer = RadixLinearAttention(
            0, key_heads, key_heads, HEADS, DIM, DIM, DIM, conv_weights=torch.randn(channels, 2, dtype=DTYPE),
            A_log=torch.randn(HEADS if is_gdn else (1, 1, HEADS, 1)) / 2 - 1, dt_bias=torch.randn(gates) - 3,
            lower_bound=MODELS[name],
        )  # fmt: skip
        x, a, b = (torch.randn(tokens, width, dtype=DTYPE) for width in (channels, gates, HEADS))
        self.inputs = (x, a, b) if is_gdn else (x, a if mode.is_decode() else a[None], b[None])

    def run(self):
        self.backend.init_forward_metadata(self.batch)
        return self.forward()

    def forward(self):
        forward = self.backend.forward_decode if self.batch.forward_mode.is_decode() else self.backend.forward_extend
        return forward(self.layer, self.batch, *(tensor.clone() for tensor in self.inputs))[0]

    def track(self, lengths):
        """Asks for the state at the last multiple of 64 within each length, in the last slots. 0 asks for none."""
        self.batch.mamba_track_mask = torch.tensor(lengths) > 0
        self.batch.mamba_track_seqlens = 64 + torch.tensor(lengths)
        self.batch.mamba_track_indices = SLOTS - torch.arange(len(lengths))


def pair(*arguments, **options):
    return [Model(*arguments, plugged_in=on, **options) for on in (True, False)]


def kinds(calls):
    return [type(call).__name__.removesuffix("Call") for call in calls]


def test_it_is_off_unless_it_is_turned_on(fresh_process):
    assert "hooked 0" in fresh_process(LOAD.format(""))


def test_it_loads_through_its_entry_point(fresh_process):
    assert "hooked 4" in fresh_process(LOAD.format(""), PLA_SGLANG="1")


def test_another_release_keeps_its_own_kernels(fresh_process):
    printed = fresh_process(LOAD.format("sglang.__version__ = '1.1.0'"), PLA_SGLANG="1")
    assert "hooked 0" in printed
    assert "PLA knows sglang 1.0.1, and found 1.1.0" in printed


@pytest.mark.parametrize("kernel", [hooks.PlaGDNKernel, hooks.PlaKDAKernel])
@pytest.mark.parametrize("method", ["packed_decode", "decode", "extend", "target_verify"])
def test_a_method_binds_all_that_the_triton_kernels_does(kernel, method):
    ours, theirs = (inspect.signature(getattr(owner, method)) for owner in (kernel, kernel.__bases__[1]))
    positional = [p.name for p in theirs.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert getattr(kernel, method).__module__ == kernel.__module__
    assert list(ours.bind(*positional).arguments) == positional
    assert ours.bind(**dict.fromkeys(theirs.parameters))


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_decode_with_a_padded_request(assert_same, kernel_calls, name, packed):
    ours, stock = pair(name, ForwardMode.DECODE, (1, 1, 1))
    ours.backend.kernel_dispatcher.supports_packed_decode = packed
    for model in (ours, stock):
        model.backend.init_forward_metadata(model.batch)
        model.backend.forward_metadata.mamba_cache_indices[2] = -1
    out = ours.forward()
    assert_same(out[:2], stock.forward()[:2])
    assert not out[2].any()
    assert_same(ours.cache.temporal[0], stock.cache.temporal[0])
    assert kinds(kernel_calls) == ["Decode"]


@pytest.mark.parametrize("tracked", [None, (70, 0, 64)])
@pytest.mark.parametrize("name", MODELS)
def test_prefill_and_the_states_that_the_prefix_cache_tracks(assert_same, kernel_calls, name, tracked):
    ours, stock = pair(name, ForwardMode.EXTEND, (70, 3, 64))
    before = ours.cache.temporal[0].clone()
    for model in (ours, stock) if tracked else ():
        model.track(tracked)
    assert_same(ours.run(), stock.run())
    assert_same(ours.cache.temporal[0], stock.cache.temporal[0])
    written = (ours.cache.temporal[0] != before).flatten(1).any(1).nonzero().flatten().tolist()
    assert written == ([1, 2, 3, 6, 8] if tracked else [1, 2, 3])
    assert kinds(kernel_calls) == ["Prefill"]


@pytest.mark.parametrize("name", MODELS)
def test_the_prefill_that_a_graph_captures(assert_same, kernel_calls, monkeypatch, name):
    monkeypatch.setattr(f"{GDNAttnBackend.__module__}.MAX_FUSED_QKV_SPLIT_DIM", 0)  # that split needs a GPU
    ours, stock = pair(name, ForwardMode.EXTEND, (70, 3, 64))
    for model in (ours, stock):
        model.track((70, 0, 64))
    execution = SimpleNamespace(mamba=SimpleNamespace(enable_mamba_extra_buffer=True))
    with mock.patch(f"{type(ours.backend).__module__}.get_exec", return_value=execution):
        ours.backend.init_prefill_graph_metadata(ours.batch)
    assert_same(ours.forward(), stock.run())
    assert_same(ours.cache.temporal[0], stock.cache.temporal[0])
    assert kinds(kernel_calls) == ["Prefill"]


@pytest.mark.parametrize("tree", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_verify_with_snapshots(assert_same, kernel_calls, name, tree):
    ours, stock = pair(name, ForwardMode.TARGET_VERIFY, (WINDOW,) * 2)
    before = ours.cache.temporal.clone()
    for model in (ours, stock) if tree else ():
        model.backend.topk = 2
        model.batch.spec_info.retrieve_next_token = torch.tensor([[1, 3, -1, -1], [1, -1, 3, -1]])
        model.batch.spec_info.retrieve_next_sibling = torch.tensor([[-1, 2, -1, -1]] * 2)
    assert_same(ours.run(), stock.run())
    assert_same(ours.cache.intermediate_ssm.flatten(0, 2), stock.cache.intermediate_ssm.flatten(0, 2))
    assert torch.equal(ours.cache.temporal, before)
    (call,) = kernel_calls
    assert call.parents[:, 1:].tolist() == [[0, 0, 1], [0, 0, 2]] if tree else call.parents is None


@pytest.mark.parametrize("track", [False, True])
def test_gdns_verify_with_tuples_and_their_commit(assert_same, kernel_calls, monkeypatch, track):
    monkeypatch.setattr(f"{HybridLinearAttnBackend.__module__}._REPLAY_USE_PTX", False)
    ours, stock = pair("gdn", ForwardMode.TARGET_VERIFY, (WINDOW,) * 3, **TUPLES)
    before = ours.cache.temporal[0].clone()
    assert_same(ours.run(), stock.run())
    for model in (ours, stock):
        slots = SimpleNamespace(working=torch.tensor([1, 2, 3]), track=torch.tensor([8, 7, 6]))
        tracking = (slots.track, torch.tensor([1, -1, 2])) if track else (None, None)
        hybrid = mock.Mock(linear_attn_backend=model.backend)
        # What is left to it is the convolution's window, and it insists on a GPU.
        with mock.patch(f"{HybridLinearAttnBackend.__module__}.scatter_mamba_states_after_mtp_verify"):
            HybridLinearAttnBackend.update_mamba_state_after_mtp_verify(
                hybrid, torch.tensor([3, 0, 2]), *tracking, None, state_slots=slots
            )
    assert_same(ours.cache.temporal[0], stock.cache.temporal[0])
    written = (ours.cache.temporal[0] != before).flatten(1).any(1).nonzero().flatten().tolist()
    assert written == ([1, 2, 3, 6, 8] if track else [1, 2, 3])
    assert kinds(kernel_calls) == ["Verify", "Commit"]


def test_kdas_verify_fills_the_rings_of_replayssm(assert_same, kernel_calls):
    ours, stock = pair("bounded-kda", ForwardMode.TARGET_VERIFY, (WINDOW,) * 2, enable_linear_replayssm_spec=True)
    assert_same(ours.run(), stock.run())
    for ring in ("rawk", "rawv", "g", "beta"):
        actual, expected = (getattr(model.cache, f"replayssm_{ring}")[0] for model in (ours, stock))
        assert expected.any()
        assert_same(actual, expected)
    assert kinds(kernel_calls) == ["Verify"]


@pytest.mark.parametrize(("name", "options"), [("kda", {}), ("gdn", TUPLES)])
def test_a_window_that_is_too_long_goes_to_sglangs_kernel(kernel_calls, name, options):
    ours, stock = pair(name, ForwardMode.TARGET_VERIFY, (33,), **options)
    assert torch.equal(ours.run(), stock.run())
    assert not kernel_calls


def test_deterministic_inference_keeps_sglangs_kernels(caplog):
    execution = SimpleNamespace(deterministic=SimpleNamespace(enable_deterministic_inference=True))
    with mock.patch.object(hooks, "get_exec", return_value=execution):
        model = Model("gdn", ForwardMode.DECODE, (1,), plugged_in=True)
    assert type(model.backend.kernel_dispatcher.decode_kernel) is hooks.TritonGDNKernel
    assert "GDN does not run on PLA: deterministic inference" in caplog.text
