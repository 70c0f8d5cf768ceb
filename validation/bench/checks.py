"""What keeps a contender from being timed."""

import math
import traceback
from collections.abc import Callable

from torch import Tensor

from validation.bench.report import Untimed

# This only asks whether the same function was computed. The harness holds our kernels to tighter limits.
AGREEMENT_LIMIT = 0.02


def disagreement(out_error: float, state_error: float, limit: float = AGREEMENT_LIMIT) -> Untimed | None:
    if max(out_error, state_error) <= limit:
        return None
    return Untimed("mismatch", f"off the reference by {out_error:.2%} (output) and {state_error:.2%} (state)")


def idle_replay(replay: Callable[[], None], out: Tensor) -> Untimed | None:
    """A kernel launched on another stream is left out of the graph, and would be timed as free."""
    out.fill_(math.nan)
    replay()
    return None if out.isfinite().all() else Untimed("mismatch", "a replay of its graph does not write the output")


def describe_failure(error: Exception) -> Untimed:
    # A failed capture raises a second time as it is closed; the first error is the informative one.
    while isinstance(error.__context__, Exception) and "capture" in str(error):
        error = error.__context__
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return Untimed("failed", f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})")
