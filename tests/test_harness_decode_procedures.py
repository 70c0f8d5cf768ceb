"""Batches, configurations, dependent launch, drift and hand-overs, with planted faults and stand-ins for a GPU."""

import dataclasses
from contextlib import nullcontext

import pytest
import torch

import pla.reference
from pla.kernels.cuda import decode_configs, tuning
from pla.reference import gdn_decode, gdn_layer_step
from validation.decode.recipe import Step
from validation.decode.timelines import ring_beside_plain
from validation.harness import gpu
from validation.harness.definitions import Size
from validation.harness.golden_store import GoldenStore
from validation.harness.procedures import perform
from validation.harness.runner import Runner
from validation.harness.targets import Target
from validation.harness.trial import Problem, Trial
from validation.registry import OPERATORS

CPU = torch.device("cpu")
BY_NAME = {operator.name: operator for operator in OPERATORS}
STEPS = ["gdn_decode", "kda_decode", "lightning_decode", "gdn_layer_step", "kda_layer_step"]


def find(kernel, name):
    (case,) = (case for case in BY_NAME[kernel].cases if case.name == name)
    return case


def narrowed(case):
    return dataclasses.replace(case, inputs=tuple(recipe.but(dims=(16, 16)) for recipe in case.inputs))


def failures(kernel, case, function=None):
    operator, case = BY_NAME[kernel], narrowed(find(kernel, case) if isinstance(case, str) else case)
    problems = [Problem(operator, case, index, CPU, GoldenStore()) for index in range(len(case.inputs))]
    trial = Trial(operator, case, Target("kernel", function or getattr(pla.reference, kernel)), problems)
    perform(trial)
    assert trial.verdict.errors
    return trial.verdict.failures


def flip(tensor, *index):
    tensor.view(torch.int32)[index] ^= 1


class StandInGraph:
    """Like a real one, it runs nothing at capture."""

    replaying = False

    def capture(self, function):
        def replay():
            self.replaying = True
            function()
            self.replaying = False

        return replay, None


@pytest.fixture
def graph(monkeypatch):
    graph = StandInGraph()
    monkeypatch.setattr(gpu, "capture", graph.capture)
    monkeypatch.setattr(gpu, "delayed_side_stream", nullcontext)
    return graph


@pytest.mark.parametrize("kernel", STEPS)
def test_a_right_kernel_passes_the_procedures_that_need_a_gpu(graph, kernel):
    for name in ("pdl/batch-1", "pdl/batch-32-with-a-ring", "configurations/rings"):
        assert failures(kernel, name) == []


@pytest.mark.parametrize("kernel", [*STEPS, "flush_ring", "causal_conv_prefill", "mla_decode"])
def test_the_calls_of_a_graph_case_fit_one_stage(monkeypatch, kernel):
    monkeypatch.setattr(gpu, "capture", lambda function: (function, function()))
    operator = BY_NAME[kernel]
    cases = [case for case in operator.cases if case.procedure == "graph"]
    assert cases
    for case in cases:
        inputs = [x.but(dims=(16, 16)) if isinstance(x, Step) else x for x in case.inputs]
        case = dataclasses.replace(case, inputs=inputs)  # noqa: PLW2901
        buffers = {}

        def function(*tensors, buffers=buffers, **options):
            out = getattr(pla.reference, kernel)(*tensors, **options)
            return out if out is None or "out" in options else buffers.setdefault(out.shape, out).copy_(out)

        problems = [Problem(operator, case, index, CPU, GoldenStore()) for index in range(len(inputs))]
        trial = Trial(operator, case, Target("kernel", function), problems)
        perform(trial)
        assert trial.verdict.failures == []


def test_one_bit_that_depends_on_the_batch_is_caught():
    def kernel(x, g, beta, state, conv, slots, **options):
        out = gdn_layer_step(x, g, beta, state, conv, slots=slots, **options)
        if len(x) == 1 and slots[0] == 200:
            flip(state, 200, 5, 3, 4)
        return out

    (failure,) = failures("gdn_layer_step", "batch/1-against-256", kernel)
    assert failure.startswith("in batches of 1: unstable bits: state[200, 5, 3, 4] differs")


def test_one_bit_that_depends_on_the_configuration_is_caught(monkeypatch):
    odd, seen = decode_configs.DecodeConfig(2, 2, True), set()
    monkeypatch.setattr(tuning, "_look_up", lambda device, shape: None)

    def kernel(*tensors, ring, **options):
        out = gdn_decode(*tensors, ring=ring, **options)
        seen.add(config := tuning.choose_config(CPU, None))
        if config == odd:
            flip(ring.keys, 0, 1, 0, 9)
        return out

    found = failures("gdn_decode", "configurations/rings", kernel)
    assert len(found) == 3
    assert all(str(odd) in failure and "ring.keys[0, 1, 0, 9] differs" in failure for failure in found)
    shape = decode_configs.DecodeShape(False, True, torch.float32, True, 1, 24)
    assert seen == {None, *decode_configs.candidates(shape)}


