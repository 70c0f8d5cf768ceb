"""The operators under torch.compile: one graph, the eager result, and no copy of a pool."""

import re

import pytest
import torch
from serving_calls import (
    EVERY_OPERATOR,
    MLA_OPERATORS,
    ROWS,
    assert_same_tensors,
    copy_of,
    invoke,
    parameters,
    serving_call,
    without,
)
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import pla.kernels
from pla.kernels import Conv, Gate, dispatch, gdn_decode, gdn_layer_step, use_backend


@pytest.fixture(autouse=True)
def _fresh_compiler_on_the_reference():
    torch.compiler.reset()
    with use_backend("reference"):
        yield


@pytest.fixture
def served(monkeypatch):
    """The calls that reach the back end."""
    calls, run = [], dispatch.BACKENDS["reference"].run
    monkeypatch.setattr(dispatch.BACKENDS["reference"], "run", lambda call: (calls.append(call), run(call)))
    return calls


def assert_only_allocates_outputs(code, outputs):
    """Inductor's program launches nothing but the operators."""
    (program,) = code
    body = re.sub(r"#.*", "", program[program.index("def call(") :])
    body = re.split(r"^def (?!call)", body, flags=re.MULTILINE)[0]  # without the benchmark that follows it
    assert not re.findall(r"fused|aten\.|copy_\(|clone", body), body
    assert body.count("empty_strided") == outputs, body


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "pla":
            self.calls.append((function, args))
            return None
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize("operator", EVERY_OPERATOR)
def test_inductor_runs_the_operator_on_the_callers_pools(operator, dynamic):
    flat = serving_call(operator)
    eager = copy_of(flat)
    compiled = torch.compile(getattr(pla.kernels, operator), fullgraph=True, dynamic=dynamic)
    out, code = run_and_get_code(compiled, **parameters(operator).unflatten(flat))
    assert_same_tensors(flat | {"out": out}, eager | {"out": invoke(operator, eager)})
    assert_only_allocates_outputs(code, int(out is not None))


@pytest.mark.parametrize("operator", EVERY_OPERATOR)
def test_opcheck(operator, monkeypatch):
    monkeypatch.setattr(pla.kernels.operators, "is_compiling", lambda: True)
    flat = serving_call(operator, lengths=(64, 3, 5))
    if "checkpoints.pool" in flat:
        flat["checkpoints.pool"] = flat["state"].clone()
    with Recorder() as recorder:
        invoke(operator, flat)
    ((overload, operands),) = recorder.calls
    if "out" in flat:
        operands[list(flat).index("out")].zero_()
    assert set(torch.library.opcheck(overload, operands).values()) == {"SUCCESS"}


@pytest.mark.parametrize("operator", EVERY_OPERATOR)
def test_an_eager_call_stays_clear_of_the_dispatcher(operator, served):
    with Recorder() as recorder:
        invoke(operator, serving_call(operator))
    assert (len(recorder.calls), len(served)) == (0, 1)


@pytest.mark.parametrize("operator", ["gdn_prefill", "kda_decode", "gdn_layer_step"])
def test_one_graph_serves_every_batch_size(operator):
    compiled = torch.compile(getattr(pla.kernels, operator), fullgraph=True, dynamic=True, backend="aot_eager")
    stances = ("default", "fail_on_recompile", "fail_on_recompile")
    for stance, slots in zip(stances, ((7, -1, 2, 0, 1), (3, 4), (1, 2, 3, 4, 5, 6, 7)), strict=True):
        flat = serving_call(operator, slots, lengths=(len(slots) + 65,))
        eager = copy_of(flat)
        with torch.compiler.set_stance(stance):
            out = compiled(**parameters(operator).unflatten(flat))
        assert_same_tensors(flat | {"out": out}, eager | {"out": invoke(operator, eager)})


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_views_of_one_page_with_storages_of_their_own_are_not_copied(dynamic):
    def views(pages):
        conv_state = pages.view(torch.bfloat16)[:, :192].view(-1, 3, 64).mT
        state = pages.view(torch.float32)[:, 96:].view(-1, 2, 16, 16)
        return {"conv.state": torch.from_dlpack(conv_state), "state": torch.from_dlpack(state)}

    flat = without(serving_call("gdn_layer_step"), "ring")
    layers = torch.randn(2, ROWS, 96 + 512).bfloat16().float().view(torch.uint8)
    expected = layers.clone()
    compiled = torch.compile(gdn_layer_step, fullgraph=True, dynamic=dynamic)
    first, second = (parameters("gdn_layer_step").unflatten(flat | views(pages)) for pages in layers)
    out, code = run_and_get_code(compiled, **first)
    assert_only_allocates_outputs(code, 1)
    outputs = [out, compiled(**second)], [invoke("gdn_layer_step", flat | views(pages)) for pages in expected]
    torch.testing.assert_close((outputs[0], layers), (outputs[1], expected), rtol=0, atol=0)


