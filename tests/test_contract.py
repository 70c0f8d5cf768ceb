"""A bad call raises before anything is written, and names the argument, what was expected and what came."""

import inspect
import math
import re
from dataclasses import replace

import pytest
import torch
from random_calls import REFERENCES, random_call

import pla.kernels
import pla.reference
from pla.reference import Checkpoints, Gate

T, H, HV, K, V, N = 70, 2, 4, 16, 32, 2


def full_call(rule="gdn"):
    """Uses every argument that can be written."""
    call = random_call(rule, [64, 6], dtype=torch.float32)
    call |= {
        "slots": torch.tensor([1, 0]),
        "has_initial_state": torch.tensor([True, False]),
        "final_state": torch.ones(3, HV, V, K),
        "final_slots": torch.tensor([2, 0], dtype=torch.int32),
        "checkpoints": Checkpoints(torch.ones(1, HV, V, K), torch.tensor([[64], [0]]), torch.tensor([[0], [0]])),
        "out": torch.ones(T, HV, V),
    }
    if rule != "lightning":
        call["gate"] = Gate(torch.zeros(HV), torch.zeros(call["g"].shape[1:]))
    return call


def lookup(call, name):
    argument, _, field = name.partition(".")
    return getattr(call[argument], field) if field else call[argument]


def changed(call, name, value):
    argument, _, field = name.partition(".")
    return call | {argument: replace(call[argument], **{field: value}) if field else value}


def assert_refused(operator, good, bad, error, name, came):
    written = [lookup(good, target) for target in ("out", "state", "final_state", "checkpoints.pool")]
    before = [tensor.clone() for tensor in written]
    with pytest.raises(error, match=rf"^{re.escape(name)}: expected .*got .*{re.escape(came)}"):
        operator(**bad)
    assert all(map(torch.equal, written, before))


@pytest.fixture(params=[pla.kernels.gdn_prefill, pla.reference.gdn_prefill], ids=["kernels", "reference"])
def operator(request):
    with pla.kernels.use_backend("reference"):
        yield request.param


def test_the_call_that_the_others_spoil_is_good_and_writes(operator):
    call = full_call()
    operator(**call)
    for name in ("out", "final_state", "checkpoints.pool"):
        assert lookup(call, name).ne(1).any()


FLOAT_ARGUMENTS = ["q", "k", "v", "g", "beta", "state", "final_state", "out", "gate.A_log", "gate.dt_bias"]
FLOAT_ARGUMENTS += ["checkpoints.pool"]
INDEX_ARGUMENTS = ["cu_seqlens", "slots", "has_initial_state", "final_slots"]
INDEX_ARGUMENTS += ["checkpoints.positions", "checkpoints.slots"]

SPOILERS = {
    "list": (lambda x: x.tolist(), TypeError, "list"),
    "int8": (lambda x: x.to(torch.int8), TypeError, "torch.int8"),
    "batch axis": (lambda x: x[None], ValueError, "[1, "),
    "sparse": (lambda x: x.to_sparse(), TypeError, "sparse"),
}


