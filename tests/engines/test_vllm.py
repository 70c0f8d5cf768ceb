"""vLLM's real layers, metadata builders and paged cache, with the plug-in and without it. See docs/vllm.md."""

import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import distributed
from vllm.config import DeviceConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.olmo_gdn_linear_attn import OlmoHybridGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.workspace import init_workspace_manager

HIDDEN, BLOCKS, DRAFTS = 48, 40, 3
DTYPE = torch.float16  # the interpreter gets bf16 wrong
GDN = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 4}
GDN |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64}
KDA = {"head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 4, "kda_layers": [1]}
BOUNDED = {"use_full_rank_gate": True, "gate_lower_bound": -5.0}
MODELS = {
    "qwen3.5": (QwenGatedDeltaNetAttention, GDN, {}),
    "qwen3-next": (QwenGatedDeltaNetAttention, GDN, {"gqa_interleaved_layout": True}),
    "olmo": (OlmoHybridGatedDeltaNetAttention, GDN | {"linear_allow_neg_eigval": True}, {}),
    "kimi-linear": (KimiGatedDeltaNetAttention, {"linear_attn_config": KDA}, {}),
    "kimi-k3": (KimiK3DeltaAttention, {"linear_attn_config": KDA | BOUNDED}, {}),
}
LOAD = """
import vllm
{}
from vllm.plugins import load_general_plugins
load_general_plugins()
from vllm.model_executor.custom_op import op_registry_oot
print("replaced", len(op_registry_oot))
"""


def gather_states(pool, slots, has_initial_state):
    return torch.where(has_initial_state[:, None, None, None], pool[slots], 0)


def scatter_states(pool, states, slots):
    pool[slots] = states.to(pool.dtype)


@pytest.fixture(scope="module", autouse=True)
def _engine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PLA_VLLM", "1")
        load_general_plugins()
        # Without a GPU vLLM has no platform, and its layers take their CUDA route. It only needs a device.
        patch.setattr(type(current_platform), "device_type", "cpu")
        patch.setattr(type(current_platform), "current_device", lambda self: "cpu", raising=False)
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
                patch.setattr(module, "PIN_MEMORY", False)
        # These two only move rows for the stock layers, and insist on a GPU.
        for layer in (QwenGatedDeltaNetAttention, KimiGatedDeltaNetAttention, KimiK3DeltaAttention):
            module = sys.modules[layer.__module__]
            patch.setattr(module, "gather_initial_states", gather_states)
            patch.setattr(module, "scatter_states", mock.Mock(side_effect=scatter_states), raising=False)
        with set_current_vllm_config(VllmConfig(device_config=DeviceConfig("cpu"))):
            distributed.init_distributed_environment(1, 0, f"file://{tmp_path_factory.mktemp('vllm')}/store", 0, "gloo")
            distributed.initialize_model_parallel()
        init_workspace_manager(torch.device("cpu"))
        yield
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


class Model:
    """One layer on a paged cache of random states. All models of one name have the same weights and states."""

    def __init__(self, name, *, plugged_in, drafts=0, prefix_caching=False, changes=None):
        layer_class, sizes, options = MODELS[name]
        sizes = sizes | (changes or {})
        text = SimpleNamespace(hidden_size=HIDDEN, hidden_act="silu", rms_norm_eps=1e-6, **sizes)
        self.config = config = VllmConfig(device_config=DeviceConfig("cpu"))
        config.model_config = SimpleNamespace(dtype=DTYPE, hf_text_config=text, is_moe=False, is_diffusion=False)
        if drafts:
            config.speculative_config = SimpleNamespace(
                num_speculative_tokens=drafts, enable_adaptive_verification=False, parallel_drafting=False,
                max_num_new_slots_for_drafting=0,
            )  # fmt: skip
        cache = config.cache_config
        cache.enable_prefix_caching, cache.mamba_ssm_cache_dtype = prefix_caching, "float32"
        cache.mamba_block_size = cache.hash_block_size = cache.cache_hit_alignment_tokens = 64
        registry = mock.patch.dict(op_registry_oot, clear=not plugged_in)
        with registry, set_current_vllm_config(config), set_default_torch_dtype(DTYPE):
            self.layer = layer = layer_class(text, config, prefix="layers.0.attention", **options)
        assert (type(layer) is layer_class) != plugged_in

        torch.manual_seed(1)
        for label, parameter in layer.named_parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.5)
            parameter.add_({"A_log": -1, "dt_bias": -3}.get(label, 0))  # a long memory, so that the states matter
        self.spec = layer.get_kv_cache_config(config).spec
        self.pages = torch.zeros(BLOCKS, 1, 1, self.spec.page_size_bytes + 256, dtype=torch.int8)
        layer.bind_kv_cache(self.pages)
        for state in layer.kv_cache:
            state.normal_(std=0.3)
        self.builder = layer.get_attn_backend().get_builder_cls()(
            self.spec, [layer.prefix], config, torch.device("cpu")
        )

    def metadata(self, requests):
        """A request is (tokens computed, new tokens, drafts accepted in its last step or None without drafts)."""
        computed, new, accepted = zip(*requests, strict=True)
        lengths = (torch.tensor(computed) + torch.tensor(new)).int()
        offsets = torch.tensor([0, *new]).cumsum(0).int()
        table = (1 + torch.randperm(BLOCKS - 1, generator=torch.Generator().manual_seed(2))).int()
        table = table[: 6 * len(new)].view(-1, 6) * (torch.tensor(new) > 0)[:, None]
        common = CommonAttentionMetadata(
            query_start_loc=offsets, query_start_loc_cpu=offsets, seq_lens=lengths, seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(new), num_actual_tokens=sum(new), max_query_len=max(new), max_seq_len=int(lengths.max()),
            block_table_tensor=table, slot_mapping=torch.zeros(sum(new), dtype=torch.long),
            is_prefilling=torch.tensor([a is None and (n > 1 or c == 0) and n > 0 for c, n, a in requests]),
        )  # fmt: skip
        if self.config.cache_config.enable_prefix_caching:
            self.builder.mamba_aligned_state_indices = table.gather(1, (lengths[:, None].long() - 1) // 64)
        counts = torch.tensor([a or 1 for a in accepted], dtype=torch.int32)
        drafted = torch.tensor([-1 if a is None else n - 1 for _, n, a in requests])
        return self.builder.build(0, common, counts, drafted)

    def step(self, requests, run=None):
        batch = self.metadata(requests)
        torch.manual_seed(3)
        hidden = torch.randn(batch.num_actual_tokens + 2, HIDDEN, dtype=DTYPE)  # padded, as for a graph
        positions = [] if isinstance(self.layer, QwenGatedDeltaNetAttention) else [None]
        with set_forward_context({self.layer.prefix: batch}, self.config):
            return (run(self.layer, hidden) if run else self.layer(hidden, *positions))[:-2]


@pytest.fixture
def compare(assert_same, kernel_calls):
    """Runs the steps on both models, and returns the kinds of call that reached PLA."""

    def run(name, *steps, **options):
        stock, ours = Model(name, plugged_in=False, **options), Model(name, plugged_in=True, **options)
        for requests in steps:
            assert_same(ours.step(requests), stock.step(requests))
            for actual, expected in zip(ours.layer.kv_cache, stock.layer.kv_cache, strict=True):
                assert_same(actual, expected)
        assert not ours.pages[..., -256:].any()
        return [type(call).__name__.removesuffix("Call") for call in kernel_calls]

    return run


def test_it_is_off_unless_it_is_turned_on(fresh_process):
    assert "replaced 0" in fresh_process(LOAD.format(""))


def test_it_loads_through_its_entry_point(fresh_process):
    assert "replaced 4" in fresh_process(LOAD.format(""), PLA_VLLM="1")


def test_another_release_keeps_its_own_kernels(fresh_process):
    printed = fresh_process(LOAD.format("vllm.__version__ = '0.36.0'"), PLA_VLLM="1")
    assert "replaced 0" in printed
    assert "PLA knows vllm 0.35.0, and found 0.36.0" in printed


def test_every_override_has_the_parameters_of_the_method_that_it_replaces():
    compared = set()
    for replacement in op_registry_oot.values():
        overrides, original = replacement.__bases__
        for name, method in vars(overrides).items():
            if inspect.isfunction(method) and hasattr(original, name):
                theirs = inspect.signature(getattr(original, name))
                assert list(inspect.signature(method).parameters) == list(theirs.parameters)
                compared.add(name)
    assert compared == {
        "_forward", "_forward_core", "_forward_core_decode_spec_fused_norm", "_warmup_prefill_kernels",
        "get_cache_checkpoint_alignment",
    }  # fmt: skip


@pytest.mark.parametrize("name", MODELS)
def test_prefill_then_decode_then_both(compare, name):
    prefill = [(0, 20, None), (9, 5, None), (0, 1, None)]
    decode = [(20, 1, None), (14, 1, None), (1, 1, None)]
    both = [(21, 1, None), (15, 1, None), (2, 20, None), (0, 2, None)]
    assert compare(name, prefill, decode, both) == ["Conv", "Prefill", "Decode", "Conv", "Prefill", "Decode"]


@pytest.mark.parametrize("name", MODELS)
def test_drafts_alone_and_beside_other_requests(compare, name):
    plain = [(8, 1, None), (8, 1, None)]
    drafts = [(9, 4, 1), (9, 2, 3), (9, 4, 4)]
    interleaved = [(12, 4, 3), (10, 1, None), (11, 3, 2), (0, 9, None)]
    apart = [(14, 4, 2), (11, 1, None)]
    calls = compare(name, plain, drafts, interleaved, apart, drafts=DRAFTS)
    last = ["Decode"] if name == "kimi-k3" else ["Conv", "Prefill"]  # the shared builder counts it as a prefill
    assert calls == ["Decode", "Verify", "Verify", "Conv", "Prefill", "Verify", *last]


@pytest.mark.parametrize("name", ["qwen3.5", "kimi-linear", "kimi-k3"])
def test_the_checkpoints_of_the_prefix_cache(compare, kernel_calls, monkeypatch, name):
    monkeypatch.setattr(type(current_platform), "is_cuda_alike", lambda self: name == "qwen3.5")
    compare(name, [(70, 1, None), (0, 140, None), (0, 9, None), (64, 70, None)], prefix_caching=True)
    assert kernel_calls[1].checkpoint_positions.flatten().tolist() == [128, 0, 64]


@pytest.mark.parametrize("name", ["qwen3.5", "kimi-k3"])
def test_the_other_layout_of_the_convolution(compare, monkeypatch, name):
    monkeypatch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", "DS")
    get_conv_state_layout.cache_clear()
    try:
        assert len(compare(name, [(3, 1, None), (5, 6, None)], [(4, 4, 1), (11, 4, 2)], drafts=DRAFTS)) == 4
    finally:
        get_conv_state_layout.cache_clear()


def test_the_route_that_fuses_the_norm_into_qwens_verify(assert_same, kernel_calls):
    def through_the_packed_operator(layer, hidden):
        out = hidden.new_empty(len(hidden), layer.num_v_heads, layer.head_v_dim)
        projections = layer.in_proj_qkvz(hidden)[0], layer.in_proj_ba(hidden)[0]
        layer._forward_core_fused_norm_packed(*projections, out)
        return layer.out_proj(out.flatten(1))[0]

    stock, ours = (Model("qwen3.5", plugged_in=on, drafts=DRAFTS) for on in (False, True))
    ours.layer._can_use_fused_gdn_mtp_decode = lambda batch: True  # it asks for vLLM's CUDA library
    requests = [(9, 4, 2), (9, 3, 4)]
    assert_same(ours.step(requests, through_the_packed_operator), stock.step(requests))
    assert_same(ours.layer.kv_cache[1], stock.layer.kv_cache[1])
    assert [call.norm is not None for call in kernel_calls] == [True]


@pytest.mark.parametrize("name", ["qwen3.5", "kimi-k3"])
def test_a_run_without_metadata_does_nothing(kernel_calls, name):
    model = Model(name, plugged_in=True)
    before, positions = model.pages.clone(), [] if name == "qwen3.5" else [None]
    with set_forward_context(None, model.config):
        model.layer(torch.randn(4, HIDDEN, dtype=DTYPE), *positions)
    assert not kernel_calls
    assert torch.equal(model.pages, before)


def test_k3_asks_for_checkpoints_that_pla_can_write():
    stock, ours = (Model("kimi-k3", plugged_in=on).layer for on in (False, True))
    stock.kda_prefill_backend = ours.kda_prefill_backend = "flashkda"
    assert (stock.get_cache_checkpoint_alignment(), ours.get_cache_checkpoint_alignment()) == (16, 64)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3.5", {"linear_conv_kernel_dim": 3}),
        ("kimi-linear", {"linear_attn_config": KDA | {"short_conv_kernel_size": 3}}),
    ],
)
def test_a_layer_that_pla_cannot_serve_says_so_and_keeps_its_kernels(compare, name, changes):
    with mock.patch("pla.integrations.vllm.layers._logger") as logger:
        assert compare(name, [(5, 1, None)], changes=changes) == []
    assert "has width 4, and this one has 3" in logger.warning.call_args.args[-1]