@pytest.mark.parametrize(("mode", "dynamic"), [(torch.no_grad, False), (torch.inference_mode, True)])
def test_a_page_that_is_sliced_inside_the_graph_is_not_copied(served, mode, dynamic):
    conv_size, state_size = 64 * 3, 2 * 16 * 16

    def two_layers(pages, x, g, beta, weight, slots):
        outputs = []
        for start in (0, conv_size + state_size):
            conv_state = pages[:, start : start + conv_size].view(-1, 3, 64).mT
            state = pages[:, start + conv_size : start + conv_size + state_size].view(-1, 2, 16, 16).mT
            outputs.append(gdn_layer_step(x, g, beta, state, Conv(weight, conv_state), slots=slots))
        return outputs

    flat = serving_call("gdn_layer_step")
    inputs = [flat[name] for name in ("x", "g", "beta", "conv.weight", "slots")]
    with mode():
        pages = torch.randn(ROWS, 2 * (conv_size + state_size))
        expected_pages = pages.clone()
        outputs, code = run_and_get_code(torch.compile(two_layers, fullgraph=True, dynamic=dynamic), pages, *inputs)
        assert served[0].inputs.conv.state.data_ptr() == pages.data_ptr()
        assert_only_allocates_outputs(code, 2)
        torch.testing.assert_close(
            (outputs, pages), (two_layers(expected_pages, *inputs), expected_pages), rtol=0, atol=0
        )


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_pool_that_is_a_slice_of_a_larger_buffer_is_followed_from_call_to_call(served, dynamic):
    flat = without(serving_call("gdn_decode"), "ring")
    layers = torch.randn(3, *flat["state"].shape)
    expected = layers.clone()
    compiled = torch.compile(gdn_decode, fullgraph=True, dynamic=dynamic)
    for layer in (1, 2, 0):
        out = compiled(**parameters("gdn_decode").unflatten(flat | {"state": layers[layer].mT}))
        assert served[-1].state.data_ptr() == layers[layer].data_ptr()
        assert torch.equal(out, invoke("gdn_decode", flat | {"state": expected[layer].mT}))
    assert torch.equal(layers, expected)


def test_a_layers_prefill_reads_views_of_the_convolutions_output():
    def layer(x, conv, g, beta, state, **batch):
        q, k, v = pla.kernels.causal_conv_prefill(x, conv, **batch).view(-1, 4, 16).split([1, 1, 2], 1)
        return pla.kernels.gdn_prefill(q, k, v, g, beta, state, normalize_qk=True, **batch)

    def run(function, flat):
        conv, batch = Conv(flat["conv.weight"], flat["conv.state"]), {n: flat[n] for n in ("cu_seqlens", "slots")}
        return function(flat["x"], conv, flat["g"], flat["beta"], flat["state"], **batch)

    flat = serving_call("gdn_prefill") | serving_call("causal_conv_prefill")
    eager = copy_of(flat)
    out, code = run_and_get_code(run, torch.compile(layer, fullgraph=True), flat)
    assert_same_tensors(flat | {"out": out}, eager | {"out": run(layer, eager)})
    assert_only_allocates_outputs(code, 2)


def test_a_pool_that_is_only_read_may_be_expanded_and_out_is_returned():
    flat = without(serving_call("gdn_decode"), "ring")
    flat |= {"final_state": flat["state"].clone(), "out": torch.zeros_like(flat["v"])}
    eager = copy_of(flat)
    for call in (flat, eager):
        call["state"] = call["state"][:1].expand(ROWS, -1, -1, -1)
    out, code = run_and_get_code(torch.compile(gdn_decode, fullgraph=True), **parameters("gdn_decode").unflatten(flat))
    invoke("gdn_decode", eager)
    assert out is flat["out"]
    assert_same_tensors(flat, eager)
    assert_only_allocates_outputs(code, 0)


def test_a_bad_call_gets_the_contracts_error_when_the_graph_runs():
    flat = serving_call("gdn_decode")
    flat["beta"] = flat["beta"][:2]
    before = copy_of(flat)
    with pytest.raises(ValueError, match=r"^beta: expected shape \[3, 2\], got \[2, 2\]"):
        torch.compile(gdn_decode, fullgraph=True, backend="aot_eager")(**parameters("gdn_decode").unflatten(flat))
    assert_same_tensors(flat, before)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"gate": Gate(torch.zeros(2, requires_grad=True), torch.zeros(2))},
            "gate.A_log: expected a tensor that needs no",
        ),
        ({"gate": (1, 2)}, "gate: expected a Gate"),
        ({"slot": None}, "unexpected or repeated argument 'slot'"),
    ],
)
def test_what_the_graph_would_lose_is_refused_while_tracing(changes, message):
    arguments = parameters("gdn_decode").unflatten(serving_call("gdn_decode")) | changes
    with pytest.raises(Exception, match=message):
        torch.compile(gdn_decode, fullgraph=True, backend="aot_eager")(**arguments)


def test_the_sanity_check_reaches_into_a_compiled_graph(monkeypatch):
    compiled = torch.compile(gdn_decode, fullgraph=True, backend="aot_eager")
    arguments = parameters("gdn_decode").unflatten(serving_call("gdn_decode", (1, 1)))
    compiled(**arguments)
    monkeypatch.setenv("PLA_SANITY_CHECK", "1")
    with pytest.raises(ValueError, match="one writer"):
        compiled(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [pytest.param("cuda", marks=pytest.mark.hopper), "triton"])
@pytest.mark.parametrize("operator", EVERY_OPERATOR)
def test_a_compiled_call_on_a_gpu(operator, backend):
    if backend == "cuda" and operator in MLA_OPERATORS:
        pytest.skip("cuda has no MLA kernels")
    flat = serving_call(operator, dim=128, dtype=torch.bfloat16, device="cuda")
    eager = copy_of(flat)
    with use_backend(backend):
        compiled = torch.compile(getattr(pla.kernels, operator), fullgraph=True)
        out, code = run_and_get_code(compiled, **parameters(operator).unflatten(flat))
        assert_same_tensors(flat | {"out": out}, eager | {"out": invoke(operator, eager)})
    assert_only_allocates_outputs(code, int(out is not None))
