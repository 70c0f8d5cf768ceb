"""The ways in which a case calls its target."""

from collections.abc import Callable

from torch import Tensor

from validation.harness import gpu
from validation.harness.arguments import first_difference
from validation.harness.definitions import Case, Procedure, Script, Size
from validation.harness.stage import Stage
from validation.harness.trial import Trial
from validation.harness.watch import compilations

REPEATS = 2
RACE_REPEATS = 100


def call(trial: Trial) -> None:
    """One call is judged, and repeats must give its bits."""
    # The interpreter is slow, and runs one program at a time, so it cannot race.
    _repeat(trial, 0 if trial.target.interpreted else REPEATS, lambda repeat: None)


def races(trial: Trial) -> None:
    """Many repeats, while a changing load on another stream shifts the timing."""
    with gpu.second_stream() as queue:
        _repeat(trial, RACE_REPEATS, lambda repeat: queue(1 + repeat % 8))


def _repeat(trial: Trial, repeats: int, disturb: Callable[[int], None]) -> None:
    (problem,) = trial.problems
    stage = Stage(problem.arguments)
    first = trial.judge(problem, stage, trial.call(stage.arguments))
    for repeat in range(1, repeats + 1):
        if trial.verdict.failures:
            return
        stage.reset()
        disturb(repeat)
        trial.compare(problem, stage, trial.call(stage.arguments), first, f"repeat {repeat}")


def rewrite(trial: Trial) -> None:
    """The same tensor objects are passed again with other contents, so nothing may be cached by identity."""
    stage = Stage(trial.problems[0].arguments)
    for number, problem in enumerate(trial.problems, 1):
        stage.load(problem.arguments)
        trial.judge(problem, stage, trial.call(stage.arguments), f"call {number}")


def alternate(trial: Trial) -> None:
    """Unlike calls follow each other, and none may touch what an earlier one returned."""
    earlier = []
    for number, problem in enumerate(trial.problems, 1):
        stage = Stage(problem.arguments)
        returned = trial.call(stage.arguments)
        trial.judge(problem, stage, returned, f"call {number}")
        if isinstance(returned, Tensor):
            earlier.append((number, returned, returned.clone()))
    for number, returned, copy in earlier:
        if index := first_difference(returned, copy):
            trial.fail(f"a later call changed out{index} of call {number}")


def graph(trial: Trial) -> None:
    """The first call is captured and replayed on the contents of the others. The last is a larger eager one."""
    captured, *others, larger = trial.problems
    stage = Stage(captured.arguments)
    trial.judge(captured, stage, trial.call(stage.arguments), "before capture")
    if (recorded := trial.capture(lambda: trial.call(stage.arguments))) is None:
        return
    replay, returned = recorded
    for number, problem in enumerate((captured, *others, captured), 1):
        stage.load(problem.arguments)
        replay()
        trial.judge(problem, stage, returned, f"replay {number}")
        if number == 1:
            eager = Stage(larger.arguments)
            trial.judge(larger, eager, trial.call(eager.arguments), "eager call between replays")


def side_stream(trial: Trial) -> None:
    """A kernel launched on the default stream runs before the reset here, which then wipes its results."""
    (problem,) = trial.problems
    stage = Stage(problem.arguments)
    trial.judge(problem, stage, trial.call(stage.arguments))
    with gpu.delayed_side_stream():
        stage.reset()
        returned = trial.call(stage.arguments)
    trial.judge(problem, stage, returned, "on a side stream")


def recompiles(trial: Trial) -> None:
    """After the first call, no other length or batch size may compile anything."""
    warm_up, *others = trial.problems
    stage = Stage(warm_up.arguments)
    trial.judge(warm_up, stage, trial.call(stage.arguments))
    calls = [problem.arguments for problem in others]
    with compilations() as compiled:
        for arguments in calls:
            trial.call(Stage(arguments).arguments)
            if compiled:
                shapes = (f"{name} {list(x.shape)}" for name, x in arguments.items() if isinstance(x, Tensor))
                trial.fail(f"compiled {', '.join(compiled)} after warm-up, for {', '.join(shapes)}")
                return


PROCEDURES: dict[Procedure, Callable[[Trial], None]] = {
    "call": call,
    "rewrite": rewrite,
    "alternate": alternate,
    "graph": graph,
    "side_stream": side_stream,
    "races": races,
    "recompiles": recompiles,
}


def perform(trial: Trial) -> None:
    procedure = trial.case.procedure
    (procedure.run if isinstance(procedure, Script) else PROCEDURES[procedure])(trial)


def captures(case: Case) -> bool:
    return case.procedure.captures if isinstance(case.procedure, Script) else case.procedure == "graph"


def needs_gpu(case: Case) -> bool:
    return case.size is Size.LARGE or captures(case) or case.procedure in ("side_stream", "races", "recompiles")
