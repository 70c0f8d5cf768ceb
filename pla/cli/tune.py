"""`python -m pla tune`: checks and times every configuration of each shape, and keeps the fastest."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

import torch

from pla.cli import graphs
from pla.cli.build import build_families
from pla.cli.workload import Workload
from pla.kernels import use_backend
from pla.kernels.cuda.build import cache_dir
from pla.kernels.cuda.decode_configs import DecodeConfig, DecodeShape, candidates, heuristic
from pla.kernels.cuda.tuning import use_config
from pla.kernels.cuda.tuning_table import STATE_DTYPES, Table, file_name, nearest_bucket, read_table, write_table
from pla.kernels.devices import Chip, describe

# Whether it is the layer step, and whether it has a ring.
MODES = {"plain": (False, False), "ring": (False, True), "layer": (True, False), "layer-ring": (True, True)}
LAYOUTS = {"k-last": True, "v-last": False}

_REPLAYS = 3  # in each direction
_LEAST_GAIN = 0.01

Times = Mapping[DecodeConfig, Sequence[float]]


@dataclass(frozen=True)
class Sweep:
    modes: Sequence[str]
    groups: Sequence[int]
    dtypes: Sequence[str]
    layouts: Sequence[str]
    heads: Sequence[int]

    def series(self) -> dict[str, list[DecodeShape]]:
        """The shapes, in named series that differ only in their count of heads."""
        buckets = sorted(set(map(nearest_bucket, self.heads)))
        series = {}
        for mode, dtype, layout in product(self.modes, self.dtypes, self.layouts):
            layer, ring = MODES[mode]
            for group in self.groups if layer else [1]:
                series[f"{mode} {dtype} {layout}" + (f" group {group}" if layer else "")] = [
                    DecodeShape(layer, ring, STATE_DTYPES[dtype], LAYOUTS[layout], group, heads) for heads in buckets
                ]
        return series


def tune(sweep: Sweep, folder: Path | None) -> bool:
    """Returns whether every configuration was right. The table is saved after each series."""
    device = _current_gpu()
    chip = describe(device)
    if not chip.is_hopper:
        raise ValueError(f"only the cuda back end is tuned, which needs a Hopper GPU; this is a {chip.name}")
    path = (folder or cache_dir()) / file_name(chip)
    _merge(path, chip, {})  # a table that cannot be extended shows now, and not after the work
    if not build_families(["decode"]):
        return False

    series, started, all_right = sweep.series(), time.monotonic(), True
    print(f"Tuning {sum(map(len, series.values()))} shapes on {chip.name}", flush=True)
    for index, (name, shapes) in enumerate(series.items(), 1):
        table: Table = {}
        gains = []
        for shape in shapes:
            default = heuristic(shape, chip.multiprocessors)
            times, faults = _measure(shape, device)
            for config, fault in faults.items():
                all_right = False
                print(f"rejected {config} for {name} with {shape.heads} heads: {fault}", flush=True)
            if times:
                table[shape] = choose_winner(times, default)
                if table[shape] != default and default in times:
                    gains.append(median(times[default]) / median(times[table[shape]]))
        _merge(path, chip, table)
        outcome = f"beat the heuristic on {len(gains)} of {len(shapes)}" + (
            f", by up to {max(gains):.2f}x" if gains else ""
        )
        print(f"[{index}/{len(series)}, {time.monotonic() - started:.0f} s] {name}: {outcome}", flush=True)
    print(f"Table: {path}")
    return all_right


def choose_winner(times: Times, default: DecodeConfig) -> DecodeConfig:
    """The fastest, unless its lead over the default could be noise."""
    best = min(times, key=lambda config: median(times[config]))
    if default not in times:
        return best
    noise = max(_LEAST_GAIN * median(times[default]), _deviation(times[default]) + _deviation(times[best]))
    return best if median(times[best]) + noise < median(times[default]) else default


def _deviation(samples: Sequence[float]) -> float:
    middle = median(samples)
    return median(abs(sample - middle) for sample in samples)


def _measure(shape: DecodeShape, device: torch.device) -> tuple[Times, dict[DecodeConfig, str]]:
    """The replay times of the configurations that are right, and what is wrong with the others."""
    workload = Workload(shape, device, graphs.l2_bytes(device))
    replays: dict[DecodeConfig, Callable[[], None]] = {}
    faults = {}
    for config in candidates(shape):
        with use_backend("cuda"), use_config(config):
            if fault := _find_fault(workload):
                faults[config] = fault
            else:
                replays[config] = graphs.capture(workload.run_chain)[0]

    # Forwards and then backwards, so that a drift of the clock favours none.
    times: dict[DecodeConfig, list[float]] = {config: [] for config in replays}
    for config in (*replays, *reversed(replays)):
        times[config] += graphs.replay_times_us(replays[config], _REPLAYS)
    return times, faults


def _find_fault(workload: Workload) -> str | None:
    try:
        return workload.find_fault()
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # not this configuration's fault, or the end of the CUDA context
    except RuntimeError as error:
        return str(error)


def _merge(path: Path, chip: Chip, entries: Table) -> None:
    """Reads the file anew each time, since another process may be tuning other shapes."""
    try:
        earlier = read_table(path, chip)
    except ValueError as error:
        raise ValueError(f"{error}. It was left as it is: delete it, or choose another folder with --out") from error
    write_table(path, chip, earlier | entries)


def _current_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError("tuning needs a GPU, and PyTorch sees none")
    return torch.device("cuda", torch.cuda.current_device())
