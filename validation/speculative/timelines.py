"""Procedures that follow requests through many calls. Their case's arguments hold the tokens of all those calls."""

import random as host_random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import pla.reference
from validation.harness.arguments import Arguments, widened
from validation.harness.definitions import Random, Script
from validation.harness.judging import record, require_exact
from validation.harness.stage import Stage
from validation.harness.trial import Trial
from validation.metrics import errors_beyond_rounding, state_errors
from validation.speculative.recipe import Verify
from validation.speculative.selection import take_requests, take_tokens

_RECURRENCE = ("q", "k", "v", "g", "beta", "state", "gate", "normalize_qk", "scale")


@dataclass(frozen=True)
class Timeline(Verify):
    """The windows of `steps` steps of each of `slots`. Each has its own random `accepted` and `path`."""

    steps: int = 1

    def ordinary(self, random: Random) -> Arguments:
        slots, draw = list(self._slots) * self.steps, host_random.Random(self.seed)
        windows = replace(self, form="folded", dense=True, lengths=(self.window,) * len(slots), rows=self._rows)
        if (parents := windows._parents) is None:
            paths = [list(range(draw.randint(1, self.window))) for _ in slots]
        else:
            paths = [_from_the_root(tree, draw.randrange(self.window)) for tree in parents]
        padded = [path + [-1] * (self.window - len(path)) for path in paths] if self.tree else None
        return Verify.ordinary(replace(windows, slots=slots, accepted=list(map(len, paths)), path=padded), random)


def _from_the_root(parents: Sequence[int], token: int) -> list[int]:
    return [] if token < 0 else [*_from_the_root(parents, parents[token]), token]


