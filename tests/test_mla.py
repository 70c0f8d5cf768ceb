"""MLA decode and the split-K reduction: the reference, the contract, dispatch, diagnostics and the example."""

import inspect
import math
import re
import runpy
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from serving_calls import MLA_OPERATORS, invoke, parameters, serving_call
from torch.nn.functional import scaled_dot_product_attention

import pla.kernels
import pla.reference
from pla._dump import read_dump
from pla.kernels import UnsupportedCallError, dispatch, use_backend
from pla.reference import mla_decode, mla_splitk_reduce
from validation.harness.arguments import bits, named_tensors
from validation.harness.definitions import Random
from validation.mla.judge import solve_decode
from validation.mla.recipe import MlaRecipe, ReduceRecipe

CPU = torch.device("cpu")
DRAFTS = MlaRecipe(lengths=(40, 0, 3, 17), queries=(3, 1, 2, 0), window=3, heads=2, page_size=16, pages=12)
RAGGED = ReduceRecipe(queries=(2, 0, 1), window=2, depth=8)
EXAMPLE = Path(__file__).parents[1] / "examples/hybrid_decode_step.py"


def build(recipe, **changes):
    return recipe.but(**changes)(Random("test", CPU))


def flat_call(operator, **changes):
    return parameters(operator).flatten((), build(DRAFTS if operator == "mla_decode" else RAGGED, **changes))


@pytest.mark.parametrize("fp8", [False, True])
def test_the_reference_agrees_with_scaled_dot_product_attention(fp8):
    call = build(DRAFTS, lengths=(40, 1, 3, 17), queries=(3, 1, 3, 2), fp8=fp8, size_range=3)
    cache, offsets, out = call["cache"], call["cu_seqlens"].tolist(), solve_decode(call)["out"]
    content = cache.content.double() * (cache.scales[..., None] if fp8 else 1)
    latent, queries = torch.cat([content, cache.rotary], -1), torch.cat([call["q"], call["q_rotary"]], -1).double()
    for n, length in enumerate(call["lengths"].tolist()):
        keys, rows = latent[call["page_table"][n]].flatten(0, 1)[None, :length], slice(*offsets[n : n + 2])
        causal = torch.ones(length, length, dtype=torch.bool).tril()[rows.start - rows.stop :]
        expected = scaled_dot_product_attention(
            queries[rows].transpose(0, 1), keys, keys[..., :512], attn_mask=causal, scale=call["scale"]
        )
        torch.testing.assert_close(out[rows], expected.transpose(0, 1), rtol=0, atol=1e-12)


def test_a_page_outside_the_cache_is_left_out_and_an_empty_request_gets_zeros():
    holed, closed = build(DRAFTS), build(DRAFTS)
    holed["page_table"][0, 1] = 12
    closed["page_table"][0, 1], closed["lengths"][0] = closed["page_table"][0, 2], 40 - 16
    assert torch.equal(mla_decode(**holed), mla_decode(**closed))
    assert holed["out"].flatten(1).any(1).tolist() == [True, True, True, False, True, True]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("base2", [False, True])
def test_merged_partitions_are_the_softmax_over_all_keys(base2, normalized):
    random = Random("merge", CPU)
    scores, values = 5 * random.normal(4, 2, 6, 10).double(), random.normal(4, 2, 10, 8).double()
    scores[1] = -math.inf  # which makes this partition's result NaN
    expected = torch.cat([*scores], -1).softmax(-1) @ torch.cat([*values], -2)
    maxima = scores.amax(-1)
    weights = (scores - maxima[..., None]).exp()
    sums = weights.sum(-1)
    partials = weights @ values / (sums[..., None] if normalized else 1)
    arguments, options = (partials, maxima / math.log(2 if base2 else math.e), sums), {"normalized": normalized}
    torch.testing.assert_close(mla_splitk_reduce(*arguments, base2=base2, **options), expected)

    out = torch.ones(5, 2, 8, dtype=torch.float64)
    mla_splitk_reduce(*arguments, base2=base2, cu_seqlens=torch.tensor([0, 1, 4]), out=out, **options)
    torch.testing.assert_close(out.flatten(0, 1), torch.cat([expected[0, :2], expected[1], torch.zeros(2, 8)]))


@pytest.mark.parametrize("operator", MLA_OPERATORS)
def test_kernels_and_reference_have_the_same_signature(operator):
    assert inspect.signature(getattr(pla.kernels, operator)) == inspect.signature(getattr(pla.reference, operator))


