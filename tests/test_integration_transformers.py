"""Real model classes with small random weights give the stock results on PLA."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from batched_calls import batched_call, names_of, relative_error

from pla.integrations import transformers as integration
from pla.kernels import use_backend
from pla.kernels.cuda import decode_launch, prefill_launch
from validation.bench import first_token, fla_settings

transformers = pytest.importorskip("transformers")

# The old name is the one that all supported releases take.
pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

VOCABULARY = 96
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LINEAR_LAYERS = SMALL["layer_types"].count("linear_attention")
# Every token takes every expert, so that rounding cannot change a route.
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 32, "head_dim": 32}
LATENT_ATTENTION = {"kv_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32}
MODELS = {
    "qwen3_next": ("Qwen3NextConfig", QWEN_EXPERTS),
    "qwen3_5": ("Qwen3_5TextConfig", {"head_dim": 32}),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", QWEN_EXPERTS),
    "olmo_hybrid": ("OlmoHybridConfig", {}),
    "kimi_linear": ("KimiLinearConfig", EXPERTS | LATENT_ATTENTION),
}


def module_of(family):
    return import_module(f"transformers.models.{family}.modeling_{family}")


@pytest.fixture(autouse=True)
def stock():
    """The stock path is transformers' own PyTorch code, though FLA is installed."""
    with fla_settings.hidden():
        for family in MODELS:
            module_of(family)
    with use_backend("reference"):
        yield
    integration.disable()


def small_model(family, dims=(16, 32), dtype=torch.float32, device="cpu"):
    config_class, options = MODELS[family]
    if family == "kimi_linear":
        heads = {"linear_num_heads": 2, "linear_head_dim": dims[0]}
    else:
        heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        heads |= {"linear_key_head_dim": dims[0], "linear_value_head_dim": dims[1]}
    torch.manual_seed(0)
    config = getattr(transformers, config_class)(**SMALL, **options, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-5, -2)  # a slow decay, or a lost state would hardly show
    return model.to(device, dtype).eval()


def random_tokens(batch, length, device="cpu"):
    return torch.randint(1, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(1)).to(device)


def kernels_of(family, *phases):
    rule = "kda" if family == "kimi_linear" else "gdn"
    return [f"{rule}_{phase}" for phase in phases for _ in range(LINEAR_LAYERS)]


@torch.no_grad()
def logits_in_parts(model, tokens, lengths):
    cache, logits = None, []
    for part in tokens.split(lengths, dim=1):
        result = model(part, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        logits.append(result.logits)
    return logits


@pytest.mark.parametrize("family", MODELS)
def test_greedy_generation_from_a_padded_batch(family, kernel_calls):
    model, prompt = small_model(family), random_tokens(2, 70)
    prompt[0, :9] = 0
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, attention_mask=prompt != 0, **options)
    integration.enable()
    actual = model.generate(prompt, attention_mask=prompt != 0, **options)
    assert names_of(kernel_calls) == kernels_of(family, "prefill", "decode", "decode", "decode")
    assert torch.equal(actual.sequences, expected.sequences)
    assert max(map(relative_error, actual.logits, expected.logits)) < 1e-4


@pytest.mark.parametrize("family", MODELS)
def test_a_prompt_in_parts_on_a_model_built_after_enable(family, kernel_calls):
    tokens, lengths = random_tokens(1, 12), [1, 6, 1, 4]
    integration.enable()
    model = small_model(family)
    actual = logits_in_parts(model, tokens, lengths)
    integration.disable()
    expected = logits_in_parts(model, tokens, lengths)
    assert names_of(kernel_calls) == kernels_of(family, "prefill", "prefill", "decode", "prefill")
    assert max(map(relative_error, actual, expected)) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5", "kimi_linear"])
def test_speculative_decoding_rolls_back_to_the_right_state(family, kernel_calls):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of transformers cannot roll a recurrent state back")
    model, prompt = small_model(family), torch.arange(1, VOCABULARY)[None]  # so that every token has a draft
    options = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    integration.enable()
    actual = model.generate(prompt, prompt_lookup_num_tokens=2, **options)
    assert len(kernel_calls) > 5 * LINEAR_LAYERS  # some steps were spent on drafts that were then rejected
    assert torch.equal(actual.sequences, expected.sequences)
    assert max(map(relative_error, actual.logits, expected.logits)) < 1e-4


@pytest.mark.parametrize("family", MODELS)
def test_the_hopper_kernels_take_the_layouts_of_the_model(family, kernel_calls):
    integration.enable()
    logits_in_parts(small_model(family, (128, 128), torch.bfloat16), random_tokens(1, 12), [6, 5, 1])
    *prefills, _, step = kernel_calls
    assert [prefill_launch.declines(call) for call in prefills] == [None] * 2 * LINEAR_LAYERS
    assert decode_launch.declines(step) is None


@pytest.mark.parametrize("family", MODELS)
def test_training_stays_with_the_original(family, kernel_calls):
    model, tokens = small_model(family).train(), random_tokens(2, 5)

    def gradient():
        return torch.autograd.grad(model(tokens, labels=tokens).loss, model.get_input_embeddings().weight)[0]

    expected = gradient()
    integration.enable()
    assert torch.equal(gradient(), expected)
    assert not kernel_calls


