"""One case on one target: makes the calls, and gathers what is wrong with them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor

from pla.reference import token_by_token
from validation.harness import gpu
from validation.harness.arguments import Arguments, bits, first_difference
from validation.harness.definitions import Case, Operator, Random, Region, Size, Verdict
from validation.harness.golden_store import GoldenStore
from validation.harness.stage import Stage
from validation.harness.targets import Target
from validation.harness.watch import poisoned_allocations

Snapshot = dict[str, Tensor]


class Problem:
    """One call's arguments and its right results, each made on first use and then shared by all targets."""

    def __init__(self, operator: Operator, case: Case, index: int, device: torch.device, golden: GoldenStore) -> None:
        self._operator, self._case, self._index, self._device, self._golden = operator, case, index, device, golden

    @cached_property
    def arguments(self) -> Arguments:
        if self._case.golden:
            return self._stored[0]
        random = Random(f"{self._case.name}/{self._index}", self._device, on_device=self._case.size is Size.LARGE)
        return self._case.inputs[self._index](random)

    @cached_property
    def expected(self) -> dict[str, Tensor]:
        if self._case.golden:
            return self._stored[1]
        # On a CPU the chunked reference is itself under test, so the recurrence judges wherever it is fast enough.
        affordable = self._device.type == "cpu" and self._case.size <= Size.SMALL
        with token_by_token() if affordable else nullcontext():
            return self._operator.solve(self.arguments)

    @cached_property
    def writes(self) -> list[Region]:
        return self._operator.writes(self.arguments)

    @cached_property
    def _stored(self) -> tuple[Arguments, dict[str, Tensor]]:
        return self._golden.load(self._operator, self._case, self._device)


class TargetError(Exception):
    """The target, not the harness, raised `cause` on these arguments."""

    def __init__(self, cause: BaseException, arguments: Arguments) -> None:
        super().__init__(f"{type(cause).__name__}: {cause}")
        self.cause, self.arguments = cause, arguments


class Trial:
    def __init__(self, operator: Operator, case: Case, target: Target, problems: Sequence[Problem]) -> None:
        self.operator, self.case, self.target, self.problems = operator, case, target, problems
        self.verdict = Verdict()

    def call(self, arguments: Arguments) -> object:
        try:
            with poisoned_allocations():
                return self.target.call(self.operator, arguments)
        except (Exception, SystemExit) as error:  # the target's exit status must not become the harness's
            raise TargetError(error, arguments) from error

    def call_other(self, name: str, **arguments: object) -> object:
        """Calls an operator that works with the one under test. It may decline what that one may."""
        try:
            with poisoned_allocations():
                return self.target.call_other(name, arguments)
        except Exception as error:
            raise TargetError(error, self.problems[0].arguments) from error

    def capture(self, function: Callable[[], object]) -> tuple[Callable[[], None], object] | None:
        """As `gpu.capture`, but a call that cannot be captured fails the trial."""
        try:
            return gpu.capture(function)
        except RuntimeError as error:
            self.fail(f"cannot be captured in a graph: {error}")
            return None

    def fail(self, message: str, when: str = "") -> None:
        self.verdict.failures.append(f"{when}: {message}" if when else message)

    def judge(self, problem: Problem, stage: Stage, returned: object, when: str = "") -> Snapshot:
        """Checks the results and all other memory. Returns the bits of the results, and spoils them on the stage."""
        verdict = self.operator.judge(self.case, stage.arguments, returned, problem.expected)
        for name, error in verdict.errors.items():
            self.verdict.errors[name] = max(error, self.verdict.errors.get(name, 0.0))
        snapshot = _snapshot(problem, stage, returned)
        for failure in verdict.failures + stage.stray_writes(problem.writes):
            self.fail(failure, when)
        return snapshot

    def compare(self, problem: Problem, stage: Stage, returned: object, first: Snapshot, when: str) -> None:
        """Checks that a repeat gave the bits of the first call, and wrote nothing else."""
        rows = dict(problem.writes)
        for name, now in _snapshot(problem, stage, returned).items():
            if index := first_difference(now, first[name]):
                if (selected := rows.get(name)) is not None:
                    axes = selected if isinstance(selected, tuple) else (selected,)
                    index[:1] = [int(axis[index[0]]) for axis in axes]
                self.fail(f"unstable bits: {name}{index} differs from the first call", when)
        for failure in stage.stray_writes(problem.writes):
            self.fail(failure, when)


def _snapshot(problem: Problem, stage: Stage, returned: object) -> Snapshot:
    snapshot = {region.name: stage.read(region) for region in problem.writes}
    if isinstance(returned, Tensor) and "out" not in snapshot:
        snapshot["out"] = bits(returned).clone()
    return snapshot
