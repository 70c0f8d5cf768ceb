"""Times a row of a decode grid: each contender as one graph over a chain of layers, whose states are cold in L2."""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from validation.bench.checks import describe_failure, disagreement, idle_replay
from validation.bench.gpu import Gpu
from validation.bench.grid import Chain, Contender, Judge, Result
from validation.bench.report import Cell, Timing, Untimed

_STATES_OVER_L2 = 4

# A graph goes over the chain again until the replay's own launch is negligible, unless it is long to record.
_GRAPH_US = 600
_MOST_CALLS_PER_GRAPH = 128

_ABBA_ROUNDS = 2
_REPLAYS = 3


@dataclass(frozen=True)
class _Entrant:
    """A contender that passed its checks."""

    replay_cycle: Callable[[], None]
    steps: int  # calls that it makes
    timing: Timing  # all but the time
    # A graph does not keep its tensors alive. The calls do.
    calls: object


def measure_chains(
    contenders: Mapping[str, Contender[Any]], chain: Chain[Any], inputs: Any, judge: Judge, floor_us: float, gpu: Gpu
) -> dict[str, Cell]:
    layers = chain.make_layers(inputs, _STATES_OVER_L2 * gpu.l2_bytes)
    passes = math.ceil(min(_GRAPH_US / floor_us, _MOST_CALLS_PER_GRAPH) / len(layers))
    cells: dict[str, Cell] = {}
    entrants: dict[str, _Entrant] = {}
    for name, contender in contenders.items():
        try:
            with contender.context():
                entrant = _prepare(contender, layers, chain.checked_steps, judge, passes, gpu)
        except Exception as error:  # noqa: BLE001 - another library may raise anything, and the others must still run
            entrant = describe_failure(error)
        if isinstance(entrant, Untimed):
            cells[name] = entrant
        else:
            entrants[name] = entrant

    # Forwards and then backwards, which is ABBA for every pair: a drift of the clock favours none.
    times: dict[str, list[float]] = {name: [] for name in entrants}
    for name in [*entrants, *reversed(entrants)] * _ABBA_ROUNDS:
        times[name].append(gpu.replay_us(entrants[name].replay_cycle, _REPLAYS) / entrants[name].steps)
    return cells | {name: replace(entrants[name].timing, time_us=statistics.median(times[name])) for name in times}


def _prepare(
    contender: Contender[Any], layers: list[Any], checked_steps: int, judge: Judge, passes: int, gpu: Gpu
) -> _Entrant | Untimed:
    if contender.make_judge is not None:
        judge = contender.make_judge(layers[0])
    first = contender.bind(layers[0])
    results = [first() for _ in range(checked_steps)]
    gpu.synchronize()
    errors = (0.0, 0.0) if contender.yardstick else judge(results[-1])
    if mismatch := disagreement(*errors, contender.agreement_limit):
        return mismatch

    calls = [first, *map(contender.bind, layers[1:])]

    def run_layers() -> Result:
        for call in calls[:-1]:
            call()
        return calls[-1]()

    replay, replayed = gpu.capture(run_layers, passes)
    if not contender.yardstick and (mismatch := idle_replay(replay, replayed.out)):
        return mismatch

    def replay_cycle() -> None:
        for _ in range(contender.cycle):
            replay()

    idle_bytes = gpu.allocated_bytes()
    kept_bytes = 0 if contender.kept_bytes is None else contender.kept_bytes(layers[0])
    timing = Timing(math.nan, gpu.host_us(first), gpu.peak_bytes(first) - idle_bytes + kept_bytes, *errors)
    return _Entrant(replay_cycle, contender.cycle * passes * len(calls), timing, calls)
