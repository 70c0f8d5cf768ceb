"""The procedures that need a GPU: on a CPU with stand-ins for its streams and graphs, and on a real one."""

import ctypes
import itertools
import subprocess
import sys
from contextlib import contextmanager, nullcontext

import pytest
import torch

import pla.kernels
from pla.reference import gdn_prefill
from validation.harness import gpu
from validation.harness.definitions import Size
from validation.harness.golden_store import GoldenStore
from validation.harness.procedures import PROCEDURES
from validation.harness.runner import Runner
from validation.harness.targets import Target
from validation.harness.trial import Problem, Trial
from validation.harness.watch import compilations
from validation.prefill import prefill_operator
from validation.prefill.recipe import Recipe, case

GDN = prefill_operator("gdn")
CASES = {case.name: case for case in GDN.cases}
SHORT = Recipe("gdn", lengths=(3,), dims=(16, 16))


def failures(case, kernel):
    problems = [Problem(GDN, case, index, torch.device("cpu"), GoldenStore()) for index in range(len(case.inputs))]
    trial = Trial(GDN, case, Target("kernel", kernel), problems)
    PROCEDURES[case.procedure](trial)
    assert trial.verdict.errors
    return trial.verdict.failures


class StandInGraph:
    """Replays by calling the function again, and lets a kernel see which phase it is in."""

    phase = "eager"

    def capture(self, function):
        def during(phase):
            self.phase = phase
            returned = function()
            self.phase = "eager"
            return returned

        return lambda: during("replay"), during("capture")


@pytest.fixture
def graph(monkeypatch):
    graph = StandInGraph()
    monkeypatch.setattr(gpu, "capture", graph.capture)
    return graph


def test_graph_passes_a_kernel_that_reads_its_metadata_at_replay(graph):
    assert failures(CASES["serving/graph"], gdn_prefill) == []


@pytest.mark.parametrize("name", ["cu_seqlens", "slots"])
def test_graph_catches_metadata_frozen_at_capture(graph, name):
    frozen = {}

    def kernel(*tensors, **options):
        if graph.phase == "capture":
            frozen[name] = options[name].clone()
        return gdn_prefill(*tensors, **(options | frozen if graph.phase == "replay" else options))

    assert {failure.partition(":")[0] for failure in failures(CASES["serving/graph"], kernel)} == {
        "replay 2",
        "replay 3",
    }


def test_graph_catches_a_workspace_that_a_larger_call_moves(graph):
    largest = 0

    def kernel(q, *tensors, **options):
        nonlocal largest
        largest = max(largest, len(q))
        return options["out"] if graph.phase == "replay" and largest > len(q) else gdn_prefill(q, *tensors, **options)

    assert failures(CASES["serving/graph"], kernel)[0].startswith("replay 2: out")


def test_races_catch_a_rare_bit(monkeypatch):
    loads = []
    monkeypatch.setattr(gpu, "second_stream", lambda: nullcontext(loads.append))
    races = case("races", SHORT, procedure="races")
    assert failures(races, gdn_prefill) == []
    assert len(loads) == 100

    calls = itertools.count()

    def kernel(*tensors, **options):
        out = gdn_prefill(*tensors, **options)
        out.view(torch.int16)[2, 1, 0] ^= next(calls) == 97
        return out

    assert failures(races, kernel) == ["repeat 97: unstable bits: out[2, 1, 0] differs from the first call"]


def test_side_stream_catches_work_that_the_reset_overtakes(monkeypatch):
    delayed = []

    @contextmanager
    def side_stream():
        delayed.append(True)
        yield
        delayed.clear()

    def kernel(*tensors, **options):
        return options["out"] if delayed else gdn_prefill(*tensors, **options)

    monkeypatch.setattr(gpu, "delayed_side_stream", side_stream)
    side = case("side", SHORT, procedure="side_stream")
    assert failures(side, gdn_prefill) == []
    assert failures(side, kernel)[0].startswith("on a side stream: out")


def test_recompiles_catch_a_compiler_run_for_a_new_length():
    def compiling_for(key):
        built = set()

        def kernel(q, *tensors, **options):
            if key(q) not in built:
                built.add(key(q))
                subprocess.run([sys.executable, "-c", ""], check=True)
            return gdn_prefill(q, *tensors, **options)

        return kernel

    sweep = case("sweep", SHORT, SHORT, SHORT.but(lengths=(4, 5)), procedure="recompiles")
    assert failures(sweep, compiling_for(lambda q: q.dtype)) == []
    (failure,) = failures(sweep, compiling_for(len))
    assert f"compiled {sys.executable} after warm-up, for q [9, 1, 16]" in failure


def test_watching_for_compilations_ends_with_its_block():
    with compilations() as seen:
        ctypes.CDLL("libm.so.6")
    ctypes.CDLL("libc.so.6")
    assert seen == ["libm.so.6"]


@pytest.fixture
def gpu_runner(monkeypatch):
    """A runner that believes it has a GPU, on cases that build on the host."""
    monkeypatch.setattr(gpu, "fault", lambda: None)
    monkeypatch.setattr(gpu, "free_gib", lambda: 10.0)
    monkeypatch.setattr(
        "validation.harness.runner.Problem",
        lambda operator, case, index, device, golden: Problem(operator, case, index, torch.device("cpu"), golden),
    )
    targets = [Target("first", gdn_prefill), Target("second", gdn_prefill)]
    return Runner(targets, torch.device("cuda"), "full", GoldenStore())


def test_case_without_room_is_not_checked(gpu_runner):
    for memory, status in ((10, "passed"), (11, "not_checked")):
        results = gpu_runner.run(GDN, case("big", SHORT, size=Size.LARGE, memory_gib=memory))
        assert [result.status for result in results] == [status, status]


def test_device_fault_fails_its_case_and_stops_the_rest(gpu_runner, monkeypatch):
    monkeypatch.setattr(gpu, "fault", lambda: "an illegal memory access was encountered")
    first, second = gpu_runner.run(GDN, case("faulty", SHORT))
    assert (first.status, first.messages) == ("failed", ["an illegal memory access was encountered"])
    assert (second.status, second.messages) == ("not_checked", ["first left the GPU unusable in faulty"])


def test_fault_in_the_harness_is_an_error_and_not_a_pass(gpu_runner):
    result, _ = gpu_runner.run(GDN, case("broken", lambda random: 1 / 0))
    assert result.status == "error"
    assert "ZeroDivisionError" in result.messages[0]


def on_the_gpu(case, kernel):
    (result,) = Runner([Target("kernel", kernel)], torch.device("cuda", 0), "full", GoldenStore()).run(GDN, case)
    return result


@pytest.mark.gpu
def test_real_graph_catches_a_read_from_the_host():
    result = on_the_gpu(CASES["serving/graph"], gdn_prefill)
    assert result.status == "failed"
    assert on_the_gpu(CASES["serving/graph"], pla.kernels.gdn_prefill).status == "passed"


@pytest.mark.gpu
def test_real_side_stream_catches_a_launch_on_the_default_stream():
    def kernel(*tensors, **options):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return pla.kernels.gdn_prefill(*tensors, **options)

    assert on_the_gpu(CASES["serving/side-stream"], pla.kernels.gdn_prefill).status == "passed"
    assert on_the_gpu(CASES["serving/side-stream"], kernel).messages[0].startswith("on a side stream")
