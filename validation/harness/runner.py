"""Runs cases on targets, and turns whatever happens into a result."""

import time
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from pla.kernels import BackendUnavailableError
from validation.harness import gpu
from validation.harness.definitions import Case, Operator, Script, Size
from validation.harness.golden_store import GoldenStore
from validation.harness.procedures import captures, needs_gpu, perform
from validation.harness.targets import Target
from validation.harness.trial import Problem, TargetError, Trial

Suite = Literal["quick", "full"]
Status = Literal["passed", "failed", "declined", "not_checked", "error"]

# Cases that need more memory than this stay in one shard, so that no two of them run at once.
_SHARED_GPU_GIB = 8


@dataclass
class Result:
    kernel: str
    case: str
    target: str
    status: Status  # `error` is for a check that should have been made and could not be
    messages: list[str] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    limits: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0


def select(operators: Sequence[Operator], suite: Suite, matches: Sequence[str] = ()) -> list[tuple[Operator, Case]]:
    return [
        (operator, case)
        for operator in operators
        for case in operator.cases
        if (suite == "full" or case.size <= Size.SMALL) and (not matches or any(text in case.name for text in matches))
    ]


def shard(cases: Sequence[tuple[Operator, Case]], number: int, count: int) -> list[tuple[Operator, Case]]:
    """Part `number` of `count`, from 1, in the cases' order. Neighbours cost alike, so they are dealt out in turn."""
    return [
        (operator, case)
        for index, (operator, case) in enumerate(cases)
        if number == (1 if case.memory_gib > _SHARED_GPU_GIB else 1 + index % count)
    ]


class Runner:
    def __init__(self, targets: Sequence[Target], device: torch.device, suite: Suite, golden: GoldenStore) -> None:
        self._targets, self._device, self._suite, self._golden = targets, device, suite, golden
        self._stopped: dict[str, str] = {}  # why a target cannot go on

    def run(self, operator: Operator, case: Case) -> Iterator[Result]:
        """One result for each target."""
        problems = [Problem(operator, case, index, self._device, self._golden) for index in range(len(case.inputs))]
        obstacle = self._case_obstacle(case)
        for target in self._targets:
            if reason := self._stopped.get(target.name) or obstacle or self._target_obstacle(operator, case, target):
                yield Result(operator.name, case.name, target.name, "not_checked", [reason])
                continue
            trial = Trial(operator, case, target, problems)
            start = time.perf_counter()
            status, messages = self._attempt(trial)
            errors = trial.verdict.errors
            limits = {name: case.limits[name] for name in errors}
            seconds = round(time.perf_counter() - start, 3)
            yield Result(operator.name, case.name, target.name, status, messages, errors, limits, seconds)

    def _case_obstacle(self, case: Case) -> str | None:
        if self._device.type != "cuda":
            return "needs a GPU" if needs_gpu(case) else None
        if len(self._stopped) == len(self._targets):
            return None  # the device may be unusable
        gpu.release_memory()  # before small cases too, since another shard may need it
        if case.memory_gib and gpu.free_gib() < case.memory_gib:
            return f"needs {case.memory_gib} GiB of free GPU memory"
        return None

    def _target_obstacle(self, operator: Operator, case: Case, target: Target) -> str | None:
        if target.name == "cuda" and not operator.has_cuda_kernel:
            return "the cuda back end has no kernel for this operator, which runs on triton"
        if isinstance(case.procedure, Script) and case.procedure.backend not in (None, target.name):
            return f"applies only to the {case.procedure.backend} back end"
        if target.is_reference and captures(case):
            return "the reference reads offsets and slots on the host, so it cannot be captured in a graph"
        if target.interpreted and needs_gpu(case):
            return "needs compiled kernels, and TRITON_INTERPRET=1 is set"
        if target.interpreted and case.size > Size.TINY and self._suite == "quick":
            return "slow in Triton's interpreter; --suite full runs them"
        return None

    def _attempt(self, trial: Trial) -> tuple[Status, list[str]]:
        failures = trial.verdict.failures
        status: Status = "passed"
        messages: list[str] = []
        try:
            with torch.no_grad():
                perform(trial)
        except TargetError as error:
            status, messages = self._classify(trial, error)
        except torch.OutOfMemoryError:
            status, messages = "error", ["the harness ran out of GPU memory"]
        except Exception:  # noqa: BLE001 - reported in full, and the other cases are still worth running
            status, messages = "error", [traceback.format_exc()]

        if self._device.type == "cuda" and (fault := gpu.fault()):
            reason = f"{trial.target.name} left the GPU unusable in {trial.case.name}"
            self._stopped = {target.name: reason for target in self._targets}
            return "failed", [*failures, fault]
        return "failed" if failures else status, failures + messages

    def _classify(self, trial: Trial, error: TargetError) -> tuple[Status, list[str]]:
        target = trial.target
        if target.may_decline(trial.operator, error.arguments, error.cause):
            return "declined", [str(error.cause)]
        if target.function is None and isinstance(error.cause, BackendUnavailableError):
            self._stopped[target.name] = f"the back end could not run {trial.case.name}"
            return "error", [str(error.cause)]
        origin = traceback.extract_tb(error.cause.__traceback__)[-1]
        return "failed", [f"raised {error} ({origin.filename}:{origin.lineno})"]