def drafts_beside_plain(batch: int, folded: bool, graph: bool) -> Script:
    """Each step verifies a window for `batch` requests, and decodes only its accepted tokens on another pool."""

    def run(trial: Trial) -> None:
        (problem,) = trial.problems
        drafted, plain = (Stage(problem.arguments).arguments for _ in range(2))
        window, requests = drafted["window"], torch.arange(batch, device=drafted["state"].device)
        first = take_requests(drafted, requests)
        last = {name: torch.zeros_like(first[name]) for name in ("accepted", "path") if name in first}
        # For each window and each accepted token in turn: the output of verify, then that of decode.
        outputs = drafted["out"].new_zeros((2, len(drafted["slots"]), window, *drafted["out"].shape[1:]))
        positions = torch.arange(window, device=requests.device)

        def step() -> None:
            now = take_requests(drafted, requests)
            sampled = {name: now.pop(name) for name in last}
            trial.call(now | last if folded else now)
            for name, x in sampled.items():
                last[name].copy_(x)
            if not folded:
                _commit(trial, now | last)

            rejected = (positions >= sampled["accepted"][:, None]).T  # [window, batch], like `tokens`
            tokens = (requests[:, None] * window + sampled.get("path", positions).clamp(min=0)).T
            verified = now["out"][tokens % (batch * window)].masked_fill_(rejected[..., None, None], 0)
            in_turn, slots = take_tokens(plain, tokens.flatten()), now["slots"].masked_fill(rejected, -1).contiguous()
            decoded = [
                _decode(trial, take_tokens(in_turn, slice(j * batch, (j + 1) * batch)) | {"slots": slots[j]})
                for j in range(window)
            ]
            outputs.index_copy_(1, requests, torch.stack([verified, torch.stack(decoded)]).transpose(1, 2))
            requests.add_(batch)

        step()
        advance: Callable[[], None] = step
        # Beside somebody else's function, the reference commits and decodes, and no graph can hold that.
        if graph and trial.target.function is None:
            if (recorded := trial.capture(step)) is None:
                return
            advance = recorded[0]
        for _ in range(1, len(drafted["slots"]) // batch):
            advance()
        if folded:
            _commit(trial, first | last)

        verdict, case = trial.verdict, trial.case
        # Both are rounded.
        errors = errors_beyond_rounding(outputs[0].transpose(1, 2), outputs[1].transpose(1, 2), ulps=1.0)
        record(verdict, case, "out", errors, None, lambda i, head: f"step {i // batch}, head {head}, against plain")
        errors = errors_beyond_rounding(drafted["state"], plain["state"])
        record(verdict, case, "state", errors, None, lambda row, head: f"row {row}, head {head}, against plain")
        if "conv" in drafted:
            rows = first["slots"].long()
            require_exact(verdict, "conv.state", drafted["conv"].state, rows, plain["conv"].state[rows])

    return Script(run, captures=graph)


def draft_then_plain_step(prompt: int, accepted: Sequence[int]) -> Script:
    """On one pool, each request prefills `prompt` tokens, if any, verifies a window, commits, and decodes one token.

    A reference run over the tokens that were kept judges them.
    """

    def run(trial: Trial) -> None:
        (problem,) = trial.problems
        arguments = Stage(problem.arguments).arguments
        window, slots = arguments["window"], arguments["slots"]
        prefill = trial.operator.name.replace("verify", "prefill")
        tokens = torch.arange(len(arguments["q"]), device=slots.device).view(len(slots), prompt + window + 1)
        prompts, drafts, following = tokens.split([prompt, window, 1], 1)

        def run_prefill(call: Callable[..., Any], source: Arguments, sequences: Sequence[Tensor]) -> Sequence[Tensor]:
            keywords = _only(take_tokens(source, torch.cat(list(sequences))), _RECURRENCE)
            lengths = [len(sequence) for sequence in sequences]
            out: Tensor = call(prefill, **keywords, cu_seqlens=slots.new_tensor([0, *accumulate(lengths)]), slots=slots)
            return torch.split(out, lengths)

        if prompt:
            run_prefill(trial.call_other, arguments, prompts.unbind())
        verify = take_tokens(arguments, drafts.flatten()) | {
            "cu_seqlens": slots.new_tensor(range(len(slots) + 1)) * window
        }
        trial.call(verify)
        _commit(trial, arguments | {"accepted": slots.new_tensor(accepted)})
        decoded = _decode(trial, take_tokens(arguments, following[:, 0]))

        exact = widened(problem.arguments)
        kept = [torch.cat([prompts[n], drafts[n, :count], following[n]]) for n, count in enumerate(accepted)]
        wanted = run_prefill(lambda name, **keywords: getattr(pla.reference, name)(**keywords), exact, kept)
        measure = state_errors if prompt else errors_beyond_rounding
        for n, count in enumerate(accepted):
            out = torch.cat([verify["out"].split(window)[n][:count], decoded[n, None]])
            pairs = {
                "out": (out.transpose(0, 1), wanted[n][prompt:].transpose(0, 1)),
                "state": (arguments["state"][slots[n]], exact["state"][slots[n]]),
            }
            for name, (actual, expected) in pairs.items():
                errors = measure(actual[None], expected[None])
                record(trial.verdict, trial.case, name, errors, None, _after_accepting(n, count))

    return Script(run)


def _after_accepting(request: int, count: int) -> Callable[[int, int], str]:
    return lambda _, head: f"request {request}, head {head}, after accepting {count} and a plain step"


def _commit(trial: Trial, arguments: Arguments) -> None:
    keywords = _only(arguments, ("state", "records", "accepted", "path", "slots", "conv_windows", "scratch_rows"))
    if "conv" in arguments:
        keywords["conv_state"] = arguments["conv"].state
    trial.call_other("commit_drafts", **keywords)


def _decode(trial: Trial, arguments: Arguments) -> Tensor:
    keywords, operator = _only(arguments, (*_RECURRENCE, "slots", "conv", "norm")), "decode"
    if "conv" in arguments:
        keywords["x"], operator = torch.cat([keywords.pop(name).flatten(1) for name in "qkv"], 1), "layer_step"
    out = trial.call_other(trial.operator.name.replace("verify", operator), **keywords)
    assert isinstance(out, Tensor)
    return out


def _only(arguments: Arguments, names: Sequence[str]) -> Arguments:
    return {name: arguments[name] for name in names if name in arguments}
