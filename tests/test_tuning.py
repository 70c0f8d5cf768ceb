"""Tuning tables, and the tuner with a stand-in for the GPU."""

import json
import timeit
from itertools import product
from types import SimpleNamespace

import pytest
import torch

from pla.cli import graphs, tune
from pla.cli.main import main
from pla.cli.workload import Workload
from pla.kernels import dispatch, reference
from pla.kernels.cuda import tuning
from pla.kernels.cuda.decode_configs import DecodeConfig, DecodeShape, candidates, heuristic
from pla.kernels.cuda.decode_launch import shape_of
from pla.kernels.cuda.tuning import choose_config, use_config
from pla.kernels.cuda.tuning_table import HEAD_BUCKETS, file_name, read_table, table_key, write_table
from pla.kernels.devices import Chip

CPU = torch.device("cpu")
CHIP = Chip("NVIDIA Example 80GB", is_ppu=False, is_hopper=True, multiprocessors=132)
SHAPE = DecodeShape(layer=False, ring=False, state_dtype=torch.bfloat16, keys_last=True, group=1, heads=8)
DEFAULT = heuristic(SHAPE, CHIP.multiprocessors)
FAST, OTHER = DecodeConfig(1, 4, streaming=True), DecodeConfig(2, 2, streaming=True)
ONE_SHAPE = ["tune", "--modes", "plain", "--dtypes", "bf16", "--layouts", "k-last", "--heads", "8"]


def forget_tables():
    tuning._look_up.cache_clear()
    tuning._entries.cache_clear()


