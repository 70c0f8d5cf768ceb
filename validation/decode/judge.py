"""Compares a finished decode call or layer step with the oracle, and says where it is wrong."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from validation.decode.oracle import last_entry
from validation.decode.requests import RING_ENTRIES, activations, route_requests
from validation.harness.arguments import Arguments, named_tensors
from validation.harness.definitions import Case, Verdict
from validation.harness.judging import healthy, is_aligned_pool, record, require_exact, wrong_return
from validation.metrics import errors_beyond_rounding
from validation.prefill.judge import judge_unowned_rows


def judge(case: Case, arguments: Arguments, returned: object, expected: Mapping[str, Tensor]) -> Verdict:
    tensors, like = named_tensors(arguments), activations(arguments)
    if complaint := wrong_return(returned, (len(like), *tensors["state"].shape[1:3]), like, tensors.get("out")):
        return Verdict(failures=[complaint])
    assert isinstance(returned, Tensor)
    routing = route_requests(arguments, len(like))
    live = routing.live.nonzero()[:, 0]
    rows, judged = routing.slots[live], healthy(case, live)[:, None]

    verdict = Verdict()
    errors = errors_beyond_rounding(returned[live], expected["out"], expected["typical"])
    record(verdict, case, "out", errors, judged, lambda i, head: f"request {int(live[i])}, head {head}")
    judge_unowned_rows(verdict, returned, routing)
    if "conv" in arguments:
        require_exact(verdict, "conv.state", tensors["conv.state"], rows, expected["conv.state"])

    if "ring" in arguments:
        fill = expected["ring.fill"]
        require_exact(verdict, "ring.fill", tensors["ring.fill"], rows, fill)
        for name in RING_ENTRIES:
            # A decay is a factor of the state, so its error counts against 1.
            floor = 1.0 if name == "ring.decays" else 0.0
            errors = errors_beyond_rounding(last_entry(tensors[name][rows], fill), expected[name], floor)
            record(verdict, case, "ring", errors, judged & (fill > 0), _place(live, rows, name))
        judged = judged & (fill == 0)

    assert routing.final is not None
    pool, stored, final_rows = routing.final
    wanted = expected["state"]
    if len(stored) < len(live):
        positions = torch.searchsorted(live.contiguous(), stored.contiguous())
        wanted, judged = wanted[positions], judged[positions]
    errors = errors_beyond_rounding(tensors[pool][final_rows], wanted)
    record(verdict, case, "state", errors, judged, _place(stored, final_rows, pool))
    return verdict


def _place(requests: Tensor, rows: Tensor, pool: str) -> Callable[[int, int], str]:
    return lambda i, head: f"request {int(requests[i])}, head {head}, in row {int(rows[i])} of {pool}"


def cuda_may_decline(arguments: Arguments) -> bool:
    """Only for K or V other than 128, fp32 activations, or a pool that 16-byte accesses cannot reach."""
    return activations(arguments).element_size() > 2 or cuda_may_decline_pools(arguments)


def cuda_may_decline_pools(arguments: Arguments) -> bool:
    pools = [arguments[name] for name in ("state", "final_state") if name in arguments]
    return not all(pool.shape[2:] == (128, 128) and is_aligned_pool(pool) for pool in pools)
