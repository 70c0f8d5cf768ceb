"""`pla.compat.fla` has FLA's signatures, and the results of its naive implementations."""

import inspect
from itertools import pairwise

import pytest
import torch
from batched_calls import batched_call, names_of, relative_error
from torch.nn.functional import normalize

from pla.compat import fla as compat
from pla.kernels import use_backend
from validation.metrics import PREFILL_LIMIT

pytest.importorskip("triton", reason="flash-linear-attention imports Triton")

import fla.ops
from fla.ops.gated_delta_rule.gate import naive_gdn_gate
from fla.ops.gated_delta_rule.naive import naive_recurrent_gated_delta_rule
from fla.ops.kda.gate import naive_kda_gate, naive_kda_lowerbound_gate
from fla.ops.kda.naive import naive_recurrent_kda
from fla.ops.lightning_attn import chunk as fla_lightning
from fla.ops.simple_gla.naive import naive_recurrent_simple_gla

RULES = {name: "gdn" if "delta" in name else "kda" if "kda" in name else "lightning" for name in compat.__all__}
DELTA_RULES = [name for name, rule in RULES.items() if rule != "lightning"]
NAIVE = {"gdn": naive_recurrent_gated_delta_rule, "kda": naive_recurrent_kda, "lightning": naive_recurrent_simple_gla}
RAW = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}


@pytest.fixture(autouse=True)
def on_the_reference():
    with use_backend("reference"):
        yield