@pytest.fixture
def paths(monkeypatch, tmp_path):
    monkeypatch.setenv("PLA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tuning, "SHIPPED_TABLES", tmp_path / "shipped")
    monkeypatch.setattr(tuning, "describe", lambda device: CHIP)
    forget_tables()
    yield SimpleNamespace(**tuning.table_paths(CHIP))
    forget_tables()


@pytest.fixture
def kernel(monkeypatch, paths):
    """Stands in for the cuda back end and its graphs. A configuration takes 100 us, unless `us` says otherwise."""
    stand_in = SimpleNamespace(require=reference.require, declines=reference.declines, load=reference.load)
    stand_in.us, stand_in.after, stand_in.calls = {}, lambda call, config: None, []

    def run(call):
        stand_in.calls.append(SimpleNamespace(shape=shape_of(call), slots=call.initial.slots.tolist()))
        reference.run(call)
        stand_in.after(call, choose_config(CPU, shape_of(call)))

    stand_in.run = run
    monkeypatch.setitem(dispatch.BACKENDS, "cuda", stand_in)
    monkeypatch.setattr("pla.cli.workload._CHAIN_STEPS", 2)
    monkeypatch.setattr(tune, "_current_gpu", lambda: CPU)
    monkeypatch.setattr(tune, "describe", lambda device: CHIP)
    monkeypatch.setattr(tune, "build_families", lambda names: True)
    monkeypatch.setattr(graphs, "l2_bytes", lambda device: 2**16)
    monkeypatch.setattr(graphs, "capture", lambda call: (choose_config(CPU, SHAPE), None))
    monkeypatch.setattr(graphs, "replay_times_us", lambda config, replays: [stand_in.us.get(config, 100)] * replays)
    return stand_in


def test_the_users_entries_come_first_then_shipped_ones_then_the_heuristic(paths):
    write_table(paths.shipped, CHIP, {SHAPE: OTHER, SHAPE._replace(heads=16): OTHER})
    write_table(paths.tuned, CHIP, {SHAPE: FAST})
    chosen = [choose_config(CPU, SHAPE._replace(heads=heads)) for heads in (0, 1, 11, 12, 22, 23)]
    assert chosen == [FAST, FAST, FAST, OTHER, OTHER, DEFAULT]
    assert choose_config(CPU, SHAPE._replace(state_dtype=torch.float16)) == FAST
    assert choose_config(CPU, SHAPE._replace(keys_last=False)) == DEFAULT
    with use_config(OTHER):
        assert choose_config(CPU, SHAPE) == OTHER
    assert choose_config(CPU, SHAPE) == FAST


def test_a_partition_of_the_card_does_not_get_its_table(paths, monkeypatch):
    write_table(paths.tuned, CHIP, {SHAPE: FAST})
    monkeypatch.setattr(tuning, "describe", lambda device: CHIP._replace(multiprocessors=16))
    assert choose_config(CPU, SHAPE) == heuristic(SHAPE, 16)


VERSION_1 = """{"format": "pla-tuning", "version": 1, "device": {"name": "NVIDIA Example 80GB", "multiprocessors": 132},
"entries": [{"layer": false, "ring": false, "state_dtype": "bf16", "keys_last": true, "group": 1, "heads": 8,
"warpgroups": 1, "depth": 4, "streaming": true, "serial_heads": false, "split_keys": false}]}"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_version_1_table_keeps_opening(tmp_path, encoding):
    path = tmp_path / "table.json"
    path.write_text(VERSION_1, encoding)
    assert read_table(path, CHIP) == {SHAPE: FAST}


def version_1_entries():
    """Every configuration that a table of version 1 could give a shape."""
    flags = (False, True)
    for layer, ring, dtype, keys_last, group in product(flags, flags, ("fp32", "bf16"), flags, (1, 2, 4, 5)):
        shape = {"layer": layer, "ring": ring, "state_dtype": dtype, "keys_last": keys_last, "group": group, "heads": 8}
        blocks = [(*block, serial, False) for block in ((1, 4), (2, 2)) for serial in flags[:group]]
        blocks += [(1, depth, False, False) for depth in (1, 2) if not ring and group <= 2 * depth]
        blocks += [] if layer or ring or keys_last else [(1, 1, False, True)]
        for block, streaming in product(blocks if layer or group == 1 else [], flags):
            config = dict(zip(("warpgroups", "depth", "serial_heads", "split_keys"), block, strict=True))
            yield shape, config | {"streaming": streaming}


def test_every_entry_of_version_1_is_still_served(tmp_path):
    path = tmp_path / "table.json"
    for shape, config in version_1_entries():
        path.write_text(json.dumps(json.loads(VERSION_1) | {"entries": [shape | config]}))
        assert list(read_table(path, CHIP).values()) == [DecodeConfig(**config)]


def test_tuning_extends_a_version_1_table(kernel, paths):
    paths.tuned.parent.mkdir()
    paths.tuned.write_text(VERSION_1)
    bands = DecodeConfig(1, 1, bands=True)
    kernel.us = {bands: 80}
    assert main([*ONE_SHAPE, "--dtypes", "fp32"]) == 0
    assert read_table(paths.tuned, CHIP) == {SHAPE: FAST, SHAPE._replace(state_dtype=torch.float32): bands}
    assert json.loads(paths.tuned.read_text())["version"] == 2


DAMAGE = {
    "truncated": (VERSION_1[:-9], "unreadable"),
    "foreign": ("[]", "other JSON"),
    "newer": (VERSION_1.replace('"version": 1', '"version": 3'), "format version 1 to 2, got 3"),
    "list for a version": (VERSION_1.replace('"version": 1', '"version": [1]'), "format version"),
    "version 2 without bands": (VERSION_1.replace('"version": 1', '"version": 2'), "entry 1"),
    "another card": (VERSION_1.replace("80GB", "40GB"), "got one for .*40GB"),
    "no entries": (VERSION_1.replace("entries", "rows"), "list of entries"),
    "missing field": (VERSION_1.replace('"depth": 4,', ""), "entry 1"),
    "float for a count": (VERSION_1.replace('"depth": 4', '"depth": 4.0'), "entry 1"),
    "no bucket": (VERSION_1.replace('"heads": 8', '"heads": 9'), "a shape that can be tuned"),
    "no candidate": (VERSION_1.replace('"depth": 4', '"depth": 3'), "serves its shape"),
}


@pytest.mark.parametrize(("text", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_table_warns_once_and_falls_back(paths, text, message):
    write_table(paths.shipped, CHIP, {SHAPE: OTHER})
    paths.tuned.parent.mkdir()
    paths.tuned.write_text(text)
    with pytest.warns(RuntimeWarning, match=message) as warned:
        chosen = [choose_config(CPU, SHAPE._replace(heads=heads)) for heads in (8, 16)]
    assert (chosen, len(warned)) == ([OTHER, DEFAULT], 1)
    assert str(paths.tuned) in str(warned[0].message)


def test_every_shipped_table_is_valid_and_named_for_its_device():
    paths = list(tuning.SHIPPED_TABLES.glob("*.json"))
    if not paths:
        pytest.skip("no table is shipped")
    for path in paths:
        chip = CHIP._replace(**json.loads(path.read_bytes())["device"])
        assert path.name == file_name(chip)
        assert read_table(path, chip)


@pytest.mark.parametrize(
    ("keys_last", "heads", "expected"),
    [
        (True, 32, DecodeConfig(1, 1, streaming=True, bands=True)),
        (True, 64, DecodeConfig(1, 1, streaming=True)),
        (True, 1024, DecodeConfig(1, 2)),
        (False, 64, DecodeConfig(1, 1, streaming=True, bands=True)),
        (False, 128, DecodeConfig(1, 1, streaming=True)),
        (False, 1024, DecodeConfig(1, 2, split_keys=True)),
    ],
)
def test_the_heuristic_takes_bands_while_they_all_fit_on_the_device(keys_last, heads, expected):
    assert heuristic(DecodeShape(False, False, torch.float32, keys_last, 1, heads), 132) == expected


def test_the_heuristic_always_gives_a_candidate():
    flags, dtypes = (False, True), (torch.float32, torch.float16)
    for shape in map(DecodeShape._make, product(flags, flags, dtypes, flags, (1, 2, 3, 16), HEAD_BUCKETS)):
        assert heuristic(shape, 132) in candidates(shape)


def test_a_warm_choice_costs_no_more_than_a_few_function_calls(paths):
    def seconds(call):
        return min(timeit.repeat(call, number=1000, repeat=30))

    assert seconds(lambda: choose_config(CPU, SHAPE)) < 2 * seconds(lambda: DecodeShape(*SHAPE))


def test_tuning_adds_the_fastest_to_the_table_and_calls_use_it(kernel, paths, capsys):
    earlier = {SHAPE: OTHER, SHAPE._replace(heads=64): OTHER}
    write_table(paths.tuned, CHIP, earlier)
    kernel.us = {FAST: 80, OTHER: 90}
    assert main(ONE_SHAPE) == 0
    assert read_table(paths.tuned, CHIP) == earlier | {SHAPE: FAST}
    assert "plain bf16 k-last: beat the heuristic on 1 of 1, by up to 1.25x" in capsys.readouterr().out
    assert list(paths.tuned.parent.iterdir()) == [paths.tuned]
    assert choose_config(CPU, SHAPE) == FAST


@pytest.mark.parametrize(
    ("times", "winner"),
    [([99.5] * 4, DEFAULT), ([85, 90, 100, 105], DEFAULT), ([97, 97, 98, 500], FAST)],
    ids=["tiny lead", "scattered", "one outlier"],
)
def test_noise_does_not_beat_the_heuristic(times, winner):
    assert tune.choose_winner({DEFAULT: [100] * 4, FAST: times}, DEFAULT) == winner


def _refuse(call):
    raise RuntimeError("could not be launched")


FAULTS = {
    "first, output": (0, lambda call: call.out[0, 0].zero_(), "its out is off the reference"),
    "first, ring": (0, lambda call: call.ring.fill.add_(1), "its ring.fill is off the reference"),
    "later, state": (-1, lambda call: call.state[0, -1, -1].mul_(1.01), "its state differs"),
    "later, convolution": (-1, lambda call: call.inputs.conv.state[0, 0].zero_(), "its conv state differs"),
    "launch": (-1, _refuse, "could not be launched"),
}


@pytest.mark.parametrize(("position", "fault", "message"), FAULTS.values(), ids=FAULTS)
def test_a_wrong_configuration_cannot_win(kernel, tmp_path, capsys, position, fault, message):
    shape = SHAPE._replace(layer=True, ring=True)
    wrong, runner_up = candidates(shape)[position], candidates(shape)[1]
    kernel.us = {wrong: 1, runner_up: 50}
    kernel.after = lambda call, config: fault(call) if config == wrong else None
    assert main([*ONE_SHAPE, "--modes", "layer-ring", "--groups", "1", "--out", str(tmp_path / "out")]) == 1
    assert read_table(tmp_path / "out" / file_name(CHIP), CHIP) == {shape: runner_up}
    printed = capsys.readouterr().out
    assert message in printed
    assert printed.count("rejected") == 1


def test_an_interrupted_sweep_keeps_the_finished_series(kernel, paths):
    def interrupt(call, config):
        if call.ring:
            raise KeyboardInterrupt

    kernel.after = interrupt
    assert main([*ONE_SHAPE, "--modes", "plain", "ring"]) == 130
    assert read_table(paths.tuned, CHIP) == {SHAPE: DEFAULT}


def test_a_table_that_cannot_be_extended_is_left_alone(kernel, paths, capsys):
    paths.tuned.parent.mkdir()
    paths.tuned.write_text(DAMAGE["newer"][0])
    assert main(ONE_SHAPE) == 2
    assert "--out" in capsys.readouterr().err
    assert (paths.tuned.read_text(), kernel.calls) == (DAMAGE["newer"][0], [])


@pytest.mark.parametrize("group", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("heads", HEAD_BUCKETS[:4])
def test_a_workload_makes_calls_of_the_shape_that_it_tunes(kernel, group, heads):
    shape = DecodeShape(True, group % 2 == 0, torch.bfloat16, heads > 8, group, heads)
    with dispatch.use_backend("cuda"):
        assert Workload(shape, CPU, l2_bytes=1).find_fault() is None
    assert table_key(kernel.calls[0].shape) == shape


def test_a_chain_returns_to_a_row_only_after_several_times_the_cache(kernel):
    workload = Workload(SHAPE, CPU, l2_bytes=2**18)  # the size of one row
    with dispatch.use_backend("cuda"):
        for _ in range(4):
            workload.run_chain()
    assert sorted(slot for call in kernel.calls for slot in call.slots) == list(range(8))


def test_one_chain_of_small_steps_fills_the_cache(kernel):
    with dispatch.use_backend("cuda"):
        Workload(SHAPE, CPU, l2_bytes=5 * 2**18).run_chain()
    assert [call.slots for call in kernel.calls] == [[slot] for slot in range(5, 10)]


@pytest.mark.hopper
def test_tuning_on_the_real_gpu(tmp_path):
    flags = ["--groups", "2", "--dtypes", "fp32", "--layouts", "k-last", "--heads", "8", "512"]
    assert main(["tune", *flags, "--out", str(tmp_path)]) == 0
    (path,) = tmp_path.iterdir()
    assert len(read_table(path, tuning.describe(torch.device("cuda")))) == 8