BAD_CALLS = [
    ("mla_decode", "q", lambda x: x[..., :128], r"shape \[T, H, 512\]"),
    ("mla_decode", "q", lambda x: x[:, :0], "at least one head"),
    ("mla_decode", "q", lambda x: x.requires_grad_(), "no gradient"),
    ("mla_decode", "q_rotary", lambda x: x[:, :1], r"shape \[6, 2, 64\]"),
    ("mla_decode", "q_rotary", lambda x: x.half(), "dtype torch.bfloat16"),
    ("mla_decode", "cache.content", lambda x: x.to(torch.float8_e5m2), "torch.bfloat16 or torch.float8_e4m3fn"),
    ("mla_decode", "cache.content", lambda x: x[:, :0], "page size of 0"),
    ("mla_decode", "cache.rotary", lambda x: x[1:], r"shape \[12, 16, 64\]"),
    ("mla_decode", "cache.rotary", lambda x: x.to("meta"), "on cpu"),
    ("mla_decode", "cache.scales", lambda x: None, "a tensor, got NoneType"),
    ("mla_decode", "cache.scales", lambda x: x.half(), "dtype torch.float32"),
    ("mla_decode", "page_table", lambda x: x[1:], r"shape \[4, pages of a request\]"),
    ("mla_decode", "lengths", lambda x: x.float(), "torch.int32 or torch.int64"),
    ("mla_decode", "scale", lambda x: None, "a number"),
    ("mla_decode", "scale", lambda x: math.inf, "a finite number"),
    ("mla_decode", "window", lambda x: 9, "1 to 8"),
    ("mla_decode", "partitions", lambda x: 0, "1 to 1024"),
    ("mla_decode", "out", lambda x: x[:1].expand_as(x), "do not overlap"),
    ("mla_splitk_reduce", "partials", lambda x: x[0], r"shape \[partitions, batch, rows, depth\]"),
    ("mla_splitk_reduce", "maxima", lambda x: x[1:], r"shape \[5, 3, 4\]"),
    ("mla_splitk_reduce", "sums", lambda x: x.long(), "dtype"),
    ("mla_splitk_reduce", "base2", lambda x: 2, "a bool"),
    ("mla_splitk_reduce", "cu_seqlens", lambda x: x[1:], "4 offsets for a batch of 3"),
    ("mla_splitk_reduce", "out", lambda x: None, "since it gives T and H"),
    ("mla_splitk_reduce", "out", lambda x: x.transpose(0, 1), "divides the 4 rows"),
]


@pytest.mark.parametrize(("operator", "name", "spoil", "complaint"), BAD_CALLS)
def test_a_bad_call_is_refused_before_anything_is_written(operator, name, spoil, complaint):
    flat = flat_call(operator, **{"fp8": True} if operator == "mla_decode" else {})
    with pytest.raises((TypeError, ValueError), match=f"^{name}: expected .*{complaint}"):
        invoke(operator, flat | {name: spoil(flat[name])})
    assert flat["out"].isnan().all()


def test_arguments_that_do_not_go_together_are_refused():
    call = build(DRAFTS)
    for changes, complaint in (
        ({"cache": call["cache"].content}, "cache: expected a LatentCache"),
        ({"cache": replace(call["cache"], scales=torch.ones(12, 16))}, "cache.scales: expected None"),
        ({"cu_seqlens": None, "window": 4}, "q: expected whole windows of 4 tokens"),
    ):
        with pytest.raises((TypeError, ValueError), match=complaint):
            mla_decode(**call | changes)


@pytest.mark.parametrize("operator", MLA_OPERATORS)
def test_on_hopper_a_call_falls_through_to_triton_in_silence_and_cuda_says_why(operator, monkeypatch):
    served = []
    for name in ("cuda", "triton"):
        monkeypatch.setattr(dispatch.BACKENDS[name], "require", lambda device: None)
    monkeypatch.setattr(dispatch.BACKENDS["triton"], "run", served.append)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        invoke(operator, flat_call(operator))
    with use_backend("cuda"), pytest.raises(UnsupportedCallError, match=r"no MLA kernels.*triton"):
        invoke(operator, flat_call(operator))
    assert invoke(operator, flat_call(operator, dtype=torch.float64)).isfinite().all()
    assert len(served) == 1


def test_fp32_attention_is_left_to_the_reference(monkeypatch):
    monkeypatch.setattr(dispatch.BACKENDS["triton"], "require", lambda device: None)
    with use_backend("triton"), pytest.raises(UnsupportedCallError, match="fp32"):
        pla.kernels.mla_decode(**build(DRAFTS, dtype=torch.float32))


