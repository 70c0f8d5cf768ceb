"""The verify grids, on a simulated GPU."""

from dataclasses import replace

import pytest
from simulated_gpu import CPU, H200, words
from test_bench_decode import backend, bench, gpu, interpreted_peers, worst_error  # noqa: F401

from pla._contract import CommitCall
from pla.kernels import reference
from validation.bench import verify, verify_problem
from validation.bench.checks import AGREEMENT_LIMIT
from validation.bench.report import Report, Row, Target, Timing, Untimed
from validation.bench.shapes import Batch, Heads
from validation.bench.verdicts import verdicts

# ruff: noqa: F811 - the fixtures are imported

STATE_BYTES = 128 * 128 * 4


@pytest.mark.parametrize(("rule", "decays"), [("gdn", 1), ("kda", 128)])
def test_every_form_agrees_and_what_it_keeps_is_counted(bench, gpu, rule, decays):
    gpu.l2_bytes = 1
    status, cells = bench(f"{rule}_verify", "cuda", batch="4", heads="1")
    assert status == 0
    assert max(max(cell.out_error, cell.state_error) for cell in cells.values()) < 0.005
    records = 4 * (128 + 128 + decays) * 4
    per_request = {"table": 3 * STATE_BYTES, "snapshots": 4 * STATE_BYTES, "replay": records, "folded": records}
    assert {form: cells[f"cuda-{form}"].scratch_bytes / 4 for form in per_request} == per_request


def test_one_commit_follows_the_last_layer_and_all_share_its_time(bench, backend, capsys):
    backend.cost = lambda call: 12.0 if isinstance(call, CommitCall) else 2.0
    _, cells = bench("gdn_verify", "cuda-replay", batch="4", heads="1")
    assert cells["cuda-replay"].time_us == 2.0 + 12.0 / 4
    last, commit, *others = backend.replayed[:5]
    assert [call.state.data_ptr() for call in (*others, last)] == [pool.data_ptr() for pool in commit.state]
    assert commit.accepted.counts.tolist() == [1, 2, 3, 4]
    assert "cuda-replay under 10% of the extra memory of vllm-general" in words(capsys.readouterr().out)


def _never_commit(call):
    if not isinstance(call, CommitCall):
        reference.run(replace(call, fold=None))


def _start_from_the_first_column(call):
    reference.run(call if isinstance(call, CommitCall) else replace(call, start_counts=None))


def _save_no_snapshot(call):
    has_snapshots = not isinstance(call, CommitCall) and not call.has_slot_table
    reference.run(replace(call, saves=call.saves._replace(stop=0)) if has_snapshots else call)


@pytest.mark.parametrize(
    ("fault", "forms"),
    [
        (_never_commit, {"replay", "folded"}),
        (_start_from_the_first_column, {"table"}),
        (_save_no_snapshot, {"snapshots"}),
    ],
)
def test_a_form_that_keeps_the_wrong_state_is_not_timed(bench, backend, gpu, fault, forms):
    gpu.l2_bytes, backend.compute = 1, fault
    _, cells = bench("gdn_verify", "cuda", heads="1")
    untimed = {name: cell.status for name, cell in cells.items() if isinstance(cell, Untimed)}
    assert untimed == {f"cuda-{form}": "mismatch" for form in forms}


@pytest.mark.parametrize(
    ("sizes", "verdict"),
    [
        ([(5, 100), (9, 100)], ("9.0%", "2/8 128", "met")),
        ([(10, 100), (9, 100)], ("10.0%", "2/8 32", "missed")),
        ([(5, 100), (9, None)], ("5.0%", "2/8 32", "incomplete")),
        ([(None, 100), (9, None)], ("-", "-", "incomplete")),
    ],
)
def test_extra_memory_is_judged_on_its_worst_row(tmp_path, sizes, verdict):
    def cell(size):
        return Timing(1, 1, size, 0, 0) if size else Untimed("failed", "no compiler")

    pairs = zip(("32", "128"), sizes, strict=True)
    rows = [Row("2/8", batch, 1.0, {"cuda": cell(own), "a": cell(other)}) for batch, (own, other) in pairs]
    path = tmp_path / "results.json"
    Report(
        "grid", "card", "now", {}, H200, ["cuda"], ["a"], 2, rows, [Target("cuda", ["a"], 1, memory_share=0.1)]
    ).save(path)
    assert list(verdicts(Report.load(path)))[1][1:] == verdict


def test_the_bytes_of_the_floor_are_those_of_the_tensors():
    heads, batch = Heads(2, 4), Batch.parse("3")
    x = verify_problem.make_inputs("kda", heads, batch, CPU)
    tensors = (x.packed, x.g, x.beta, x.out, x.start, x.start)
    assert verify_problem.work("kda", heads, batch).bytes_moved == sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("grid", verify.GRIDS, ids=lambda grid: grid.name)
def test_vllm_is_called_rightly(interpreted_peers, grid):
    pytest.importorskip("vllm.third_party.flash_linear_attention.ops.fused_sigmoid_gating")
    assert worst_error(grid, "vllm-general", Heads(1, 2 if grid.name.startswith("gdn") else 1)) < AGREEMENT_LIMIT
