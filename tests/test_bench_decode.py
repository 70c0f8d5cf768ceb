"""The decode and convolution grids, on a simulated GPU."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from simulated_gpu import CPU, H200, SimulatedGpu, words

from pla.kernels import dispatch, reference
from validation.bench import cli, conv, decode, decode_problem
from validation.bench.checks import AGREEMENT_LIMIT
from validation.bench.report import Report, Row, Target, Timing, Untimed
from validation.bench.shapes import Batch, Heads
from validation.bench.verdicts import verdicts


@pytest.fixture
def gpu(monkeypatch):
    simulated = SimulatedGpu()
    monkeypatch.setattr(cli, "Gpu", lambda: simulated)
    monkeypatch.setattr("validation.bench.chain._MOST_CALLS_PER_GRAPH", 3)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    return simulated


@pytest.fixture
def backend(monkeypatch, gpu):
    """Stands in for cuda and triton. A call takes `cost(call)` microseconds, and its result is the reference's."""
    stand_in = SimpleNamespace(require=reference.require, declines=reference.declines, load=reference.load)
    stand_in.cost, stand_in.compute, stand_in.replayed = lambda call: 2.0, reference.run, []

    def run(call):
        gpu.clock_us += stand_in.cost(call)
        if gpu.replaying:
            stand_in.replayed.append(call)
        stand_in.compute(call)

    stand_in.run = run
    for name in ("cuda", "triton"):
        monkeypatch.setitem(dispatch.BACKENDS, name, stand_in)
    return stand_in


@pytest.fixture
def bench(tmp_path, backend):
    def run(grid, *contenders, batch="2", heads="1/2"):
        flags = ["--grids", grid, "--contenders", *contenders, "--heads", heads, "--batches", batch]
        status = cli.main([*flags, "--out", str(tmp_path)])
        return status, Report.load(tmp_path / f"{grid}.json").rows[0].cells

    return run


def worst_error(grid, name, heads):
    x = grid.make_inputs(heads, Batch.parse("2" if grid.chain else "1x5+1x2"), CPU)
    contender = grid.contenders[name]
    with contender.context(), torch.no_grad():
        call = contender.bind(x)
        results = [call() for _ in range(grid.chain.checked_steps if grid.chain else 1)]
    return max((contender.make_judge or grid.make_judge)(x)(contender.convert(results[-1])))


@pytest.mark.parametrize("grid", [*decode.GRIDS, conv.GRID], ids=lambda grid: grid.name)
def test_our_contenders_solve_the_grids_problem(backend, grid):
    ours = [name for name, contender in grid.contenders.items() if not contender.modules]
    assert max(worst_error(grid, name, Heads(1, 2)) for name in ours) < 0.005
    assert {name for target in grid.targets for name in (target.contender, *target.rivals)} <= set(grid.contenders)


def test_the_convolution_may_carry_its_state_from_call_to_call(bench):
    status, _ = bench("conv_prefill", "cuda", batch="2x5")
    assert status == 0


def test_each_layer_has_a_pool_of_its_own_and_together_they_overflow_the_cache(bench, backend, gpu):
    status, cells = bench("gdn_decode", "cuda-vlast")
    assert (status, cells["cuda-vlast"].time_us, cells["cuda-vlast"].host_us) == (0, 2.0, 1.0)
    touched = {call.state.data_ptr(): call.state[1:].nbytes for call in backend.replayed}
    assert sum(touched.values()) >= 4 * gpu.l2_bytes
    assert {call.state.stride(2) for call in backend.replayed} == {1}


@pytest.mark.parametrize(
    ("grid", "name", "heads", "capacity", "key_heads"),
    [
        ("gdn_ring", "triton-ring", "1/2", 11, 1),
        ("gdn_ring", "cuda-ring-default", "1/2", 7, 2),
        ("kda_ring", "cuda-ring", "1", 7, 1),
    ],
)
def test_a_ring_is_timed_over_a_whole_cycle(bench, backend, gpu, grid, name, heads, capacity, key_heads):
    gpu.l2_bytes = 1
    backend.cost = lambda call: 9.0 if call.ring.fill.max() == capacity else 1.0
    assert bench(grid, name, batch="1", heads=heads)[1][name].time_us == (capacity * 1.0 + 9.0) / (capacity + 1)
    assert {call.ring.keys.shape[1:3] for call in backend.replayed} == {(key_heads, capacity)}