def test_an_fp8_cache_is_compiled_in_one_graph_for_every_batch_size():
    torch.compiler.reset()
    compiled = torch.compile(pla.kernels.mla_decode, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, lengths in (("default", (40, 3, 9, 5, 1)), ("fail_on_recompile", (5, 20))):
        call = build(DRAFTS, fp8=True, lengths=lengths, queries=None, table_width=7) | {"out": None}
        with torch.compiler.set_stance(stance), use_backend("reference"):
            assert torch.equal(compiled(**call), mla_decode(**call))


@pytest.mark.parametrize("fp8", [False, True])
def test_the_sanity_check_passes_nan_wherever_it_is_not_read(fp8, monkeypatch):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    call, reduction = build(DRAFTS, fp8=fp8), build(RAGGED)
    call["q"][3], call["page_table"][1], call["page_table"][3] = math.nan, -1, -1
    reduction["partials"][:2], reduction["sums"][0], reduction["maxima"][1] = math.nan, 0, -math.inf
    assert mla_decode(**call).isfinite().all()
    assert mla_splitk_reduce(**reduction).isfinite().all()


@pytest.mark.parametrize(
    ("operator", "name", "place", "value", "complaint"),
    [
        ("mla_decode", "lengths", [0], 65, "the 64 that the page table holds"),
        ("mla_decode", "lengths", [2], 1, "2 query tokens"),
        ("mla_decode", "lengths", [3], -1, "0 for padding"),
        ("mla_decode", "page_table", [0, 2], 12, "a page from 0 to 11"),
        ("mla_decode", "page_table", [2, 0], -1, "a page from 0 to 11"),
        ("mla_decode", "cu_seqlens", [4], 7, "T = 6"),
        ("mla_decode", "cu_seqlens", [2], 2, "decreas"),
        ("mla_decode", "q", [5, 1, 7], math.nan, "finite"),
        ("mla_decode", "q_rotary", [0, 0, 0], math.inf, "finite"),
        ("mla_decode", "cache.content", [None, 7, 3], math.nan, "finite"),
        ("mla_decode", "cache.rotary", [None, 7, 3], math.nan, "finite"),
        ("mla_decode", "cache.scales", [None, 7], math.nan, "finite"),
        ("mla_splitk_reduce", "partials", [4, 2, 1, 0], math.nan, "finite"),
        ("mla_splitk_reduce", "maxima", [0, 0, 3], math.inf, "finite"),
        ("mla_splitk_reduce", "sums", [1, 0, 0], -2.0, ">= 0"),
    ],
)
def test_the_sanity_check_names_a_mistake_and_its_place(operator, name, place, value, complaint, monkeypatch):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    flat = flat_call(operator, **{"fp8": True} if operator == "mla_decode" else {})
    place = [int(flat["page_table"][0, 2]) if index is None else index for index in place]
    flat[name][tuple(place)] = value
    with pytest.raises(ValueError, match=f"^{name}: expected .*{complaint}.* at {re.escape(f'{name}{place}')}"):
        invoke(operator, flat)


def test_the_sanity_check_refuses_too_many_tokens_and_an_output_in_the_queries(monkeypatch):
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    call = build(DRAFTS)
    with pytest.raises(ValueError, match="at most window = 2 tokens, got 3 in request 0"):
        mla_decode(**call | {"window": 2})
    with pytest.raises(ValueError, match=r"^out: expected memory of its own"):
        mla_decode(**call | {"out": call["q"]})


@pytest.mark.parametrize("fp8", [False, True])
def test_a_dump_keeps_only_the_pages_that_the_table_names_and_replays(fp8, monkeypatch, tmp_path):
    call = build(DRAFTS, fp8=fp8)
    call["page_table"][0, 1] = 99
    monkeypatch.setenv("PLA_DUMP", str(tmp_path))
    out = mla_decode(**call)
    monkeypatch.delenv("PLA_DUMP")
    (path,) = tmp_path.iterdir()
    saved = read_dump(path).arguments
    pages = call["page_table"].unique()[:-1]
    assert len(pages) == 6
    for name, tensor in named_tensors({"cache": call["cache"]}).items():
        assert torch.equal(bits(named_tensors(saved)[name]), bits(tensor[pages]))
        assert named_tensors(saved)[name].stride() == tensor.stride()
    assert torch.equal(mla_decode(**saved), out)


def test_a_dump_of_the_reduction_replays(monkeypatch, tmp_path):
    monkeypatch.setenv("PLA_DUMP", str(tmp_path))
    out = invoke("mla_splitk_reduce", serving_call("mla_splitk_reduce"), pla.reference)
    (path,) = tmp_path.iterdir()
    assert torch.equal(mla_splitk_reduce(**read_dump(path).arguments), out)


def test_the_example_attends_to_every_token_so_far(kernel_calls, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--requests", "2", "--steps", "3"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with use_backend("reference"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert re.fullmatch(r"3 eager steps on cpu: .* RMS is \d\.\d+\n", capsys.readouterr().out)
    assert [type(call).__name__ for call in kernel_calls] == (3 * ["DecodeCall"] + ["MlaCall"]) * 3
    assert kernel_calls[-1].cache.content.any(2).sum(1).tolist() == [3, 3]


@pytest.mark.gpu
def test_the_examples_graph_follows_the_eager_steps_across_a_page():
    generate = runpy.run_path(str(EXAMPLE))["generate"]
    assert torch.equal(generate(4, 70, use_graph=True), generate(4, 70, use_graph=False))
