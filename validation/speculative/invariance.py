"""Procedures for what must not change a request's bits: the batch, and dependent launch."""

from torch import Tensor

from validation.decode.invariance import dependent_launch
from validation.harness.arguments import Arguments
from validation.harness.definitions import Script
from validation.harness.stage import Stage
from validation.harness.trial import Trial
from validation.speculative.routing import CONV_STATES, CONV_WINDOWS, RECORDS
from validation.speculative.selection import per_request, per_token, take_requests


def in_batches_of(*sizes: int) -> Script:
    """Serving the requests a few at a time must leave the bits that one call leaves."""

    def run(trial: Trial) -> None:
        (problem,) = trial.problems
        stage = Stage(problem.arguments)
        together = trial.judge(problem, stage, trial.call(stage.arguments))
        for size in sizes:
            stage.reset()
            for begin in range(0, len(stage.arguments["slots"]), size):
                trial.call(take_requests(stage.arguments, slice(begin, begin + size)))
            trial.compare(problem, stage, stage.arguments.get("out"), together, f"in batches of {size}")

    return Script(run)


def _per_step(arguments: Arguments) -> dict[str, Tensor]:
    return per_token(arguments) | per_request(arguments)


DEPENDENT_LAUNCH = dependent_launch(_per_step, ("state", *RECORDS, *CONV_STATES, *CONV_WINDOWS))