def test_mixed_rings_write_an_equal_share_in_every_step(bench, backend, gpu):
    gpu.l2_bytes = 1
    backend.cost = lambda call: float((call.ring.fill[:, 0] == 11).sum()) ** 2
    status, cells = bench("gdn_ring", "cuda-ring-mixed", batch="24")
    assert (status, cells["cuda-ring-mixed"].time_us) == (0, 2**2)


@pytest.mark.parametrize("first_count", [0, 3])
def test_a_mixed_ring_that_loses_a_state_is_a_mismatch(bench, backend, gpu, first_count):
    gpu.l2_bytes = 1
    row = None

    def lose_a_state(call):
        nonlocal row
        row = row or call.ring.fill[:, 0].tolist().index(first_count, 1)
        reference.run(call)
        if call.ring.fill[row] == 0:
            call.state[row] = 0

    backend.compute = lose_a_state
    _, cells = bench("gdn_ring", "cuda-ring-mixed", batch="8", heads="1")
    assert cells["cuda-ring-mixed"].status == "mismatch"


def test_a_drifting_clock_favours_neither_side(bench, backend, capsys):
    backend.cost = lambda call: 100 + len(backend.replayed)
    _, cells = bench("gdn_pdl", "cuda")
    assert cells["cuda-pdl"].time_us == pytest.approx(cells["cuda"].time_us)
    assert {call.pdl for call in backend.replayed} == {True, False}
    assert "cuda-pdl at least 1.15x vllm at batch 1 - - incomplete" in words(capsys.readouterr().out)


def test_the_multiply_is_timed_unchecked_and_the_target_is_judged(bench, backend, gpu, monkeypatch, capsys):
    grid = cli.GRIDS["gdn_bf16"]
    multiply = grid.contenders["multiply"]

    def bind(x):
        call = multiply.bind(x)
        return lambda: (setattr(gpu, "clock_us", gpu.clock_us + 1.5), call())[1]

    contenders = {**grid.contenders, "multiply": replace(multiply, bind=bind)}
    monkeypatch.setitem(cli.GRIDS, grid.name, replace(grid, contenders=contenders))
    assert bench(grid.name, "cuda-vlast", "multiply", batch="32", heads="1")[0] == 0
    assert "cuda-vlast at least 0.91x multiply from batch 32 0.750x 1/1 32 missed" in words(capsys.readouterr().out)


def _forget_the_convolutions_state(call):
    before = call.inputs.conv.state.clone()
    reference.run(call)
    call.inputs.conv.state.copy_(before)


def _misread_the_layout(call):
    pool = call.final._replace(pool=call.state.mT)
    reference.run(replace(call, state=pool.pool, initial=pool, final=pool))


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(_forget_the_convolutions_state, "mismatch"), (_misread_the_layout, "mismatch"), (lambda call: 1 / 0, "failed")],
)
def test_a_faulty_contender_is_a_cell_and_the_others_are_timed(bench, backend, fault, kind):
    backend.compute = lambda call: (fault if call.pdl else reference.run)(call)
    status, cells = bench("gdn_layer", "cuda-pdl", "triton", batch="1")
    assert (status, cells["cuda-pdl"].status, cells["triton"].time_us) == (1, kind, 2.0)


def test_decode_refuses_batches_of_longer_sequences(capsys):
    assert cli.main(["--grids", "decode", "--batches", "8x1024"]) == 2
    assert "counts of requests" in capsys.readouterr().err


