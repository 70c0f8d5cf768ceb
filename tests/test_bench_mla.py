"""The MLA grids, on a simulated GPU."""

import pytest
from simulated_gpu import H200, words
from test_bench_decode import backend, gpu  # noqa: F401

from validation.bench import cli, mla
from validation.bench.report import Report
from validation.bench.shapes import Batch, Heads


@pytest.fixture
def stand_in(backend):  # noqa: F811
    return backend


def test_a_cold_cache_is_timed_and_its_share_of_the_bandwidth_is_judged(stand_in, tmp_path, capsys):
    def cost(call):
        moved = int(call.lengths.sum()) * 1152 + call.q.nbytes + call.q_rotary.nbytes + call.out.nbytes
        return 1e6 * moved / H200.bytes_per_second / 0.7

    stand_in.cost = cost
    flags = ["--grids", "mla_bf16", "--heads", "1", "--batches", "1x300", "64x16", "--out", str(tmp_path)]
    assert cli.main(flags) == 0
    caches = {call.cache.content.data_ptr() for call in stand_in.replayed if call.sequences == 1}
    assert len(caches) * 300 * 1152 >= 4 * cli.Gpu().l2_bytes

    assert cli.main(["--show", str(tmp_path / "mla_bf16.json")]) == 0
    printed = words(capsys.readouterr().out)
    assert "at least 75% of the speed of the floor from batch 64 70.0% 1/1 64x16 missed" in printed
    assert "at least 60% of the speed of the floor at batch 1 70.0% 1/1 1x300 met" in printed
    assert "1/1 1x300 70.0% 1/1 64x16 70.0%" in printed


def test_a_grid_without_peers_is_published(stand_in, tmp_path):
    cli.Gpu().l2_bytes = 1
    flags = ["--grids", "mla_bf16", "--heads", "1", "--batches", "1x90+3x5", "--out", str(tmp_path)]
    assert cli.main([*flags, "--publish", str(tmp_path)]) == 0
    assert "1x90+3x5" in (tmp_path / "tables.md").read_text()


def test_every_grid_checks_its_result(stand_in, tmp_path):
    cli.Gpu().l2_bytes = 1
    flags = ["--grids", "mla", "--heads", "1", "--batches", "2x20", "--out", str(tmp_path)]
    assert cli.main(flags) == 0
    stand_in.compute = lambda call: call.out.fill_(1)
    assert cli.main(flags) == 1
    statuses = [Report.load(path).rows[0].cells["triton"].status for path in tmp_path.glob("*.json")]
    assert statuses == ["mismatch"] * len(mla.GRIDS)


def test_an_fp8_token_counts_with_its_scale_and_without_padding():
    work = cli.GRIDS["mla_fp8"].work
    assert work(Heads(1, 1), Batch.parse("1x3")).bytes_moved - work(Heads(1, 1), Batch.parse("1x2")).bytes_moved == 644
