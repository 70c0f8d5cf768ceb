"""Procedures that follow requests through many calls. Their case's arguments hold the tokens of all those calls."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import pla.reference
from pla.reference.norm import gated_rms_norm
from validation.decode.requests import activations, split_channels, take
from validation.harness.arguments import Arguments, widened
from validation.harness.definitions import Script
from validation.harness.judging import record, require_exact
from validation.harness.stage import Stage
from validation.harness.trial import Trial
from validation.metrics import errors_beyond_rounding, state_errors

_RECURRENCE = ("q", "k", "v", "g", "beta", "state", "gate", "normalize_qk", "scale")


def ring_beside_plain(batch: int, graph: bool) -> Script:
    """Steps of `batch` requests go through a ring and through plain decode. After a flush, the pools must agree."""

    def run(trial: Trial) -> None:
        (problem,) = trial.problems
        deferred, plain = (Stage(problem.arguments).arguments for _ in range(2))
        del plain["ring"]
        state, ring = deferred["state"], deferred["ring"]
        requests = torch.arange(batch, device=state.device)

        def step() -> None:
            for arguments in (deferred, plain):
                now = take(arguments, requests)
                trial.call(now)
                arguments["out"].index_copy_(0, requests, now["out"])
            requests.add_(batch)

        step()
        advance: Callable[[], None] = step
        if graph:
            if (recorded := trial.capture(step)) is None:
                return
            advance = recorded[0]
        for _ in range(1, len(activations(plain)) // batch):
            advance()
        trial.call_other("flush_ring", state=state, ring=ring)

        verdict, case = trial.verdict, trial.case
        errors = errors_beyond_rounding(deferred["out"], plain["out"], ulps=1.0)  # both are rounded
        record(verdict, case, "out", errors, None, lambda i, head: f"step {i // batch}, head {head}, against plain")
        errors = errors_beyond_rounding(state, plain["state"])
        record(verdict, case, "state", errors, None, lambda row, head: f"row {row}, head {head}, against plain")
        rows = torch.arange(len(state), device=state.device)
        require_exact(verdict, "ring.fill", ring.fill, rows, torch.zeros_like(ring.fill))

    return Script(run, captures=graph)


def steps_between_prefills(lengths: Sequence[int], steps: int, resumed: int) -> Script:
    """Sequence n prefills `lengths[n]` tokens, decodes `steps`, and prefills `resumed` more, all on one pool.

    One long reference run judges them.
    """

    def run(trial: Trial) -> None:
        (problem,) = trial.problems
        arguments = Stage(problem.arguments).arguments
        prefill = f"{trial.operator.name.partition('_')[0]}_prefill"
        indices = partial(torch.tensor, dtype=torch.int32, device=arguments["state"].device)
        offsets = [0, *accumulate(length + steps + resumed for length in lengths)]
        later = indices([list(range(end - steps - resumed, end)) for end in offsets[1:]]).long()
        decoded, in_resumed = later[:, :steps], later[:, steps:]  # [N, steps], [N, resumed]
        in_prompt, in_prefill = torch.ones(2, offsets[-1], dtype=torch.bool, device=decoded.device)
        in_prompt[later] = False
        in_prefill[decoded] = False
        slots = arguments["slots"][decoded[:, 0]]

        def run_prefill(tokens: Tensor, counts: Sequence[int]) -> Tensor:
            sequences = {"cu_seqlens": indices([0, *accumulate(counts)]), "slots": slots}
            return _prefill(trial.call_other, prefill, take(arguments, tokens), sequences)

        run_prefill(in_prompt, lengths)
        calls = [take(arguments, tokens) for tokens in decoded.T]
        for call in calls:
            trial.call(call)
        resumed_out = run_prefill(in_resumed.flatten(), [resumed] * len(lengths)).unflatten(0, in_resumed.shape)

        def reference(name: str, **keywords: Any) -> Tensor:
            result: Tensor = getattr(pla.reference, name)(**keywords)
            if name == "causal_conv_prefill":
                # Between the two prefill calls, a prompt lies in memory in the activations' dtype.
                result[in_prefill] = result[in_prefill].to(arguments["x"].dtype).double()
            return result

        exact = widened(problem.arguments)
        expected = _prefill(reference, prefill, exact, {"cu_seqlens": indices(offsets), "slots": slots})
        expected_resumed = expected[in_resumed]
        if (norm := exact.get("norm")) is not None:
            expected = gated_rms_norm(expected, norm.gate, norm)

        def place(sequence: int, head: int) -> str:
            return f"sequence {sequence}, head {head}, after prefill and {steps} steps"

        verdict, rows = trial.verdict, slots.long()
        out = torch.stack([call["out"] for call in calls], dim=2)
        record(verdict, trial.case, "out", state_errors(out, expected[decoded].transpose(1, 2)), None, place)
        errors = state_errors(resumed_out.transpose(1, 2), expected_resumed.transpose(1, 2))
        record(verdict, trial.case, "out", errors, None, place)
        record(verdict, trial.case, "state", state_errors(arguments["state"][rows], exact["state"][rows]), None, place)
        if "conv" in arguments:
            require_exact(verdict, "conv.state", arguments["conv"].state, rows, exact["conv"].state[rows])

    return Script(run)


def _prefill(call: Callable[..., Any], operator: str, arguments: Arguments, sequences: Arguments) -> Tensor:
    keywords = {name: arguments[name] for name in _RECURRENCE if name in arguments}
    if "conv" in arguments:
        convolved = call("causal_conv_prefill", x=arguments["x"], conv=arguments["conv"], **sequences)
        keywords |= split_channels(convolved, arguments["state"])
    out: Tensor = call(operator, **keywords, **sequences)
    return out