def test_the_bytes_of_the_floor_are_those_of_the_tensors():
    problem, heads, batch = decode_problem.Problem("kda", torch.bfloat16, layer=True), Heads(2, 4), Batch.parse("3")
    x = decode_problem.make_inputs(problem, heads, batch, CPU)
    tensors = (x.packed, x.g, x.beta, x.norm.gate, x.out, x.start, x.start, x.history, x.history)
    assert decode_problem.work(problem, heads, batch).bytes_moved == sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize(
    ("times", "speed", "host"),
    [
        ({"1": (9, 1, 1), "32": (2, 3, 4), "128": (2, 8, 4)}, ("1.500x", "2/8 32", "met"), "met"),
        ({"32": (2, 3, 4), "128": (30, 80, 42)}, ("1.400x", "2/8 128", "missed"), "missed"),
        ({"32": (2, None, 4)}, ("2.000x", "2/8 32", "incomplete"), "met"),
        ({"32": (None, 3, 4)}, ("-", "-", "incomplete"), "incomplete"),
    ],
    ids=["met", "missed", "a rival failed", "ours failed"],
)
def test_a_target_is_judged_on_its_worst_row(tmp_path, times, speed, host):
    def cell(us):
        return Timing(us, us, 0, 0, 0) if us else Untimed("failed", "no compiler")

    names = ["cuda", "a", "b"]
    rows = [Row("2/8", batch, 1.0, dict(zip(names, map(cell, row), strict=True))) for batch, row in times.items()]
    target = Target("cuda", ["a", "b", "absent"], 1.45, first_batch=32)
    path = tmp_path / "results.json"
    Report("grid", "card", "now", {}, H200, names[:1], names[1:], len(rows), rows, [target], {"cuda": 25}).save(path)
    first, second = verdicts(Report.load(path))
    assert first == ("cuda at least 1.45x a, b from batch 32", *speed)
    assert second.status == host


@pytest.fixture
def interpreted_peers(monkeypatch):
    """Lets the peers' own kernels run on the CPU: in Triton's interpreter, with nothing to tune."""
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off beside a GPU")
    pytest.importorskip("fla")
    from triton.runtime import autotuner, interpreter

    monkeypatch.setattr(autotuner.Autotuner, "prune_configs", lambda tuner, _: tuner.configs[-1:])
    monkeypatch.setattr(autotuner.Autotuner, "_bench", lambda *_, **__: [1.0])
    monkeypatch.setattr(autotuner.Autotuner, "check_disk_cache", lambda tuner, key, configs, bench: bench())
    monkeypatch.setattr("validation.bench.decode_peers._FLA_TUNING_BATCH", Batch.parse("1"))
    monkeypatch.setattr("validation.bench.conv._FLA_TUNING_BATCH", Batch.parse("1"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: (8, 0))
    for name in ("FLA_FLASH_QLA", "FLA_FLASH_KDA", "FLA_TILELANG"):
        monkeypatch.setenv(name, "0")

    # With NumPy 2.4 the interpreter cannot make an index of a one-element array, and so a loop bound of a scalar.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_index)


@pytest.mark.parametrize(
    ("grid", "name"),
    [
        *((f"{rule}_decode", name) for rule in ("gdn", "kda") for name in ("fla", "fla-vlast", "vllm-general")),
        ("gdn_decode", "vllm"),
        ("gdn_layer", "unfused"),
        ("kda_layer", "unfused"),
        ("conv_prefill", "fla"),
    ],
)
def test_the_peers_are_called_rightly(interpreted_peers, monkeypatch, grid, name):
    if "vllm" in cli.GRIDS[grid].contenders[name].modules:
        kernels = pytest.importorskip("vllm.third_party.flash_linear_attention.ops.fused_recurrent")
        # The interpreter replaces tl.exp at each launch, which an alias made at import would miss.
        monkeypatch.setattr(kernels, "exp", lambda x: kernels.tl.exp(x))  # noqa: PLW0108
    assert worst_error(cli.GRIDS[grid], name, Heads(1, 2 if grid.startswith("gdn") else 1)) < AGREEMENT_LIMIT


@pytest.mark.gpu
def test_a_decode_row_on_the_real_gpu(tmp_path):
    flags = ["--grids", "gdn_decode", "--contenders", "triton", "--heads", "16/32", "--batches", "8"]
    assert cli.main([*flags, "--out", str(tmp_path)]) == 0
    (row,) = Report.load(tmp_path / "gdn_decode.json").rows
    assert row.cells["triton"].time_us > 0.9 * row.floor_us
