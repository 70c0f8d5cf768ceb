"""Having passed once makes a decode or prefill call cheaper, and never lets a bad one through."""

import pytest
import torch
from serving_calls import invoke, parameters, serving_call, without

import pla.kernels
from pla import _signatures
from pla._contract import decode, memo, prefill
from pla.kernels import dispatch, use_backend
from pla.kernels.dtypes import without_float64_gates

STEPS = ["gdn_decode", "kda_decode", "lightning_decode", "gdn_layer_step", "kda_layer_step"]
PREFILLS = ["gdn_prefill", "kda_prefill", "lightning_prefill"]


@pytest.fixture(autouse=True)
def _nothing_remembered():
    memo._variants.cache_clear()


@pytest.fixture
def full_checks(monkeypatch):
    checks, check_gates = [], decode.check_gates
    for contract in (decode, prefill):
        monkeypatch.setattr(contract, "check_gates", lambda *arguments: checks.append(check_gates(*arguments)))
    return checks


def check(operator, flat):
    return getattr(_signatures, operator)(**parameters(operator).unflatten(flat))


def spoiled(value):
    if not isinstance(value, torch.Tensor):
        return [[], "text", torch.zeros(()), int(value) if isinstance(value, bool) else float("nan")]
    wrong = [value[None], value[:1], value.to(torch.int8), value.to("meta"), value.to_sparse(), value.tolist()]
    return [*wrong, value.clone().requires_grad_()] if value.is_floating_point() else wrong


@pytest.mark.parametrize("operator", STEPS + PREFILLS)
def test_every_argument_is_still_checked(operator):
    good = serving_call(operator)
    good["out"] = check(operator, good).out
    check(operator, good)
    for name, value in good.items():
        for wrong in spoiled(value):
            if operator in PREFILLS and value is good["state"] and getattr(wrong, "shape", ()) == value[:1].shape:
                continue  # with slots, a pool may have any number of rows
            with pytest.raises((TypeError, ValueError)):
                check(operator, good | {name: wrong})


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("operator", STEPS)
def test_other_tensors_of_the_same_kind_skip_the_full_check(full_checks, operator, mode, device):
    with mode():
        for dtype in (torch.float16, torch.bfloat16) * 3:
            flat = serving_call(operator, dtype=dtype, device=device)
            call = check(operator, flat)
            assert (call.state is flat["state"], call.initial.slots is flat["slots"], call.out.dtype) == (1, 1, dtype)
    assert len(full_checks) == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("operator", PREFILLS)
def test_prefill_with_other_counts_skips_the_full_check(full_checks, operator, device):
    for lengths in ((70, 3, 5), (9,), (1, 0, 200, 7, 4)):
        call = check(operator, serving_call(operator, range(len(lengths)), lengths=lengths, device=device))
        assert (call.sequences, len(call.out), call.scale) == (len(lengths), sum(lengths), 0.25)
    assert len(full_checks) == 1


def test_what_depends_on_the_counts_of_prefill_is_still_checked():
    def flat(sequences, tokens):
        arguments = without(serving_call("gdn_prefill", [0] * sequences, lengths=[tokens]), "slots")
        return arguments | {"out": torch.zeros(999).as_strided(arguments["v"].shape, (16, 64, 1))}

    check("gdn_prefill", flat(1, 4))
    with pytest.raises(ValueError, match=r"^out: .* do not overlap"):
        check("gdn_prefill", flat(1, 5))
    with pytest.raises(ValueError, match=r"^state: expected a row for each of the 13"):
        check("gdn_prefill", flat(13, 1))
    with pytest.raises(ValueError, match=r"^cu_seqlens: expected at least one offset"):
        check("gdn_prefill", flat(1, 4) | {"cu_seqlens": torch.zeros(0, dtype=torch.int32)})


def test_a_tensor_that_changed_in_place_or_moved_to_another_argument_is_checked_again():
    flat = without(serving_call("gdn_decode"), "ring")
    check("gdn_decode", flat)
    with pytest.raises(TypeError, match=r"^out: expected dtype"):
        check("gdn_decode", flat | {"slots": None, "out": flat["slots"]})
    flat["state"].as_strided_(flat["state"].shape, (0, 256, 16, 1))
    with pytest.raises(ValueError, match=r"^state: .* do not overlap"):
        check("gdn_decode", flat)


def test_a_parameter_that_passed_without_autograd_is_refused_with_it():
    flat = serving_call("gdn_decode")
    flat["gate.A_log"] = torch.nn.Parameter(flat["gate.A_log"])
    with torch.no_grad():
        check("gdn_decode", flat)
    with pytest.raises(ValueError, match=r"^gate\.A_log: .* no gradient"):
        check("gdn_decode", flat)


def test_without_the_private_guards_every_call_is_checked_in_full(full_checks, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    for _ in range(3):
        check("gdn_decode", serving_call("gdn_decode"))
    assert len(full_checks) == 3


def test_each_float64_parameter_of_a_step_is_narrowed():
    flat = serving_call("gdn_layer_step")
    call = check("gdn_layer_step", flat)
    assert without_float64_gates(call) is call
    for name in ("g", "beta", "gate.A_log", "gate.dt_bias", "conv.weight", "conv.bias", "norm.weight", "norm.gate"):
        call = without_float64_gates(check("gdn_layer_step", flat | {name: flat[name].double()}))
        holder, _, field = name.rpartition(".")
        holders = {"": call, "gate": call.gate, "conv": call.inputs.conv, "norm": call.inputs.norm}
        assert getattr(holders[holder], field).dtype is torch.float32


@pytest.mark.benchmark(group="host", max_time=0.2)
@pytest.mark.parametrize("operator", ["gdn_decode", "gdn_layer_step"])
def test_the_host_time_before_the_back_end(benchmark, monkeypatch, full_checks, operator):
    monkeypatch.setattr(dispatch.BACKENDS["reference"], "run", lambda call: None)
    flat = without(serving_call(operator), "ring")
    with use_backend("reference"):
        out = invoke(operator, flat)
        assert benchmark(getattr(pla.kernels, operator), **parameters(operator).unflatten(flat)).shape == out.shape
    assert len(full_checks) == 1