def decay_of_fla(call):
    """The decays that FLA's Lightning function hands on to its kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fla_lightning, "chunk_simple_gla", lambda g_gamma, **_: g_gamma)
        return fla.ops.chunk_lightning_attn(call["q"], call["k"], call["v"], call["layer_idx"], call["num_layers"])


def run_naive(rule, call):
    batch, length, value_heads, _ = call["v"].shape
    inputs = {name: call[name] for name in ("v", "g", "beta") if name in call}
    inputs |= {name: call[name].repeat_interleave(value_heads // call[name].shape[2], dim=2) for name in "qk"}
    if rule == "lightning":
        inputs["g"] = decay_of_fla(call).expand(batch, length, value_heads)
    state = call["initial_state"]
    offsets = call["cu_seqlens"].tolist() if "cu_seqlens" in call else range(0, (batch + 1) * length, length)
    results = [
        NAIVE[rule](
            **{name: tensor.flatten(0, 1)[None, begin:end].float().clone() for name, tensor in inputs.items()},
            initial_state=None if state is None else state[n : n + 1].clone(),
            output_final_state=True,
            scale=call.get("scale"),
        )
        for n, (begin, end) in enumerate(pairwise(offsets))
    ]
    out = torch.cat([out[0] for out, _ in results]).unflatten(0, (batch, length))
    return out, torch.cat([state for _, state in results])


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=5e-5)


@pytest.mark.parametrize("name", RULES)
def test_the_signature_is_that_of_fla(name):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (compat, fla.ops)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("batch", "length", "options", "kernel"),
    [
        (1, 70, {}, "prefill"),
        (3, 5, {"scale": 0.7}, "prefill"),
        (2, 5, {"initial_state": None}, "prefill"),
        (2, 1, {"initial_state": None}, "prefill"),
        (3, 1, {"scale": 0.7}, "decode"),
        (1, 9, {"cu_seqlens": torch.tensor([0, 2, 9], dtype=torch.int32)}, "prefill"),
    ],
)
@pytest.mark.parametrize("name", RULES)
def test_the_results_are_those_of_fla(name, batch, length, options, kernel, kernel_calls):
    call = batched_call(RULES[name], batch, length, sequences=2 if "cu_seqlens" in options else None) | options
    out, final = getattr(compat, name)(**call)
    assert_same((out, final), run_naive(RULES[name], call))
    assert out.is_contiguous()
    assert final.is_contiguous()
    assert names_of(kernel_calls) == [f"{RULES[name]}_{kernel}"]


@pytest.mark.parametrize("output_final_state", [False, None, True])
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("name", RULES)
def test_the_initial_state_is_only_read(name, length, output_final_state):
    call = batched_call(RULES[name], 2, length) | {"output_final_state": output_final_state}
    before = call["initial_state"].clone()
    _, final = getattr(compat, name)(**call)
    assert torch.equal(call["initial_state"], before)
    assert (final is not None) == bool(output_final_state)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_no_tokens_keep_the_state(name, batch, backend):
    call = batched_call(RULES[name], batch, 0, device="cuda" if torch.cuda.is_available() else "cpu")
    with use_backend(backend):
        out, final = getattr(compat, name)(**call)
    assert out.shape == call["v"].shape
    assert torch.equal(final, call["initial_state"])


def test_as_many_tokens_as_sequences_is_not_taken_for_a_step():
    call = batched_call("gdn", 1, 2, sequences=2)
    out, final = compat.fused_recurrent_gated_delta_rule(**call, cu_seqlens=torch.tensor([0, 0, 2]))
    assert torch.equal(final[0], call["initial_state"][0])
    assert_same((out, final[1:]), run_naive("gdn", call | {"initial_state": call["initial_state"][1:]}))


@pytest.mark.parametrize("flag", ["state_v_first", "transpose_state_layout"])
@pytest.mark.parametrize("length", [1, 5])
@pytest.mark.parametrize("name", DELTA_RULES)
def test_a_state_with_v_first(name, length, flag):
    call = batched_call(RULES[name], 2, length)
    out, final = getattr(compat, name)(**call | {"initial_state": call["initial_state"].mT.contiguous(), flag: True})
    assert_same((out, final.mT), run_naive(RULES[name], call))
    assert final.is_contiguous()


@pytest.mark.parametrize(
    ("name", "options"),
    [(name, options) for name in DELTA_RULES for options in ({}, {"allow_neg_eigval": True}, {"dt_bias": None})]
    + [(name, options) for name in DELTA_RULES if "kda" in name for options in ({"lower_bound": -3}, {"A_log": None})],
)
def test_raw_gates_and_unnormalised_keys(name, options):
    rule = RULES[name]
    call = batched_call(rule, 2, 5)
    g, beta = call["g"] * 50 + 2, call["beta"].logit()
    raw = {
        "g": g,
        "beta": beta,
        "k": 3 * call["k"],
        "A_log": g[0, 0].reshape(4, -1)[:, 0],
        "dt_bias": g[1, 1].flatten(),
    }
    raw |= options
    parameters = (torch.zeros(4) if raw["A_log"] is None else raw["A_log"], raw["dt_bias"])
    if "lower_bound" in options:
        decay = naive_kda_lowerbound_gate(g, *parameters, lower_bound=options["lower_bound"])
    else:
        decay = (naive_kda_gate if rule == "kda" else naive_gdn_gate)(g, *parameters)
    activated = {"g": decay, "beta": call["beta"] * (1 + ("allow_neg_eigval" in options))}
    expected = run_naive(rule, call | activated | {"q": normalize(call["q"], dim=-1)})
    assert_same(getattr(compat, name)(**call | raw | RAW, use_qk_l2norm_in_kernel=True), expected)


def test_the_recurrent_gdn_needs_neither_g_nor_beta():
    call = batched_call("gdn", 2, 5)
    expected = run_naive("gdn", call | {"g": torch.zeros(2, 5, 4), "beta": torch.ones(2, 5, 4)})
    assert_same(compat.fused_recurrent_gated_delta_rule(**call | {"g": None, "beta": None}), expected)


def test_lightning_writes_to_out():
    call, out = batched_call("lightning", 2, 5), torch.full((2, 5, 4, 32), torch.nan)
    assert compat.fused_recurrent_lightning_attn(**call, out=out)[0] is out
    assert_same(out, run_naive("lightning", call)[0])


def test_a_step_reads_and_writes_the_callers_own_tensors(kernel_calls):
    call = batched_call("kda", 3, 1)
    call["q"] = call["q"].repeat_interleave(2, dim=-1)[..., ::2]
    out, final = compat.fused_recurrent_kda(**call)
    (step,) = kernel_calls
    given = [call[name] for name in ("q", "k", "v", "g", "beta", "initial_state")] + [out, final]
    used = [*step.inputs, step.g, step.beta, step.state, step.out, step.final.pool]
    assert [tensor.data_ptr() for tensor in used] == [tensor.data_ptr() for tensor in given]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("chunk_gated_delta_rule", {"cp_context": object()}, NotImplementedError, "cp_context"),
        ("chunk_gated_delta_rule", {"return_intermediate_states": True}, NotImplementedError, "return_intermediate"),
        ("chunk_gated_delta_rule", {"use_beta_sigmoid_in_kernel": True}, NotImplementedError, "both g and beta"),
        ("chunk_gated_delta_rule", RAW, ValueError, "A_log"),
        ("chunk_gated_delta_rule", {"lower_bound": -5.0}, TypeError, "lower_bound"),
        ("chunk_gated_delta_rule", {"cu_seqlens": torch.tensor([0, 5, 10])}, ValueError, "batch of 1"),
        ("chunk_gated_delta_rule", {"initial_state": torch.zeros(3, 4, 16, 32)}, ValueError, "initial_state"),
        ("chunk_gated_delta_rule", {"state_v_first": True}, ValueError, "initial_state"),
        ("chunk_gated_delta_rule", {"state_v_first": True, "transpose_state_layout": True}, ValueError, "both"),
        ("chunk_gated_delta_rule", {"g": torch.zeros(5, 2, 4)}, ValueError, "g: expected shape"),
        ("chunk_gated_delta_rule", {"g": torch.zeros(2, 5, 4, requires_grad=True)}, ValueError, "no gradient"),
        ("fused_recurrent_gated_delta_rule", {"gk": torch.zeros(2, 5, 4, 16)}, NotImplementedError, "gk"),
        ("fused_recurrent_gated_delta_rule", {"gv": torch.zeros(2, 5, 4, 32)}, NotImplementedError, "gv"),
        ("fused_recurrent_gated_delta_rule", {"beta": torch.zeros(2, 5, 4, 32)}, ValueError, "beta"),
        ("chunk_kda", {"cp_context": object()}, NotImplementedError, "cp_context"),
        ("chunk_kda", {"return_intermediate_states": True}, NotImplementedError, "return_intermediate"),
        ("chunk_kda", {"use_gate_in_kernel": True}, NotImplementedError, "both g and beta"),
        ("chunk_kda", {"allow_neg_eigval": True}, ValueError, "allow_neg_eigval"),
        ("chunk_kda", RAW | {"safe_gate": True}, ValueError, "lower_bound"),
        ("fused_recurrent_kda", RAW | {"dt_bias": torch.zeros(4)}, ValueError, "dt_bias"),
        ("fused_recurrent_kda", {"ssm_state_indices": torch.arange(2)}, TypeError, "ssm_state_indices"),
        ("chunk_lightning_attn", {"state_v_first": True}, TypeError, "state_v_first"),
        ("chunk_lightning_attn", {"layer_idx": 13}, ValueError, "layer_idx"),
        ("fused_recurrent_lightning_attn", {"reverse": True}, NotImplementedError, "reverse"),
        ("fused_recurrent_lightning_attn", {"out": torch.zeros(5, 2, 4, 32).transpose(0, 1)}, ValueError, "contiguous"),
        *[(name, {"head_first": True}, TypeError, "head_first") for name in RULES],
    ],
)
def test_what_is_not_served_raises(name, options, error, message, kernel_calls):
    with pytest.raises(error, match=message):
        getattr(compat, name)(**batched_call(RULES[name], 2, 5) | options)
    assert not kernel_calls


@pytest.mark.parametrize("length", [1, 5])
def test_it_traces_as_one_graph(length):
    call = batched_call("kda", 2, length)
    options = RAW | {"A_log": torch.ones(4), "dt_bias": torch.ones(64)}
    compiled = torch.compile(compat.chunk_kda, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**call, **options), compat.chunk_kda(**call, **options))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("batch", "length"), [(2, 70), (1, 70), (1, 0), (3, 1)])
@pytest.mark.parametrize("name", [name for name in RULES if name.startswith("chunk")])
def test_the_cuda_back_end_serves_the_layout_that_a_convolution_leaves(name, batch, length):
    call = batched_call(RULES[name], batch, length, dims=(128, 128), dtype=torch.bfloat16, device="cuda")
    call |= {name: call[name].movedim(1, -1).contiguous().movedim(-1, 1) for name in "qkv"}
    expected_out, expected_final = getattr(compat, name)(**call)
    with use_backend("cuda"):
        out, final = getattr(compat, name)(**call)
    assert relative_error(final, expected_final) < PREFILL_LIMIT
    assert length == 0 or relative_error(out, expected_out) < PREFILL_LIMIT