@pytest.mark.parametrize(("spoil", "error", "came"), SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("name", FLOAT_ARGUMENTS + INDEX_ARGUMENTS)
def test_every_tensor_is_checked(operator, name, spoil, error, came):
    call = full_call()
    assert_refused(operator, call, changed(call, name, spoil(lookup(call, name))), error, name, came)


@pytest.mark.parametrize("name", FLOAT_ARGUMENTS[1:] + INDEX_ARGUMENTS)
def test_every_tensor_is_on_the_device_of_q(operator, name):
    call = full_call()
    assert_refused(operator, call, changed(call, name, lookup(call, name).to("meta")), ValueError, name, "meta")


@pytest.mark.parametrize("name", FLOAT_ARGUMENTS)
def test_a_tensor_that_needs_a_gradient_is_refused_only_while_autograd_is_on(operator, name):
    call = full_call()
    trainable = changed(call, name, lookup(call, name).clone().requires_grad_())
    assert_refused(operator, call, trainable, ValueError, name, "requires_grad=True")
    with torch.no_grad():
        assert torch.equal(operator(**trainable), operator(**full_call()))


BAD_VALUES = [
    ("q", torch.ones(T, H, K, dtype=torch.complex64), TypeError, "complex64"),
    ("k", torch.ones(T, H, K, dtype=torch.bfloat16), TypeError, "bfloat16"),
    ("k", torch.ones(T, HV, K), ValueError, "[70, 4, 16]"),
    ("v", torch.ones(T, HV, V, dtype=torch.float16), TypeError, "float16"),
    ("v", torch.ones(T - 1, HV, V), ValueError, "[69, 4, 32]"),
    ("v", torch.ones(T, 3, V), ValueError, "HV = 3"),
    ("v", torch.ones(T, 0, V), ValueError, "HV = 0"),
    ("v", torch.ones(T, HV, 24), ValueError, "V = 24"),
    ("v", torch.ones(T, HV, 272), ValueError, "V = 272"),
    ("g", torch.ones(T, H), ValueError, "[70, 2]"),
    ("g", torch.ones(T, HV, K), ValueError, "[70, 4, 16]"),
    ("beta", None, TypeError, "NoneType"),
    ("beta", torch.ones(HV, T), ValueError, "[4, 70]"),
    ("state", torch.ones(N, HV, K, V), ValueError, "[2, 4, 16, 32]"),
    ("cu_seqlens", torch.zeros(0, dtype=torch.int32), ValueError, "empty"),
    ("cu_seqlens", torch.tensor([0.0, 64.0, 70.0]), TypeError, "float32"),
    ("slots", torch.tensor([0, 1, 2]), ValueError, "[3]"),
    ("has_initial_state", torch.tensor([1, 0]), TypeError, "int64"),
    ("has_initial_state", torch.tensor([True]), ValueError, "[1]"),
    ("final_state", torch.ones(3, HV, K, V), ValueError, "[3, 4, 16, 32]"),
    ("final_state", torch.ones(1, HV, V, K).expand(3, -1, -1, -1), ValueError, "strides [0, "),
    ("final_slots", torch.tensor([0]), ValueError, "[1]"),
    ("checkpoints", (None, None, None), TypeError, "tuple"),
    ("checkpoints.pool", torch.ones(1, H, V, K), ValueError, "[1, 2, 32, 16]"),
    ("checkpoints.pool", torch.ones(1, 1, V, K).expand(1, HV, -1, -1), ValueError, "strides"),
    ("checkpoints.positions", torch.tensor([[64]]), ValueError, "[1, 1]"),
    ("checkpoints.slots", torch.tensor([[0, 0], [0, 0]]), ValueError, "[2, 2]"),
    ("gate", {"A_log": None}, TypeError, "dict"),
    ("gate.A_log", torch.ones(H), ValueError, "[2]"),
    ("gate.dt_bias", torch.ones(HV, K), ValueError, "[4, 16]"),
    ("gate.lower_bound", 5.0, ValueError, "5.0"),
    ("gate.lower_bound", -math.inf, ValueError, "-inf"),
    ("gate.softplus_beta", 0, ValueError, "0"),
    ("gate.softplus_threshold", math.nan, ValueError, "nan"),
    ("gate.beta_scale", 2.5, ValueError, "2.5"),
    ("normalize_qk", 1, TypeError, "int"),
    ("slot_zero_is_padding", "yes", TypeError, "str"),
    ("batch_invariant", 1, TypeError, "int"),
    ("scale", math.inf, ValueError, "inf"),
    ("scale", True, TypeError, "bool"),
    ("scale", torch.tensor(1.0), TypeError, "Tensor"),
    ("out", torch.ones(T, HV, V, dtype=torch.float64), TypeError, "float64"),
    ("out", torch.ones(T + 1, HV, V), ValueError, "[71, 4, 32]"),
    ("out", torch.ones(T * HV * V).as_strided((T, HV, V), (HV * V - 1, V, 1)), ValueError, "strides [127, 32, 1]"),
]


@pytest.mark.parametrize(
    ("name", "value", "error", "came"), BAD_VALUES, ids=[f"{name} {came}" for name, _, _, came in BAD_VALUES]
)
def test_a_bad_value(operator, name, value, error, came):
    call = full_call()
    assert_refused(operator, call, changed(call, name, value), error, name, came)


ONE_ROW = torch.ones(1, HV, V, K)
IN_PLACE = {"final_state": None, "final_slots": None}
BAD_COMBINATIONS = {
    "no heads": (dict.fromkeys("qk", torch.ones(T, 0, K)), "q", "H = 0"),
    "odd key size": (dict.fromkeys("qk", torch.ones(T, H, 8)), "q", "K = 8"),
    "too few rows": ({"state": ONE_ROW, "slots": None}, "state", "1 rows"),
    "too few final rows": ({"final_state": ONE_ROW, "slots": None, "final_slots": None}, "final_state", "1 rows"),
    "slots for unequal pools": ({"final_state": ONE_ROW, "final_slots": None}, "final_state", "1 rows"),
    "nowhere to write": ({"state": None, "final_state": None}, "final_slots", "neither"),
    "overlapping pool": ({"state": ONE_ROW.expand(N, -1, -1, -1), **IN_PLACE}, "state", "strides [0, "),
}


@pytest.mark.parametrize(("changes", "name", "came"), BAD_COMBINATIONS.values(), ids=BAD_COMBINATIONS)
def test_a_bad_combination(operator, changes, name, came):
    call = full_call()
    assert_refused(operator, call, call | changes, ValueError, name, came)


@pytest.mark.parametrize(
    ("rule", "name", "shape"), [("kda", "g", (T, HV)), ("kda", "gate.dt_bias", (HV,)), ("lightning", "g", (T, HV))]
)
def test_each_rule_refuses_the_gates_of_gdn(rule, name, shape):
    call = full_call(rule)
    bad = changed(call, name, torch.zeros(shape))
    assert_refused(REFERENCES[rule], call, bad, ValueError, name, str(list(shape)))


def test_a_pool_that_is_only_read_may_be_an_expanded_view(operator):
    shared = full_call()["state"][:1].expand(N, -1, -1, -1)
    assert torch.equal(*(operator(**full_call() | {"state": pool}) for pool in (shared, shared.contiguous())))


def test_the_output_may_be_a_slice_of_a_wider_buffer(operator):
    buffer = torch.zeros(T, HV, 2 * V + 1)
    operator(**full_call() | {"out": buffer[..., 1::2]})
    assert torch.equal(buffer[..., 1::2], operator(**full_call()))
    assert not buffer[..., ::2].any()


KERNEL_OPERATORS = [name for name in pla.kernels.__all__ if name.endswith(("_prefill", "_decode", "_verify"))]


@pytest.mark.parametrize("name", KERNEL_OPERATORS)
def test_kernels_and_reference_have_the_same_signature(name):
    assert inspect.signature(getattr(pla.kernels, name)) == inspect.signature(getattr(pla.reference, name))


RELEASED_SIGNATURES = {
    pla.kernels.gdn_prefill: (
        "q k v g beta state",
        dict.fromkeys(["cu_seqlens", "slots", "has_initial_state", "final_state", "final_slots", "checkpoints"])
        | {"gate": None, "scale": None, "out": None}
        | {"normalize_qk": False, "slot_zero_is_padding": False},
    ),
    pla.kernels.Gate: (
        "A_log dt_bias lower_bound softplus_beta softplus_threshold beta_scale",
        {"lower_bound": None, "softplus_beta": 1.0, "softplus_threshold": 20.0, "beta_scale": 1.0},
    ),
    pla.kernels.Checkpoints: ("pool positions slots", {}),
}


@pytest.mark.parametrize("function", RELEASED_SIGNATURES, ids=lambda function: function.__name__)
def test_released_signatures_only_grow_by_optional_arguments(function):
    positional, defaults = RELEASED_SIGNATURES[function]
    parameters = inspect.signature(function).parameters
    assert list(parameters)[: len(positional.split())] == positional.split()
    assert {name: parameters[name].default for name in defaults} == defaults
    required = {name for name, parameter in parameters.items() if parameter.default is parameter.empty}
    assert required == set(positional.split()) - set(defaults)