def test_configurations_are_checked_on_cuda_alone():
    case = dataclasses.replace(find("gdn_decode", "configurations/pools"), size=Size.SMALL)
    (result,) = Runner([Target("reference")], CPU, "full", GoldenStore()).run(BY_NAME["gdn_decode"], case)
    assert (result.status, result.messages) == ("not_checked", ["applies only to the cuda back end"])


def reading_early(name, active):
    """A layer step that loads this operand before the kernel in front of it has run."""
    earlier = {}

    def kernel(x, g, beta, state, conv, pdl=None, **options):
        arguments = {"x": x, "g": g, "beta": beta, "state": state, "conv": conv, **options}
        operand = conv.state if name == "conv.state" else arguments[name]
        stale, earlier[operand.data_ptr()] = earlier.get(operand.data_ptr()), operand.clone()
        if pdl and active() and stale is not None:
            operand.copy_(stale)
        return gdn_layer_step(**arguments)

    return kernel


@pytest.mark.parametrize("name", ["state", "conv.state", "x", "g", "slots"])
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_load_before_the_wait_is_caught(graph, name, in_graph):
    kernel = reading_early(name, lambda: graph.replaying == in_graph)
    (failure,) = failures("gdn_layer_step", "pdl/batch-1", kernel)
    assert failure.startswith("in a graph, with pdl=True: " if in_graph else "eager, with pdl=True: ")


def test_a_step_takes_its_v_straight_from_the_step_before(graph):
    calls = []

    def kernel(q, k, v, *tensors, out, **options):
        calls.append((v.data_ptr(), out.data_ptr()))
        return gdn_decode(q, k, v, *tensors, out=out, **options)

    failures("gdn_decode", "pdl/batch-1", kernel)
    assert [v for v, _ in calls[2:5]] == [out for _, out in calls[1:4]]


def test_a_bias_too_small_for_one_step_shows_as_drift(graph):
    def kernel(*tensors, ring=None, **options):
        out = gdn_decode(*tensors, ring=ring, **options)
        if ring is not None:
            ring.decays.mul_(1 - 2.5e-7)
        return out

    case = find("gdn_decode", "drift/10000-steps")
    short = dataclasses.replace(case, inputs=[case.inputs[0].but(slots=case.inputs[0].slots[:150])])
    assert failures("gdn_decode", short) == []
    assert any(x.startswith("state: row") for x in failures("gdn_decode", short, kernel))


def test_the_graph_of_a_drift_case_serves_every_step_but_the_first(graph):
    replayed = []

    def kernel(*tensors, **options):
        replayed.append(graph.replaying)
        return gdn_decode(*tensors, **options)

    case = dataclasses.replace(find("gdn_decode", "drift/20-steps"), procedure=ring_beside_plain(3, graph=True))
    assert failures("gdn_decode", case, kernel) == []
    assert replayed == [False] * 2 + [True] * 38


@pytest.mark.parametrize(
    ("flush", "complaint"),
    [(lambda state, ring: ring.fill.zero_(), "state: row"), (lambda state, ring: None, "ring.fill[0, 0] is 4")],
)
def test_a_flush_that_leaves_no_ordinary_pool_is_caught(monkeypatch, flush, complaint):
    monkeypatch.setattr(pla.reference, "flush_ring", flush)
    assert any(failure.startswith(complaint) for failure in failures("kda_decode", "drift/20-steps"))


def test_a_decode_that_reads_the_prefills_state_transposed_is_caught():
    def kernel(q, k, v, g, beta, state, **options):
        return gdn_decode(q, k, v, g, beta, state.mT, **options)

    assert failures("gdn_decode", "hand-over/k128-v128", kernel)[0].startswith("out: sequence")


def test_a_layer_step_that_keeps_its_history_newest_first_is_caught():
    def kernel(x, g, beta, state, conv, **options):
        newest_first = conv.state.flip(-1)
        out = gdn_layer_step(x, g, beta, state, dataclasses.replace(conv, state=newest_first), **options)
        conv.state.copy_(newest_first.flip(-1))
        return out

    found = failures("gdn_layer_step", "hand-over/k128-v128", kernel)
    # The steps, the further prefill and the state. That prefill replaces the whole history, which so ends up right.
    assert [failure[:4] for failure in found] == ["out:", "out:", "stat"]
