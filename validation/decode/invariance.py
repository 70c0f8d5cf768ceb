"""Procedures for what must not change a request's bits: the batch, the configuration, and dependent launch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from pla import _signatures
from pla.kernels.cuda import decode_configs, decode_launch, tuning
from validation.decode.requests import POOLS, activations, per_request, split_channels, take
from validation.harness import gpu
from validation.harness.arguments import Arguments, bits, first_difference, named_tensors, with_tensors
from validation.harness.definitions import Script
from validation.harness.stage import Stage
from validation.harness.trial import Trial

REPLAYS = 5

PerStep = Callable[[Arguments], dict[str, Tensor]]


def in_batches_of(*sizes: int) -> Script:
    """Serving the requests a few at a time must leave the bits that one call leaves."""

    def run(trial: Trial) -> None:
        (problem,) = trial.problems
        stage = Stage(problem.arguments)
        together = trial.judge(problem, stage, trial.call(stage.arguments))
        for size in sizes:
            stage.reset()
            for begin in range(0, len(activations(stage.arguments)), size):
                part = take(stage.arguments, slice(begin, begin + size))
                # A slice of the slots is misaligned, which could cost another compilation.
                trial.call(part | {"slots": part["slots"].clone()})
            trial.compare(problem, stage, stage.arguments["out"], together, f"in batches of {size}")

    return Script(run)


def _every_configuration(trial: Trial) -> None:
    for problem in trial.problems:
        stage = Stage(problem.arguments)
        chosen = trial.judge(problem, stage, trial.call(stage.arguments))
        shape = decode_launch.shape_of(getattr(_signatures, trial.operator.name)(**stage.arguments))
        for config in decode_configs.candidates(shape):
            stage.reset()
            with tuning.use_config(config):
                returned = trial.call(stage.arguments)
            trial.compare(problem, stage, returned, chosen, f"with {config} for {shape}")


def dependent_launch(per_step: PerStep, pools: Sequence[str]) -> Script:
    """`per_step` gives the tensors that each step brings, and `pools` names those that the steps share."""
    return Script(partial(_dependent_launch, per_step, pools), captures=True)


def _dependent_launch(per_step: PerStep, pools: Sequence[str], trial: Trial) -> None:
    """The case's calls are successive steps on the pools of the first. Eager and without `pdl`, they set the bits."""
    first = trial.problems[0]
    shared, *steps = stages = [Stage(problem.arguments) for problem in (first, *trial.problems)]
    trial.judge(first, shared, trial.call(shared.arguments | {"pdl": True}))

    results = {name: x for name, x in named_tensors(shared.arguments).items() if name in pools}
    for number, step in enumerate(steps, 1):
        results[f"the input of step {number}: v"] = _values(step.arguments)
        results[f"step {number}: out"] = step.arguments["out"]

    def outcome(run: Callable[[], object]) -> dict[str, Tensor]:
        for stage in stages:
            stage.reset()
        run()
        return {name: bits(x).clone() for name, x in results.items()}

    def same(actual: dict[str, Tensor], when: str) -> bool:
        for name, x in actual.items():
            if index := first_difference(x, expected[name]):
                trial.fail(f"{name}{index} differs from eager calls with pdl=False", when)
                return False
        return True

    chain = partial(_chain, trial, per_step, shared.arguments, [step.arguments for step in steps])
    expected = outcome(partial(chain, False))
    # The launches queue up behind other work, or else each kernel would end before the host sends the next.
    with gpu.delayed_side_stream():
        eager = outcome(partial(chain, True))
    same(eager, "eager, with pdl=True")
    for pdl in (False, True):
        if (recorded := trial.capture(partial(chain, pdl))) is None:
            return
        for _ in range(REPLAYS if pdl else 1):
            if not same(outcome(recorded[0]), f"in a graph, with pdl={pdl}"):
                break


def _chain(trial: Trial, per_step: PerStep, shared: Arguments, steps: Sequence[Arguments], pdl: bool) -> None:
    # Back to back: the kernel just before, which releases this one early, writes the pools and this step's v.
    for step, following in zip(steps, (*steps[1:], steps[0]), strict=True):
        trial.call(with_tensors(shared, per_step(step)) | {"out": _values(following), "pdl": pdl})

    # One set of inputs is rewritten before each step. In turn, the slots and the activations are written last.
    targets = per_step(shared)
    names = [name for name in targets if name != "out"]
    for number, step in enumerate(steps):
        sources = per_step(step)
        for name in reversed(names) if number % 2 else names:
            torch.mul(sources[name], 1, out=targets[name])  # unlike `copy_`, always a kernel
        trial.call(shared | {"out": step["out"], "pdl": pdl})


def _values(arguments: Arguments) -> Tensor:
    return split_channels(arguments["x"], arguments["state"])["v"] if "x" in arguments else activations(arguments)


EVERY_CONFIGURATION = Script(_every_configuration, backend="cuda")
DEPENDENT_LAUNCH = dependent_launch(per_request, POOLS)