def test_so_does_a_head_size_that_the_kernels_lack(kernel_calls):
    model, tokens = small_model("qwen3_5", dims=(24, 24)), random_tokens(1, 6)
    expected = logits_in_parts(model, tokens, [5, 1])
    integration.enable()
    assert all(map(torch.equal, logits_in_parts(model, tokens, [5, 1]), expected))
    assert not kernel_calls


def test_packed_sequences_are_kept_apart():
    call = batched_call("gdn", 1, 9)
    inputs = [call[name] for name in ("q", "k", "v", "g", "beta")]
    integration.enable()
    chunk = module_of("qwen3_5").torch_chunk_gated_delta_rule
    packed, _ = chunk(*inputs, cu_seqlens=torch.tensor([0, 4, 9]), use_cache=False)
    torch.testing.assert_close(packed[:, 4:], chunk(*[x[:, 4:] for x in inputs])[0])


@torch.no_grad()
def test_compile_keeps_the_kernels_and_export_leaves_them_out(kernel_calls):
    layer = small_model("qwen3_5").model.layers[0].linear_attn
    hidden = torch.randn(2, 5, 64)
    expected = layer(hidden)
    integration.enable()
    assert relative_error(torch.compile(layer, fullgraph=True, backend="eager")(hidden), expected) < 1e-4
    assert names_of(kernel_calls) == ["gdn_prefill"]

    class Probe(torch.nn.Module):
        def forward(self, *inputs):
            return integration._switched("gdn", lambda q, k, v, g, beta: v + 1)(*inputs)

    call = batched_call("gdn", 1, 2)
    inputs = tuple(call[name] for name in ("q", "k", "v", "g", "beta"))
    assert torch.equal(torch.export.export(Probe(), inputs).module()(*inputs), call["v"] + 1)


def test_disable_undoes_any_number_of_enables():
    before = [dict(vars(module_of(family))) for family in MODELS]
    integration.enable()
    integration.enable()
    assert all(vars(module_of(family)) != names for family, names in zip(MODELS, before, strict=True))
    integration.disable()
    integration.disable()
    assert [vars(module_of(family)) for family in MODELS] == before


def test_an_unknown_release_is_refused_before_anything_is_switched(monkeypatch):
    before = dict(vars(module_of("qwen3_next")))
    monkeypatch.delattr(module_of("kimi_linear"), "recurrent_kimi_delta_attention")
    with pytest.raises(ImportError, match="has no recurrent_kimi_delta_attention"):
        integration.enable()
    assert vars(module_of("qwen3_next")) == before
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.2.0")
    with pytest.raises(ImportError, match=r"transformers>=5\.17,<6.*found 5\.2\.0"):
        integration.enable()


def test_the_example_runs(tmp_path, monkeypatch, capsys, kernel_calls):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    small_model("olmo_hybrid").save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", "w5 w6 w7", "--model", str(tmp_path), "--tokens", "2"])
    runpy.run_path(Path(__file__).parents[1] / "examples/transformers_generate.py", run_name="__main__")
    printed = capsys.readouterr().out.split()
    assert (printed[:3], len(printed)) == (["w5", "w6", "w7"], 5)
    assert names_of(kernel_calls) == kernels_of("olmo_hybrid", "prefill", "decode")


def test_the_first_token_benchmark_times_each_contender(tmp_path, monkeypatch, kernel_calls):
    heads = {"head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    monkeypatch.setattr(first_token, "SHAPE", SMALL | heads)
    results = tmp_path / "results.json"
    assert first_token.main(["--device", "cpu", "--tokens", "5", "--repeats", "1", "--json", str(results)]) == 0
    stock_row, pla_row = json.loads(results.read_text())["rows"]
    assert (stock_row["contender"], pla_row["contender"]) == ("stock", "pla")
    assert names_of(kernel_calls) == kernels_of("qwen3_5", "prefill", "prefill")
    assert pla_row["logit_difference"] < 0.03


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("family", MODELS)
def test_on_hopper_in_bf16(family, kernel_calls):
    """The stock path in fp32 is the truth, and its own bf16 run shows how far rounding alone moves the logits."""
    model = small_model(family, (128, 128), torch.bfloat16, "cuda")
    tokens, lengths = random_tokens(2, 203, "cuda"), [130, 70, 1, 1, 1]
    rounded = logits_in_parts(model, tokens, lengths)
    integration.enable()
    with use_backend("cuda"):
        actual = logits_in_parts(model, tokens, lengths)
    integration.disable()
    exact = logits_in_parts(model.float(), tokens, lengths)
    assert names_of(kernel_calls) == kernels_of(family, "prefill", "prefill", "decode", "decode", "decode")

    actual, rounded, exact = (torch.cat(parts, dim=1).float() for parts in (actual, rounded, exact))
    noise = relative_error(rounded, exact)
    for phase in (slice(0, 130), slice(130, 200), slice(200, None)):
        assert relative_error(actual[:, phase], exact[:, phase]) < 2 * noise
    best, second = exact.topk(2).values.unbind(-1)
    decided = best - second > 4 * (rounded - exact).abs().amax(-1)  # random weights leave many near ties
    assert decided.sum() > 50
    assert torch.equal(actual.argmax(-1)[decided], rounded.argmax(-1)[decided])
