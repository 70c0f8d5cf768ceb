"""The parts of a judge that every operator has."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from validation.harness.definitions import Case, Verdict
from validation.harness.report import percent
from validation.metrics import ELEMENT_LIMIT, Errors


def wrong_return(returned: object, shape: Sequence[int], like: Tensor, out: Tensor | None) -> str | None:
    if not isinstance(returned, Tensor):
        return f"returned {type(returned).__name__}, expected the output tensor"
    if (list(returned.shape), returned.dtype, returned.device) != (list(shape), like.dtype, like.device):
        return (
            f"returned {returned.dtype} {list(returned.shape)} on {returned.device}, "
            f"expected {like.dtype} {list(shape)} on {like.device}"
        )
    if out is not None and returned.data_ptr() != out.data_ptr():
        return "returned another tensor than the `out` that it was given"
    return None


def healthy(case: Case, sequences: Tensor) -> Tensor:
    """Which of these sequences have results that mean something."""
    judged = torch.ones_like(sequences, dtype=torch.bool)
    for sick in case.sick:
        judged &= sequences != sick
    return judged


def record(
    verdict: Verdict, case: Case, name: str, errors: Errors, judged: Tensor | None, place: Callable[[int, int], str]
) -> None:
    """Notes the worst error among the `judged` rows `[N]` or heads `[N, HV]`, and describes the worst failing head."""
    rms, element, limit = errors.rms, errors.element, case.limits[name]
    if judged is not None:
        rms, element = (torch.where(judged[:, None] if judged.dim() == 1 else judged, x, 0.0) for x in (rms, element))
    errors = errors._replace(rms=rms, element=element)
    verdict.errors[name] = max(errors.worst, verdict.errors.get(name, 0.0))
    failing = errors.failing(limit)
    if not failing.any():
        return
    i, head = divmod(int(torch.where(failing, rms, -1.0).argmax()), rms.shape[1])
    if rms[i, head].isinf():
        what = "NaN, infinite, or not zero where it must be"
    elif rms[i, head] > limit:
        what = f"RMS error {percent(float(rms[i, head]))}, limit {100 * limit:g}%"
    else:
        what = f"an element is off by {percent(float(element[i, head]))} of the largest, limit {ELEMENT_LIMIT:.0%}"
    verdict.failures.append(f"{name}: {place(i, head)}: {what} ({int(failing.sum())} of {failing.numel()} heads fail)")


def require_exact(
    verdict: Verdict, name: str, pool: Tensor, rows: Tensor | tuple[Tensor, ...], expected: Tensor
) -> None:
    """These rows of the pool must hold `expected`, as their dtype rounds it. A tuple indexes several leading axes."""
    actual, wanted = pool[rows], expected.to(pool.dtype)
    wrong = ((actual != wanted) & ~(actual.isnan() & wanted.isnan())).nonzero()
    if len(wrong):
        i, *rest = index = wrong[0].tolist()
        leading = [int(axis[i]) for axis in (rows if isinstance(rows, tuple) else (rows,))]
        verdict.failures.append(
            f"{name}{[*leading, *rest]} is {actual[tuple(index)].item()}, "
            f"expected exactly {wanted[tuple(index)].item()} ({len(wrong)} of {actual.numel()} elements differ)"
        )


def is_aligned(x: Tensor) -> bool:
    """To 16 bytes, with a contiguous last axis."""
    steps = [int(x.storage_offset())] + [x.stride(axis) for axis in range(x.dim() - 1) if x.shape[axis] > 1]
    return x.stride(-1) == 1 and all(step * x.element_size() % 16 == 0 for step in steps)


def is_aligned_pool(pool: Tensor) -> bool:
    return is_aligned(pool) or is_aligned(pool.mT)
